"""The train op of a generated model.

Every write is ordered after the reads that it could race with, so that the plain Estimator has
one answer.
"""

import contextlib

import tensorflow.compat.v1 as tf
import tf_slim as slim

_RATE = 0.1
# A large epsilon keeps an adaptive optimizer from magnifying the rounding of a tiny gradient.
_EPSILON = 1e-2
_OPTIMIZERS = {
    "sgd": tf.train.GradientDescentOptimizer,
    "momentum": lambda rate: tf.train.MomentumOptimizer(rate, 0.8),
    "nesterov": lambda rate: tf.train.MomentumOptimizer(rate, 0.8, use_nesterov=True),
    "adam": lambda rate: tf.train.AdamOptimizer(rate / 2, epsilon=_EPSILON),
    "adagrad": tf.train.AdagradOptimizer,
    "adadelta": lambda rate: tf.train.AdadeltaOptimizer(rate * 3, epsilon=_EPSILON),
    "rmsprop": lambda rate: tf.train.RMSPropOptimizer(rate, momentum=0.5),
    "centered_rmsprop": lambda rate: tf.train.RMSPropOptimizer(rate, centered=True),
    "ftrl": lambda rate: tf.train.FtrlOptimizer(rate, l1_regularization_strength=0.001),
    "proximal_adagrad": lambda rate: tf.train.ProximalAdagradOptimizer(rate, 0.1, 0.01, 0.01),
    "keras_adam": lambda rate: tf.keras.optimizers.legacy.Adam(lambda: rate / 2, epsilon=_EPSILON),
    "keras_sgd": lambda rate: tf.keras.optimizers.legacy.SGD(lambda: rate, momentum=0.8),
    "loss_scaled": lambda rate: tf.train.experimental.MixedPrecisionLossScaleOptimizer(
        tf.train.MomentumOptimizer(rate, 0.8), "dynamic"
    ),
    "by_hand": lambda rate: _AdamWeightDecay(rate / 5),
}


class _AdamWeightDecay:
    """An optimizer of plain assignments, in the manner of BERT's."""

    def __init__(self, rate):
        self._rate = rate

    def apply_gradients(self, pairs):
        writes = []
        for gradient, variable in pairs:
            gradient = tf.convert_to_tensor(gradient)
            m, v = (_slot(variable, name) for name in ("adam_m", "adam_v"))
            new_m, new_v = 0.9 * m + 0.1 * gradient, 0.99 * v + 0.01 * tf.square(gradient)
            change = new_m / (tf.sqrt(new_v) + _EPSILON) + 0.1 * variable
            writes += [variable.assign(variable - self._rate * change)]
            writes += [m.assign(new_m), v.assign(new_v)]
        return tf.group(writes)


class TrainOp:
    """`op` is the train op. `wrap` is applied to each of TensorFlow's own optimizers."""

    def __init__(self, net, loss_fn, wrap):
        self._net, self._recipe, self._wrap = net, net.recipe, wrap
        self._step = tf.train.get_or_create_global_step()
        # The variable that a hook sets, if the schedule has one.
        self.assigned_rate = None
        self._tape = tf.GradientTape() if net.recipe.gradients == "tape" else None
        with self._tape or contextlib.nullcontext():
            self.loss = loss_fn()
        self._variables = tf.trainable_variables()
        recipe, averaging = net.recipe, averages(net.recipe)
        if recipe.average == "in_update_ops":
            tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, averaging.apply(averaged(recipe)))
        updates = [*tf.get_collection(tf.GraphKeys.UPDATE_OPS), *net.writes]
        is_grouped = recipe.updates == "grouped" and recipe.average != "in_update_ops"
        with tf.control_dependencies([] if is_grouped else updates):
            self.op = self._descend(self._rate())
        self.op = tf.group(self.op, updates)
        with tf.control_dependencies([self.op]):
            self.op = tf.group(self._afterwards(), [make() for make in net.last_writes])
        if recipe.average in ("after", "with_statistics"):
            with tf.control_dependencies([self.op]):
                self.op = averaging.apply(averaged(recipe))

    def _rate(self):
        kind, step = self._recipe.schedule, self._step
        if kind == "fed":
            rate = tf.placeholder(tf.float32, [], "rate")
            self._net.feeds[rate] = lambda number: _RATE / (1 + number)
            return rate
        if kind == "assigned":
            self.assigned_rate = tf.get_variable("rate", initializer=_RATE, trainable=False)
            return self.assigned_rate + 0
        schedules = {
            "constant": lambda: tf.constant(_RATE),
            "exponential": lambda: tf.train.exponential_decay(_RATE, step, 2, 0.5, staircase=True),
            "piecewise": lambda: tf.train.piecewise_constant(step, [1, 3], [_RATE, 0.05, 0.01]),
            "warm_up": lambda: tf.cond(
                step < 2,
                lambda: _RATE * tf.to_float(step + 1) / 3,
                lambda: tf.train.polynomial_decay(_RATE, step, 8),
            ),
            "cosine": lambda: tf.train.cosine_decay(_RATE, step, 7),
            "inverse_root": lambda: _RATE * tf.rsqrt(tf.to_float(step + 1)),
        }
        return schedules[kind]()

    def _optimizer(self, rate, name=None):
        optimizer = _OPTIMIZERS[name or self._recipe.optimizer](rate)
        if isinstance(optimizer, tf.train.Optimizer) and self._recipe.gradients == "minimize":
            return self._wrap(optimizer)
        return optimizer

    def _descend(self, rate):
        kind, optimizer, loss = self._recipe.gradients, self._optimizer(rate), self.loss
        if kind == "minimize":
            return optimizer.minimize(loss, self._step)
        if kind == "compute_gradients":
            pairs = self._clipped(self._wrap(optimizer).compute_gradients(loss))
            return optimizer.apply_gradients(pairs, self._step)
        if kind == "slim":
            return slim.learning.create_train_op(
                loss, self._wrap(optimizer), clip_gradient_norm=0.3
            )
        with tf.control_dependencies([self._update(kind, optimizer, rate)]):
            return tf.assign_add(self._step, 2 if kind == "counted_twice" else 1)

    def _update(self, kind, optimizer, rate):
        head = [x for x in self._variables if x.op.name.startswith("head")]
        body = [x for x in self._variables if not x.op.name.startswith("head")]
        if kind == "frozen":
            return optimizer.apply_gradients(self._pairs(self.loss, head))
        if kind in ("two_optimizers", "counted_twice"):
            pairs = self._pairs(self.loss, body), self._pairs(2 * self.loss, head)
            values = [getattr(x, "values", x) for each in pairs for x, _ in each]
            with tf.control_dependencies(values):
                second = self._optimizer(rate, "momentum").apply_gradients(pairs[1])
                return tf.group(optimizer.apply_gradients(pairs[0]), second)
        if kind == "in_turn":
            with tf.control_dependencies([optimizer.apply_gradients(self._pairs(self.loss, body))]):
                pairs = self._pairs(tf.identity(self.loss), head)
                return self._optimizer(rate, "momentum").apply_gradients(pairs)
        if kind == "inside_cond":
            # Every second step also shrinks the head.
            plain, pairs = self._optimizer(rate, "sgd"), self._pairs(self.loss, self._variables)

            def shrink():
                penalty = tf.add_n([tf.nn.l2_loss(x.read_value()) for x in head])
                return tf.group(plain.apply_gradients(self._pairs(penalty, head)))

            with tf.control_dependencies([optimizer.apply_gradients(pairs)]):
                return tf.cond(tf.equal(self._step % 2, 0), shrink, tf.no_op)
        pairs = self._pairs(self.loss, self._variables)
        if kind == "multiplied":
            pairs = slim.learning.multiply_gradients(pairs, {x.op.name: 3.0 for x in head})
        if kind == "noisy":
            pairs = [
                (tf.convert_to_tensor(gradient) + tf.random_normal(x.shape, 0, 0.02, seed=n + 1), x)
                for n, (gradient, x) in enumerate(pairs)
            ]
        if kind == "own_accumulation":
            pairs = self._every_second_step(pairs)
        return optimizer.apply_gradients(pairs)

    def _every_second_step(self, pairs):
        """Sums the gradients of two steps, and gives zeros in between."""
        is_due, result = tf.to_float(self._step % 2), []
        for gradient, variable in pairs:
            kept = _slot(variable, "sum")
            total = kept + tf.convert_to_tensor(gradient)
            with tf.control_dependencies([kept.assign(total * (1 - is_due))]):
                result.append((total * is_due, variable))
        return result

    def _pairs(self, loss, variables):
        if self._tape:
            gradients = self._tape.gradient(loss, variables)
        else:
            gradients = tf.gradients(loss, variables, gate_gradients=True)
        return self._clipped(zip(gradients, variables, strict=True))

    def _clipped(self, pairs):
        gradients, variables = zip(*(pair for pair in pairs if pair[0] is not None), strict=True)
        if self._recipe.clipping == "global_norm":
            gradients = tf.clip_by_global_norm(gradients, 0.3)[0]
        elif self._recipe.clipping == "norm":
            gradients = [tf.clip_by_norm(x, 0.1) for x in gradients]
        elif self._recipe.clipping == "value":
            gradients = [tf.clip_by_value(tf.convert_to_tensor(x), -0.05, 0.05) for x in gradients]
        return list(zip(gradients, variables, strict=True))

    def _afterwards(self):
        if self._recipe.afterwards == "clip_weights":
            return [x.assign(tf.clip_by_value(x.read_value(), -0.5, 0.5)) for x in self._variables]
        if self._recipe.afterwards == "decay_weights":
            return [x.assign_sub(0.02 * x.read_value()) for x in self._variables]
        return []


def averages(recipe):
    updates = tf.train.get_global_step() if recipe.average == "with_statistics" else None
    return tf.train.ExponentialMovingAverage(0.8, updates)


def averaged(recipe):
    """The variables that have a moving average."""
    statistics = tf.global_variables(".*/moving_(mean|variance):0$")
    return [*tf.trainable_variables(), *statistics * (recipe.average == "with_statistics")]


def _slot(variable, name):
    start = tf.zeros_initializer()
    return tf.get_variable(
        f"{variable.op.name}/{name}", variable.shape, None, start, trainable=False
    )
