"""The resumable orders in which training takes the records of files."""
