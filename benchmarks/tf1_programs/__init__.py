"""Public TF1 programs: where each comes from, and how it is run and frozen."""
