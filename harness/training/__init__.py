"""Trains and evaluates any `Model`. `runner.py` shows a whole run, so read it first."""
