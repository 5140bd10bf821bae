"""Imports, exports, strips, shows and compares checkpoints, for `python -m harness.weights`."""
