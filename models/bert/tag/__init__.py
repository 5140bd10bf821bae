"""Token tagging: a reader of sentences, a head, and a scorer of entities."""
