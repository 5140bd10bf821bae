"""Example models for `harness train`, written as a user would write them."""
