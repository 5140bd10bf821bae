"""Object stores. Programs see local paths, and this package keeps the store in step with them."""
