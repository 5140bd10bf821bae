"""`tf.contrib.quantize`, with the variable names of old checkpoints."""
