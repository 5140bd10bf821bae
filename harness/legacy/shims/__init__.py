"""Packages that old scripts import, for machines that lack the real ones."""
