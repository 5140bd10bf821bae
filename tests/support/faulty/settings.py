"""Reads a job's settings, each of which can be changed on its command line as NAME=VALUE."""

import json
import sys
import types

import numpy as np
import tensorflow as tf

STEPS = 50


def read(**defaults):
    """Returns the settings, and seeds the default graph.

    harness.verify has seeded NumPy, so the data and `seed` follow from its --seed. Each `side` gets
    a seed of its own, so that the two draw other weights and shuffle differently, but repeatably.
    """
    values = {"side": 0, **defaults}
    for name, value in (x.split("=") for x in sys.argv[1:]):
        assert name in values, name
        values[name] = json.loads(value)
    seed = 2 * np.random.randint(1 << 20) + values["side"]
    tf.set_random_seed(seed)
    return types.SimpleNamespace(seed=seed, **values)
