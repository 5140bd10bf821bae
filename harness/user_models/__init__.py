"""Loads a user's own model for `harness.train`: a `Model`, an Estimator or its `model_fn`."""
