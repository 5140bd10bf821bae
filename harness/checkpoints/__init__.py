"""Finds, verifies, restores and saves plain TF1 checkpoints."""
