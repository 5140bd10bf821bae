"""Seeded networks that are built twice, to check `harness.freeze` against plain TensorFlow."""
