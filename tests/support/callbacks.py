"""A user's gradient callbacks."""

import functools
import os
import time

import numpy as np

from harness.compat import tf
from harness.host import launchers


def only_the_head(pairs):
    return [(g if variable.name.startswith("output/") else None, variable) for g, variable in pairs]


def all_ones(pairs):
    return [(tf.ones_like(gradient), variable) for gradient, variable in pairs]


def doubled(pairs):
    return ((2 * gradient, variable) for gradient, variable in pairs)


def squared(pairs):
    return [(gradient**2, variable) for gradient, variable in pairs]


def rank_and_a_bit(pairs):
    import horovod.tensorflow as hvd

    return [(tf.fill(g.shape, 2 * hvd.rank() + 2**-12 + 1), variable) for g, variable in pairs]


def forgetful(pairs):
    pass


def _kept(moment, pairs):
    """Writes the last gradient into the directory that the variable KEPT names."""
    path = f"{os.environ['KEPT']}/{moment}-{launchers.detect().rank}.npy"
    *others, (gradient, variable) = pairs
    with tf.control_dependencies([tf.py_func(lambda x: np.save(path, x.ravel()), [gradient], [])]):
        return [*others, (tf.identity(gradient), variable)]


kept_pre, kept_post = (functools.partial(_kept, moment) for moment in ("pre", "post"))


def slow(pairs):
    """Makes each micro-batch take STEP_SECONDS."""

    def wait():
        print("a slow step begins", flush=True)
        time.sleep(float(os.environ["STEP_SECONDS"]))
        return False

    with tf.control_dependencies([tf.numpy_function(wait, [], tf.bool)]):
        return [(tf.identity(gradient), variable) for gradient, variable in pairs]
