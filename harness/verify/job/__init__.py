"""Compares a script's first updates on the old TensorFlow with those under harness."""
