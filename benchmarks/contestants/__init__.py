"""Child processes that the sections time, and that run in this interpreter."""
