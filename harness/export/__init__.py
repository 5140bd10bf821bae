"""Turns checkpoints into graphs for serving. Start reading at `freeze.py`."""
