"""Training a plain `model_fn`, which brings its own train op and `input_fn`. See `driver.py`."""
