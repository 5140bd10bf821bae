"""Normalizations, as the libraries and as people write them. Each takes a tensor of any rank."""

import tensorflow.compat.v1 as tf
import tf_keras
import tf_slim as slim
from tensorflow.python.training.moving_averages import assign_moving_average

EPSILON = 1e-3


def _decay(net):
    return net.pick(0.5, 0.8, 0.9, 0.99)


def _axes(x):
    return list(range(x.shape.rank - 1))


def _affine(net, x):
    return net.weight("beta", x.shape[-1:], 0), net.weight("gamma", x.shape[-1:], 1)


def _averages(net, x):
    return net.state("mean", x.shape[-1:], 0), net.state("variance", x.shape[-1:], 1)


def _after(net, updates, values, is_collected):
    """The updates go into the usual collection, or the values wait for them."""
    if is_collected and isinstance(net.training, bool):
        for update in updates:
            tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, update)
        return values
    with tf.control_dependencies(updates):
        return [tf.identity(x) for x in values]


def layers_norm(net, x):
    return tf.layers.batch_normalization(
        x,
        momentum=_decay(net),
        fused=net.pick(None, False),
        center=net.pick(True, True, False),
        scale=net.pick(True, True, False),
        training=net.training,
    )


def layers_renorm(net, x):
    clipping = net.pick(None, {"rmax": 3.0, "rmin": 1 / 3, "dmax": 5.0})
    options = {"renorm_clipping": clipping, "renorm_momentum": _decay(net)}
    return tf.layers.batch_normalization(
        x, momentum=_decay(net), renorm=True, training=net.training, **options
    )


def ghost_norm(net, x):
    net.multiple = 2
    return tf.layers.batch_normalization(
        x, momentum=_decay(net), virtual_batch_size=2, training=net.training
    )


def frozen_norm(net, x):
    return tf.layers.batch_normalization(
        x, moving_mean_initializer=tf.random_normal_initializer(), training=False
    )


def slim_norm(net, x):
    return slim.batch_norm(
        x,
        decay=_decay(net),
        scale=net.pick(False, True),
        fused=net.pick(None, False),
        zero_debias_moving_mean=net.pick(False, True),
        updates_collections=net.pick(tf.GraphKeys.UPDATE_OPS, None),
        is_training=net.training,
    )


def keras_norm(net, x):
    options = net.pick({}, {}, {"fused": False}, {"renorm": True})
    layer = tf_keras.layers.BatchNormalization(momentum=_decay(net), name="norm", **options)
    return net.keras(layer, x, training=net.training)


def shared_norm(net, x):
    """One layer on two branches, as in a Siamese network."""
    layer = tf.layers.BatchNormalization(momentum=_decay(net))
    sides = [layer(each, training=net.training) for each in (x, tf.tanh(x))]
    return sides[0] + 0.5 * sides[1]


def assigned_norm(net, x):
    """Moments or the fused op, with one of the usual ways to update the averages."""
    (beta, gamma), averages, decay = _affine(net, x), _averages(net, x), _decay(net)
    form = net.pick("assign", "assign_sub", "library", "debiased", "unbiased")
    is_fused, is_collected = net.pick(False, True) and x.shape.rank == 4, net.pick(False, True)
    keeps_dims = net.pick(False, True)
    net.recipe[-1] += f"({form})"

    def update(variable, value):
        if form == "assign_sub":
            return tf.assign_sub(variable, (1 - decay) * (variable - value))
        if form in ("library", "debiased"):
            return assign_moving_average(variable, value, decay, zero_debias=form == "debiased")
        return tf.assign(variable, variable * decay + value * (1 - decay))

    def in_training():
        if is_fused:
            y, *moments = tf.nn.fused_batch_norm(x, gamma, beta, epsilon=EPSILON)
        else:
            moments = tf.nn.moments(x, _axes(x), keep_dims=keeps_dims)
            y = tf.nn.batch_normalization(x, *moments, beta, gamma, EPSILON)
            moments = [tf.reshape(each, [-1]) for each in moments] if keeps_dims else [*moments]
        if form == "unbiased" and not is_fused:
            count = tf.cast(tf.reduce_prod(tf.shape(x)[:-1]), tf.float32)
            moments[1] *= count / (count - 1)
        return _after(net, list(map(update, averages, moments)), [y], is_collected)[0]

    return net.either(
        in_training, lambda: tf.nn.batch_normalization(x, *averages, beta, gamma, EPSILON)
    )


def ema_norm(net, x):
    """The form of the best-known answer on Stack Overflow."""
    beta, gamma = _affine(net, x)
    moments = tf.nn.moments(x, _axes(x), name="moments")
    ema = tf.train.ExponentialMovingAverage(net.pick(0.5, 0.7), zero_debias=net.pick(False, True))

    def updated():
        with tf.control_dependencies([ema.apply(moments)]):
            return [tf.identity(each) for each in moments]

    update = ema.apply(moments) if net.control_flow == 2 or not net.is_training else None

    def waiting():
        with tf.control_dependencies([update]):
            return [tf.identity(each) for each in moments]

    def averaged():
        return [tf.convert_to_tensor(ema.average(each)) for each in moments]

    chosen = net.either(updated if update is None else waiting, averaged)
    return tf.nn.batch_normalization(x, *chosen, beta, gamma, EPSILON)


def deviation_norm(net, x):
    """It averages the standard deviation, and may correct for it as the renorm paper does."""
    (beta, gamma), (mean, deviation) = _affine(net, x), _averages(net, x)
    rate, is_renorm = 1 - _decay(net), net.pick(False, True)

    def in_training():
        own_mean = tf.reduce_mean(x, _axes(x))
        own = tf.sqrt(tf.reduce_mean(tf.square(x - own_mean), _axes(x)) + EPSILON)
        y = (x - own_mean) / own
        if is_renorm:
            r = tf.stop_gradient(tf.clip_by_value(own / deviation, 0.5, 2))
            y = y * r + tf.stop_gradient(tf.clip_by_value((own_mean - mean) / deviation, -3, 3))
        with tf.control_dependencies([y]):
            pairs = ((mean, own_mean), (deviation, own))
            updates = [tf.assign_add(old, rate * (new - old)) for old, new in pairs]
        return _after(net, updates, [y], is_collected=False)[0]

    return net.either(in_training, lambda: (x - mean) / deviation) * gamma + beta


def early_renorm(net, x):
    """Batch renormalization as TensorFlow had it until 1.13, with a weight for each average."""
    (beta, gamma), averages, decay = _affine(net, x), _averages(net, x), _decay(net)
    sums = [net.state(f"renorm_{name}", x.shape[-1:], 0) for name in ("mean", "stddev")]
    weights = [net.state(f"renorm_{name}_weight", [], 0) for name in ("mean", "stddev")]

    def debiased(total, weight, value):
        total = assign_moving_average(total, value, 0.9, zero_debias=False)
        return total / assign_moving_average(weight, tf.constant(1.0), 0.9, zero_debias=False)

    def in_training():
        mean, variance = tf.nn.moments(x, _axes(x))
        own = [mean, tf.sqrt(variance + EPSILON)]
        mixed = [s + (1 - w) * value for s, w, value in zip(sums, weights, own, strict=True)]
        r, d = map(tf.stop_gradient, (own[1] / mixed[1], (mean - mixed[0]) / mixed[1]))
        y = tf.nn.batch_normalization(x, mean, variance, d * gamma + beta, r * gamma, EPSILON)
        with tf.control_dependencies([r, d]):
            new_mean, new_deviation = map(debiased, sums, weights, map(tf.identity, own))
        pairs = zip(averages, (new_mean, tf.square(new_deviation) - EPSILON), strict=True)
        updates = [assign_moving_average(*pair, decay, zero_debias=False) for pair in pairs]
        return _after(net, updates, [y], is_collected=True)[0]

    return net.either(
        in_training, lambda: tf.nn.batch_normalization(x, *averages, beta, gamma, EPSILON)
    )


def early_moments_norm(net, x):
    """TensorFlow 1.0 summed around the moving mean. The decay follows the step, as PointNet's."""
    (beta, gamma), averages = _affine(net, x), _averages(net, x)
    is_traced = net.pick(False, True) and net.use_resource

    def in_training():
        shift = tf.stop_gradient(averages[0] + 0)
        counts, sums, squares, _ = tf.nn.sufficient_statistics(x, _axes(x), shift)
        moments = tf.nn.normalize_moments(counts, sums, squares, shift)
        step = tf.cast(tf.train.get_global_step(), tf.float32)
        decay = tf.minimum(0.99, 1 - 0.5 * tf.pow(0.5, tf.floor(step / 4)))

        def normalize(x, mean, variance, decay):
            pairs = zip(averages, (mean, variance), strict=True)
            updates = [old.assign_sub((old - new) * (1 - decay)) for old, new in pairs]
            y = tf.nn.batch_normalization(x, mean, variance, beta, gamma, EPSILON)
            return _after(net, updates, [y], is_collected=False)[0]

        if is_traced and net.is_baked:
            normalize = tf.function(normalize, autograph=False)
        return normalize(x, *moments, decay)

    return net.either(
        in_training, lambda: tf.nn.batch_normalization(x, *averages, beta, gamma, EPSILON)
    )


def blended_norm(net, x):
    """It chooses its statistics with `tf.where`, and averages the first two raw moments."""
    (beta, gamma), averages = _affine(net, x), _averages(net, x)
    raw = list(averages)
    if net.is_training:
        own = [tf.reduce_mean(each, _axes(x)) for each in (x, tf.square(x))]
        for old, new in zip(averages, own, strict=True):
            tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, tf.assign(old, 0.8 * old + 0.2 * new))
        raw = [tf.where(net.training, *pair) for pair in zip(own, averages, strict=True)]
    return (x - raw[0]) * tf.rsqrt(raw[1] - tf.square(raw[0]) + EPSILON) * gamma + beta


def looped_norm(net, x):
    """Batch norm inside a loop, which updates its averages in each iteration."""
    (beta, gamma), averages = _affine(net, x), _averages(net, x)

    def in_training(y):
        moments = tf.nn.moments(y, _axes(y))
        pairs = zip(averages, moments, strict=True)
        with tf.control_dependencies([tf.assign_sub(old, 0.2 * (old - new)) for old, new in pairs]):
            return tf.identity(tf.nn.batch_normalization(y, *moments, beta, gamma, EPSILON))

    def step(n, y):
        y = net.either(
            lambda: in_training(y),
            lambda: tf.nn.batch_normalization(y, *averages, beta, gamma, EPSILON),
        )
        return n + 1, tf.reshape(tf.tanh(y) + x, tf.shape(x))

    shapes = (tf.TensorShape([]), tf.TensorShape([None, *x.shape[1:]]))
    return tf.ensure_shape(tf.while_loop(lambda n, _: n < 2, step, (0, x), shapes)[1], x.shape)


def channels_first_norm(net, x):
    if x.shape.rank == 2:
        return layers_norm(net, x)
    order = [0, x.shape.rank - 1, *range(1, x.shape.rank - 1)]
    y = tf.layers.batch_normalization(
        tf.transpose(x, order), 1, _decay(net), fused=False, training=net.training
    )
    return tf.transpose(y, [0, *range(2, x.shape.rank), 1])


def keras_layer_norm(net, x):
    return net.keras(tf_keras.layers.LayerNormalization(name="layer_norm"), x)


def slim_layer_norm(net, x):
    moments = tf.nn.moments(x, list(range(1, x.shape.rank)), keep_dims=True)
    if net.pick(False, True):
        return tf.nn.batch_normalization(x, *moments, *_affine(net, x), 1e-5)
    return slim.layer_norm(x)


def instance_norm(net, x):
    if x.shape.rank < 4:
        return tf.nn.l2_normalize(x, -1, 1e-3)
    if net.pick(False, True):
        return slim.instance_norm(x, epsilon=EPSILON)
    return net.keras(tf_keras.layers.GroupNormalization(1, name="group_norm"), x)


NORMS = {
    layers_norm: 5,
    layers_renorm: 2,
    ghost_norm: 0.3,
    frozen_norm: 1,
    slim_norm: 5,
    keras_norm: 4,
    shared_norm: 1,
    assigned_norm: 6,
    ema_norm: 2,
    deviation_norm: 2,
    early_renorm: 1,
    early_moments_norm: 2,
    blended_norm: 1,
    looped_norm: 1,
    channels_first_norm: 1,
    keras_layer_norm: 2,
    slim_layer_norm: 2,
    instance_norm: 1,
}
