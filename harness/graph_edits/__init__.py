"""Edits that are made to a `tf.Graph` after a model has built it, and before it runs.

Each is a subclass of `Rule`, and `rules.py` lists and applies them.
"""
