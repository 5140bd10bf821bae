"""The orders in which training reads record files, which can resume from a saved position."""
