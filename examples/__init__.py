"""Models that users might write, for `harness.train`."""
