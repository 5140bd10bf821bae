"""Checkpoints as graphs for serving."""
