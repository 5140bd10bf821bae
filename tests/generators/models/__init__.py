"""Generates plain `model_fn`s from a seed, and compares harness.train with a plain Estimator."""
