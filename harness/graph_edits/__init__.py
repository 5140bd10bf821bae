"""Edits of a finished graph. Each is a `Rule`, and `rules.py` lists and applies them."""
