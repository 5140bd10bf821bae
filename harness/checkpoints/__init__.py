"""Checkpoints: finding, verifying, restoring and saving plain TF1 bundles."""
