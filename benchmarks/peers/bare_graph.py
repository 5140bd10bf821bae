"""Runs a frozen graph with nothing but TensorFlow, on Python 3.7 or later.

bare_graph.py GRAPH INPUTS.npz OUTPUTS.npz NODE...
"""

import sys

import numpy as np
import tensorflow.compat.v1 as tf


def main() -> None:
    graph, inputs, outputs, *names = sys.argv[1:]
    with tf.Graph().as_default(), tf.Session() as session, open(graph, "rb") as file:
        tf.import_graph_def(tf.GraphDef.FromString(file.read()), name="")
        feeds = {f"{name}:0": value for name, value in np.load(inputs).items()}
        np.savez(outputs, **session.run({name: f"{name}:0" for name in names}, feeds))


if __name__ == "__main__":
    main()
