"""The parts of `tf.contrib` that no library still offers."""
