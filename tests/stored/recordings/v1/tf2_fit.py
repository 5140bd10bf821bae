"""Recorded on TensorFlow 2.4.4. With an argument the rate is lost, as when `lr=` is ignored."""

import sys

import numpy as np
import tensorflow as tf

layers = tf.keras.layers
model = tf.keras.Sequential([layers.Dense(4, "tanh"), layers.Dropout(0.25), layers.Dense(1)])
model.compile(tf.keras.optimizers.SGD(*([] if sys.argv[1:] else [0.05])), "mse")
x = np.random.randn(24, 2)
model.fit(x, x.sum(1), batch_size=8, verbose=0)
