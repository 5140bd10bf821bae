"""Reads the DLLogger files of training runs and reports on them, without importing TensorFlow."""
