"""Turns checkpoints into graphs for serving. Read `freeze.py` first."""
