"""One folder a model. This package is imported as `harness.models`."""
