"""Trains and evaluates any `Model`. Read `runner.py` first."""
