"""Saves the outputs and gradients of random convolutions, taken as an old script would.

convolution_sweep.py COUNT OUTPUT.npz
"""

import random
import sys

import numpy as np
import tensorflow.compat.v1 as tf

# Kind, image, kernel, stride and padding of those that oneDNN is slow or wrong in.
KNOWN = [
    ("plain", (2, 28, 4, 4), (1, 1, 4, 10), 2, "SAME"),
    ("plain", (2, 28, 28, 2), (1, 1, 2, 2), 4, "VALID"),
    ("plain", (4, 20, 32, 1), (3, 32, 1, 8), 1, "VALID"),
    ("plain", (1, 9, 9, 3), (3, 3, 3, 8), 1, "SAME"),
    ("plain", (2, 2, 2, 8), (3, 3, 8, 8), 1, "SAME"),
    ("volume", (2, 6, 6, 6, 3), (3, 3, 3, 3, 8), 1, "SAME"),
    ("volume", (2, 8, 8, 8, 3), (1, 1, 1, 3, 8), 2, "SAME"),
    ("depthwise", (2, 9, 9, 8), (2, 4, 8, 1), 1, "SAME"),
]
OPS = {"plain": tf.nn.conv2d, "volume": tf.nn.conv3d, "depthwise": tf.nn.depthwise_conv2d}


def draw(choose):
    kind, channels = choose(["plain", "plain", "volume", "depthwise"]), choose([1, 2, 3, 8, 20])
    axes = range(3 if kind == "volume" else 2)
    sides = [choose([1, 2, 7, 16]) for _ in axes]
    taps = choose([[1 for _ in axes], [3 for _ in axes], [choose([1, 2, 5, 15]) for _ in axes]])
    fits = all(side >= size for side, size in zip(sides, taps, strict=True))
    kernel = (*taps, channels, 1 if kind == "depthwise" else choose([2, 10, 16]))
    padding = choose(["SAME", "VALID"]) if fits else "SAME"
    # Beyond 2, today's own 3-D kernel shifts its window, unlike oneDNN's and TensorFlow 1.15's.
    stride = choose([1, 2] if kind == "volume" else [1, 2, 4])
    return kind, (choose([1, 2, 5]), *sides, channels), kernel, stride, padding


def main(count, path):
    tf.disable_eager_execution()
    choose, rng, found = random.Random(0).choice, np.random.default_rng(0), {}
    for case in KNOWN + [draw(choose) for _ in range(int(count))]:
        kind, *shapes, stride, padding = case
        with tf.Graph().as_default(), tf.Session() as session:
            image, kernel = (tf.placeholder(tf.float32, shape) for shape in shapes)
            strides = [1, *[stride] * (len(shapes[0]) - 2), 1]
            y = OPS[kind](image, kernel, strides, padding)
            feeds = {x: rng.standard_normal(x.shape.as_list()) for x in (image, kernel)}
            values = session.run([y, *tf.gradients(tf.square(y), [image, kernel])], feeds)
        found |= {f"{case} {place}": value for place, value in enumerate(values)}
    np.savez(path, **found)


if __name__ == "__main__":
    main(*sys.argv[1:])
