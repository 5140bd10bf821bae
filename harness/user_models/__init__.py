"""Users' own models, for `harness.train`: a `Model`, a plain `model_fn` or an Estimator."""
