"""The `SessionRunHook`s that every run uses, and their helpers."""
