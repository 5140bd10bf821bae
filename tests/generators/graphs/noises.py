"""Dropout and other noise that only training has. Each takes a tensor of any rank."""

import tensorflow.compat.v1 as tf
import tf_keras
import tf_slim as slim


def _rate(net):
    return net.pick(0.1, 0.2, 0.5)


def layers_dropout(net, x):
    return tf.layers.dropout(x, _rate(net), training=net.training)


def slim_dropout(net, x):
    return slim.dropout(x, 1 - _rate(net), is_training=net.training)


def keras_noise(net, x):
    layers = tf_keras.layers
    spatial = {3: layers.SpatialDropout1D, 4: layers.SpatialDropout2D}
    kind = net.pick(
        layers.Dropout,
        spatial.get(x.shape.rank, layers.Dropout),
        layers.GaussianNoise,
        layers.GaussianDropout,
        layers.AlphaDropout,
    )
    net.recipe[-1] += f"({kind.__name__})"
    return net.keras(kind(_rate(net)), x, training=net.training)


def fed_dropout(net, x):
    """The rate is a placeholder, or follows the switch or the global step."""
    form, rate = net.pick("keep", "rate", "default", "switch", "schedule"), _rate(net)
    net.recipe[-1] += f"({form})"
    if not net.is_training:
        return x
    if form == "keep":
        net.feeds[keep := tf.placeholder(tf.float32, name="keep_prob")] = 1 - rate
        return tf.nn.dropout(x, keep_prob=keep)
    if form == "rate":
        net.feeds[fed := tf.placeholder(tf.float32, [], "rate")] = rate
        return tf.nn.dropout(x, rate=fed)
    if form == "default":
        return tf.nn.dropout(x, keep_prob=tf.placeholder_with_default(1 - rate, [], "keep_prob"))
    if form == "switch":
        return tf.nn.dropout(x, rate=rate * tf.cast(net.training, tf.float32))
    progress = tf.minimum(tf.cast(tf.train.get_global_step(), tf.float32) / 10, 1)
    return net.either(lambda: tf.nn.dropout(x, rate=rate * progress), lambda: x)


def written_dropout(net, x):
    """Dropout as early TensorFlow wrote it, or stochastic depth if the mask is per example."""
    form = net.pick("floor", "mask_first", "scale_last", "where", "stateless", "jitter")
    keep, is_per_example = 1 - _rate(net), net.pick(False, True)
    net.recipe[-1] += f"({form})"

    def in_training():
        shape = [tf.shape(x)[0], *[1] * (x.shape.rank - 1)] if is_per_example else tf.shape(x)
        if form == "stateless":
            seed = tf.stack([tf.train.get_global_step(), 7])
            return tf.compat.v2.nn.experimental.stateless_dropout(x, 1 - keep, seed)
        if form == "jitter":
            return x * tf.random_uniform(shape, keep, 2 - keep)
        if form == "where":
            return tf.where(tf.random_uniform(tf.shape(x)) < keep, x / keep, tf.zeros_like(x))
        uniform = tf.random_uniform(shape)
        if form == "floor":
            return tf.div(x, keep) * tf.floor(keep + uniform)
        mask = tf.cast(uniform < keep, tf.float32)
        return x * (mask / keep) if form == "mask_first" else x * mask * (1 / keep)

    return net.either(in_training, lambda: x)


def traced_dropout(net, x):
    rate = _rate(net)
    dropped = tf.function(lambda x: tf.nn.dropout(x, rate=rate), autograph=False)
    return net.either(lambda: dropped(x), lambda: x)


def zoneout(net, x):
    """As Tacotron writes it: a dropout whose scaling is undone."""
    old, keep = tf.tanh(x), 1 - _rate(net)
    return net.either(
        lambda: keep * tf.nn.dropout(x - old, keep_prob=keep) + old,
        lambda: keep * x + (1 - keep) * old,
    )


def added_noise(net, x):
    """Without a switch, nothing but its author can tell this from sampling."""
    if net.is_baked:
        net.flags.add("--noallow_sampling")
    if net.pick(False, True):
        return net.either(lambda: x + tf.random_normal(tf.shape(x), stddev=0.2), lambda: x)
    return net.either(lambda: x + tf.random_uniform(tf.shape(x), -0.2, 0.2), lambda: x)


def variational(net, x):
    """A sample around a mean in training, and the mean in inference."""
    if net.is_baked:
        net.flags.add("--noallow_sampling")
    deviation = tf.exp(0.5 * tf.tanh(tf.layers.dense(x, x.shape[-1])))
    return net.either(lambda: x + deviation * tf.random_normal(tf.shape(x)), lambda: x)


def papers_dropout(net, x):
    """As first published: training does not rescale, and inference does."""
    keep = 1 - _rate(net)
    return net.either(
        lambda: x * tf.cast(tf.random_uniform(tf.shape(x)) < keep, tf.float32), lambda: x * keep
    )


NOISES = {
    layers_dropout: 4,
    slim_dropout: 3,
    keras_noise: 6,
    fed_dropout: 5,
    written_dropout: 6,
    traced_dropout: 1,
    zoneout: 1,
    added_noise: 1,
    variational: 1,
    papers_dropout: 0.5,
}
