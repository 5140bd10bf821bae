"""Runs unmodified TF1 scripts. Only the command line is public (docs/guide/legacy.md)."""
