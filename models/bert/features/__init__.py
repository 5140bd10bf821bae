"""Features and embeddings of text, written to a file."""
