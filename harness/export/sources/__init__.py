"""What can be frozen: one of our models, or any `.meta` graph or SavedModel."""
