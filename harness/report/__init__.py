"""Reads DLLogger files back, and reports on them. None of it needs TensorFlow."""
