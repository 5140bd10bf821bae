"""Finds, verifies, restores and saves checkpoints in TensorFlow 1's standard format."""
