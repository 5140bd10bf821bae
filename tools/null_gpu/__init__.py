"""Runs TensorFlow's GPU path on a machine without a GPU, for the tests and the GPU benchmark."""
