"""Recorded with Keras 2.2.4 on TensorFlow 1.15.5, with the argument batch_norm or clipnorm.

With a second argument it uses `tf.keras`, which neither removes the bias of the moving statistics
nor clips all gradients together.
"""

import sys

import numpy as np

if sys.argv[2:]:
    from tensorflow import keras
else:
    import keras

is_clipped = sys.argv[1] == "clipnorm"
middle = keras.layers.Activation("tanh") if is_clipped else keras.layers.BatchNormalization()
model = keras.Sequential([keras.layers.Dense(3, input_dim=2), middle, keras.layers.Dense(1)])
model.compile(keras.optimizers.SGD(0.01, **({"clipnorm": 0.5} if is_clipped else {})), "mse")
x = np.random.randn(24, 2)
model.fit(x, 5 + x.sum(1), batch_size=8, verbose=0)
