"""Prints the errors of a thin, strided 1x1 convolution's gradients, wherever one can be built."""

import json

import numpy as np
import tensorflow as tf

rng = np.random.RandomState(0)


def convolve(x, kernel):
    return tf.nn.convolution(x, kernel, 2, "SAME", "NHWC" if len(x.shape) == 4 else "NDHWC")


def gradients(x, kernel):
    with tf.GradientTape() as tape:
        tape.watch([x, kernel])
        loss = tf.nn.l2_loss(convolve(x, kernel))
    return tape.gradient(loss, [x, kernel])


def in_a_loop(x, kernel):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        inputs = [
            tf.compat.v1.placeholder_with_default(value, value.shape) for value in (x, kernel)
        ]
        y = tf.map_fn(lambda each: convolve(each, inputs[1]), inputs[0][None])
        return session.run(tf.gradients(tf.nn.l2_loss(y), inputs))


def eagerly(x, kernel):
    return gradients(tf.constant(x), tf.constant(kernel))


for spatial in ((12, 11), (4, 5, 6)):
    x = rng.randn(4, *spatial, 3).astype("f")
    kernel = rng.randn(*[1] * len(spatial), 3, 16).astype("f")
    picked = (slice(None), *[slice(None, None, 2)] * len(spatial))
    y, of_image = x[picked] @ kernel.squeeze(), np.zeros_like(x)
    of_image[picked] = y @ kernel.squeeze().T
    expected = [of_image, x[picked].reshape(-1, 3).T @ y.reshape(-1, 16)]
    for compute in (eagerly, tf.function(gradients), in_a_loop):
        pairs = zip(compute(x, kernel), expected, strict=True)
        print("error", json.dumps(max(float(np.abs(a - b).max() / b.max()) for a, b in pairs)))
