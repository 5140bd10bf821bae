"""Public TF1 programs, on TensorFlow 1.15 and under `harness.legacy`."""
