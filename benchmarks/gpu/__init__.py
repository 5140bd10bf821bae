"""Stores a GPU training step as StableHLO, on a machine that has no GPU."""
