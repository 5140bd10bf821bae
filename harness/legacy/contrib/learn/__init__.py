"""The parts of `tf.contrib.learn` that outlived its estimators."""
