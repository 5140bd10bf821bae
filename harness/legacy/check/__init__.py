"""Implements `harness.legacy --check`, which finds what would fail without running the code."""
