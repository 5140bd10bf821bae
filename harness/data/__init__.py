"""Records: finding files, framing, checks, and an order that can be resumed."""
