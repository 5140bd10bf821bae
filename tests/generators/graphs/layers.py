"""The weighted layers of a network, its loops, and its odder parts."""

import tensorflow.compat.v1 as tf
import tf_keras
import tf_slim as slim


def _width(net):
    return net.pick(4, 6, 8)


def dense(net, x):
    width, library = _width(net), net.pick("layers", "slim", "keras", "plain", "weight_norm")
    if library == "layers":
        return tf.layers.dense(x, width, use_bias=net.pick(False, True))
    if library == "slim":
        return slim.fully_connected(x, width, activation_fn=None)
    if library == "keras":
        return net.keras(tf_keras.layers.Dense(width, name="dense"), x)
    kernel = net.weight("kernel", [x.shape[-1], width])
    if library == "weight_norm":
        kernel = tf.nn.l2_normalize(kernel, 0) * net.weight("gain", [width], 1)
    return tf.tensordot(x, kernel, 1) + net.weight("bias", [width], 0)


def convolution(net, x):
    width, size = _width(net), net.pick(1, 3)
    if x.shape.rank == 3:
        return tf.layers.conv1d(x, width, size, padding="same")
    library = net.pick("layers", "slim", "keras", "separable", "slim_with_norm")
    if library == "layers":
        return tf.layers.conv2d(x, width, size, padding="same", use_bias=net.pick(False, True))
    if library == "keras":
        return net.keras(tf_keras.layers.Conv2D(width, size, padding="same", name="conv"), x)
    if library == "separable":
        return slim.separable_conv2d(x, net.pick(None, width), 3, activation_fn=None)
    norm = {"normalizer_fn": slim.batch_norm} if library == "slim_with_norm" else {}
    with slim.arg_scope([slim.batch_norm], is_training=net.training, decay=0.8):
        return slim.conv2d(x, width, size, activation_fn=None, **norm)


def spectral_dense(net, x):
    """Each training step refines the estimate of the kernel's largest singular value."""
    kernel = net.weight("kernel", [x.shape[-1], _width(net)])
    estimate = net.state("u", [1, kernel.shape[-1]], 0.5)
    v = tf.stop_gradient(tf.nn.l2_normalize(estimate @ tf.transpose(kernel)))
    u = tf.stop_gradient(tf.nn.l2_normalize(v @ kernel))
    with tf.control_dependencies([tf.assign(estimate, u)] if net.is_training else []):
        kernel = kernel / (v @ kernel @ tf.transpose(u))
    return tf.tensordot(x, kernel, 1)


def cached_scale(net, x):
    """A variable that each run assigns, and then reads."""
    scale, cache = net.weight("scale", x.shape[-1:], 1), net.state("cache", x.shape[-1:], 1)
    with tf.control_dependencies([tf.assign(cache, tf.square(scale))]):
        return x * cache.read_value() + 0.3 * scale


def optional(net, x):
    """A switch that has nothing to do with training, though its name may seem to."""
    name = net.pick("apply_constraint", "use_pretrained", "phase_shift", "restrain", "use_bias")
    switch = tf.placeholder_with_default(net.pick(True, True, False), [], name)
    shift = net.weight("shift", x.shape[-1:], 1)
    return tf.cond(switch, lambda: tf.clip_by_value(x, -0.5, 0.5) + shift, lambda: x)


def temperature(net, x):
    if net.pick(False, True):
        return x / tf.placeholder_with_default(2.0, [], "temperature")
    net.feeds[fed := tf.placeholder(tf.float32, [], "temperature")] = 2.0
    net.constants[fed.op.name] = 2.0
    return x / fed


def observed(net, x):
    """Summaries, assertions and an average that is kept only to be looked at."""
    if not net.is_training:
        return x
    tf.summary.histogram("activations", x)
    ema = tf.train.ExponentialMovingAverage(0.9)
    check = tf.debugging.assert_less(tf.reduce_max(x), 1e9)
    with tf.control_dependencies([ema.apply([tf.reduce_mean(x)]), check]):
        return tf.check_numerics(x, "not finite")


def refined(net, x):
    """A loop with a weight in it, and dropout."""
    gain, rate = net.weight("gain", x.shape[-1:], 1), net.pick(0, 0.2)

    def step(n, y):
        y = tf.tanh(y * gain) + x
        return n + 1, tf.layers.dropout(y, rate, training=net.training) if rate else y

    return tf.while_loop(lambda n, _: n < 3, step, (0, x))[1]


def running_scale(net, x):
    """An observation filter: training follows the size of its inputs, and inference only reads."""
    scale = net.state("scale", x.shape[-1:], 1)
    y = x / (scale + 0.1)
    if net.is_training:
        size = tf.reduce_mean(tf.abs(x), list(range(x.shape.rank - 1)))
        with tf.control_dependencies([y]):
            update = tf.assign(scale, 0.7 * scale + 0.3 * size)
        tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, update)
    return y


def stable_softmax(net, x):
    """The maximum is that of the whole batch, but it cancels."""
    powers = tf.exp((y := tf.tanh(x)) - tf.reduce_max(y))
    return 4 * powers / tf.reduce_sum(powers, -1, keepdims=True)


def batch_scaled(net, x):
    """Each example depends on its neighbours, so only a refusal or a batch of 1 is right."""
    if net.pick(False, True):
        return x / (tf.reduce_max(tf.abs(x)) + 1e-3)
    return tf.clip_by_norm(x, 30.0)


def recurrent(net, x, lengths):
    """Takes a sequence, and gives one vector for it."""
    width, form = _width(net), net.pick("dynamic", "static", "both_ways", "keras", "scan")
    net.recipe[-1] += f"({form})"
    rate, cells = net.pick(0, 0.2), tf.nn.rnn_cell
    if form == "keras":
        kind = net.pick(tf_keras.layers.LSTM, tf_keras.layers.GRU, tf_keras.layers.SimpleRNN)
        # Keras 2 can give only the last step in TensorFlow 2's loops alone.
        rates = {"dropout": rate, "recurrent_dropout": net.pick(0, 0.2)}
        layer = kind(width, return_sequences=True, name="rnn", **rates)
        return net.keras(layer, x, training=net.training)[:, -1]
    if form == "scan":
        kernel, steps = net.weight("kernel", [x.shape[-1]] * 2), tf.transpose(x, [1, 0, 2])
        return tf.reduce_mean(tf.scan(lambda y, now: tf.tanh(y @ kernel + now), steps), 0)
    kind, is_variational = net.pick(cells.GRUCell, cells.LSTMCell), net.pick(False, True)
    keep = 1 - rate * tf.cast(net.training, tf.float32) if rate and net.is_training else 1.0
    keep = 1 - rate if net.training is True else keep

    def cell():
        options = {"input_size": x.shape[-1], "dtype": tf.float32}
        return cells.DropoutWrapper(kind(width), keep, keep, keep, is_variational, **options)

    if form == "static":
        return tf.nn.static_rnn(cell(), tf.unstack(x, axis=1)[:3], dtype=tf.float32)[0][-1]
    if form == "dynamic":
        return tf.reduce_sum(tf.nn.dynamic_rnn(cell(), x, lengths, dtype=tf.float32)[0], 1)
    sides = tf.nn.bidirectional_dynamic_rnn(cell(), cell(), x, lengths, dtype=tf.float32)[0]
    return tf.reduce_max(tf.concat(sides, -1), 1)


def attention(net, x, lengths):
    scores = tf.layers.dense(x, 4) @ tf.transpose(tf.layers.dense(x, 4), [0, 2, 1])
    if lengths is not None:
        scores -= 1e4 * (1 - tf.sequence_mask(lengths, x.shape[1], tf.float32)[:, None])
    weights = tf.layers.dropout(tf.nn.softmax(scores), 0.1, training=net.training)
    return tf.reduce_mean(weights @ x, 1)


ODD_PARTS = {
    spectral_dense: 2,
    cached_scale: 2,
    optional: 4,
    temperature: 2,
    observed: 3,
    refined: 2,
    running_scale: 1,
    stable_softmax: 1,
    batch_scaled: 0.3,
}
