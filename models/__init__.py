"""Our models, one folder each. This package is imported as `harness.models`."""
