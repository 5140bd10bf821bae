"""A user's gradient callbacks."""

from harness.compat import tf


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
