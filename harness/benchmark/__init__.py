"""Times a training program under several settings, on synthetic data."""
