"""The version of harness. CONTRIBUTING.md says when it changes."""

__version__ = "0.3.0.dev0"
