"""Restores the TF1 API and the whole of `tf.estimator` on today's TensorFlow."""
