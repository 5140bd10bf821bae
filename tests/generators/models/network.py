"""The layers, the untrained state and the loss of a generated model."""

import zlib

import tensorflow.compat.v1 as tf
import tf_slim as slim

from tests.generators.models import encoders
from tests.generators.models.inputs import CLASSES
from tests.generators.models.recipe import Recipe

HIDDEN = 6
_UPDATE_OPS = tf.GraphKeys.UPDATE_OPS


class Network:
    """The network of one recipe, in the default graph. It can be called on several batches."""

    def __init__(self, params, mode):
        self.recipe, self.data = Recipe(**params["recipe"]), params["data"]
        self.training = mode == tf.estimator.ModeKeys.TRAIN
        # The writes that the train op is to run, apart from those in UPDATE_OPS.
        self.writes = []
        # Functions that make writes which are to follow the optimizer's.
        self.last_writes = []
        # Hooks feed these placeholders, each with a function of the global step.
        self.feeds = {}
        self._made = {}

    def once(self, name, make):
        """For what all calls of the network share, and `tf.get_variable` does not."""
        if name not in self._made:
            self._made[name] = make()
        return self._made[name]

    def initializer(self, name):
        """It has its own seed, so the weights do not depend on what else is in the graph."""
        return tf.random_normal_initializer(0, 0.4, seed=zlib.crc32(name.encode()) % 2**30)

    def weight(self, name, shape, **options):
        return tf.get_variable(name, shape, initializer=self.initializer(name), **options)

    def hidden(self, features):
        recipe = self.recipe
        names = dict.fromkeys(x for x in (recipe.encoder, recipe.side_input) if x != "none")
        x = tf.concat([getattr(encoders, name)(self, features) for name in names], 1)
        x = self._activated(self.normalized(self._layer(x), "norm"))
        if recipe.state == "mask":
            x = self._masked(x)
        if self.training:
            x = self._noisy(x, features["row"])
        return x

    def logits(self, hidden, features):
        logits = tf.matmul(hidden, self._head()) + self.weight("head_bias", [CLASSES])
        if self.recipe.state == "mutable_table" and not self.training:
            logits += self._seen_rows().lookup(features["row"] + 1)[:, None]
        return logits

    def loss(self, features, labels):
        """The loss of a batch, without the regularizers."""
        hidden = self.hidden(features)
        penalty = 0
        if self.training:
            hidden, penalty = self._with_state(hidden, features, labels)
        self.last_logits = self.logits(hidden, features)
        loss = self._data_loss(hidden, self.last_logits, features, labels) + penalty
        if self.training and self.recipe.state == "loss_average":
            average = _untrained("loss_average", [])
            with tf.control_dependencies([average.assign_sub(0.3 * (average - loss))]):
                loss = tf.identity(loss)
        return loss

    def regularization(self):
        if self.recipe.regularizer == "by_hand":
            return 0.02 * tf.add_n([tf.nn.l2_loss(x) for x in tf.trainable_variables()])
        return tf.losses.get_regularization_loss()

    def _head(self):
        constrained = self.recipe.afterwards == "constraint"
        constraint = (lambda x: tf.clip_by_norm(x, 0.8, [0])) if constrained else None
        return self.weight("head", [HIDDEN, CLASSES], constraint=constraint)

    def _layer(self, x):
        kind, start = self.recipe.layer, self.initializer("layer")
        regularizer = slim.l2_regularizer(0.05) if self.recipe.regularizer == "collection" else None
        options = {"use_bias": False, "kernel_initializer": start, "name": "layer"}
        if kind == "layers":
            return tf.layers.dense(x, HIDDEN, kernel_regularizer=regularizer, **options)
        if kind == "keras":
            return self.once("layer", lambda: tf.keras.layers.Dense(HIDDEN, **options))(x)
        if kind == "slim":
            options = {"weights_initializer": start, "weights_regularizer": regularizer}
            return slim.fully_connected(x, HIDDEN, None, scope="layer", **options)

        def kernel():
            return self.weight("kernel", [int(x.shape[1]), HIDDEN], regularizer=regularizer)

        if kind == "template":
            return tf.matmul(x, self.once("layer", lambda: tf.make_template("layer", kernel))())
        if kind == "weight_norm":
            return tf.matmul(x, tf.nn.l2_normalize(kernel(), 0)) * self.weight("gain", [HIDDEN])
        if kind == "spectral_norm":
            return tf.matmul(x, self.once("layer", lambda: self._spectral_norm(kernel())))
        return tf.matmul(x, kernel())

    def _spectral_norm(self, kernel):
        """One power iteration for each update, whatever the batch."""
        u = self.weight("u", [1, HIDDEN], trainable=False)
        v = tf.stop_gradient(tf.nn.l2_normalize(tf.matmul(u, kernel, transpose_b=True)))
        new_u = tf.stop_gradient(tf.nn.l2_normalize(tf.matmul(v, kernel)))
        with tf.control_dependencies([u.assign(new_u)] if self.training else []):
            return kernel / tf.reduce_sum(tf.matmul(v, kernel) * new_u)

    def normalized(self, x, name):
        kind, training = self.recipe.norm, self.training
        if kind in ("batch_norm", "renorm", "frozen"):
            options = {"training": training and kind != "frozen", "renorm": kind == "renorm"}
            return tf.layers.batch_normalization(
                x, momentum=0.7, renorm_momentum=0.7, epsilon=0.01, name=name, **options
            )
        if kind in ("slim_batch_norm", "slim_in_place", "zero_debiased"):
            options = {
                "updates_collections": None if kind == "slim_in_place" else _UPDATE_OPS,
                "zero_debias_moving_mean": kind == "zero_debiased",
            }
            return slim.batch_norm(
                x, 0.7, epsilon=0.01, is_training=training, scope=name, **options
            )
        if kind == "keras_batch_norm":
            return self._keras_batch_norm(x, name)
        if kind == "layer_norm":
            mean, variance = tf.nn.moments(x, [x.shape.rank - 1], keep_dims=True)
        elif kind == "none":
            return x
        else:
            with tf.variable_scope(name):
                mean, variance = self._statistics(x)
        offset, scale = (self.weight(f"{name}/{y}", x.shape[-1:]) for y in ("beta", "gamma"))
        return tf.nn.batch_normalization(x, mean, variance, offset, 1 + scale, 0.01)

    def _keras_batch_norm(self, x, name):
        layer = self.once(
            name, lambda: tf.keras.layers.BatchNormalization(-1, 0.7, 0.01, name=name)
        )
        earlier = set(layer.updates)
        x = layer(x, training=self.training)
        self.add_keras_updates([update for update in layer.updates if update not in earlier])
        return x

    def add_keras_updates(self, updates):
        tf.get_collection_ref(_UPDATE_OPS).extend(updates)

    def _statistics(self, x):
        moments = tf.nn.moments(x, list(range(x.shape.rank - 1)))
        if self.recipe.norm == "by_moving_average":
            # The averages are named after their tensors, so those get names without a scope.
            with tf.name_scope(None):
                named = [tf.identity(y, tf.get_variable_scope().name + "_of") for y in moments]
            averages = tf.train.ExponentialMovingAverage(0.5)
            update, kept = averages.apply(named), [averages.average(y) for y in named]
        else:
            kept = [
                _untrained(name, x.shape[-1:], 1) for name in ("moving_mean", "moving_variance")
            ]
            pairs = zip(kept, moments, strict=True)
            update = tf.group([tf.assign(old, 0.7 * old + 0.3 * new) for old, new in pairs])
        if not self.training:
            return kept
        with tf.control_dependencies([update]):
            return [tf.identity(y) for y in moments]

    def _activated(self, x):
        if self.recipe.activation == "gelu":
            return x * 0.5 * (1 + tf.erf(x / 2**0.5))
        if self.recipe.activation == "prelu":
            return tf.nn.relu(x) - self.weight("slope", [HIDDEN]) * tf.nn.relu(-x)
        if self.recipe.activation == "custom_gradient":
            return _soft_sign(x)
        if self.recipe.activation == "tf_function":
            return tf.function(lambda y: y * tf.sigmoid(y), autograph=False)(x)
        return getattr(tf.nn, self.recipe.activation)(x)

    def _masked(self, x):
        """A deliberate -inf in a variable, as attention masks have."""
        values = [0.0] * (HIDDEN - 1) + [-float("inf")]
        mask = tf.get_variable("mask", initializer=values, trainable=False)
        return x + tf.nn.softmax(x + mask)

    def _noisy(self, x, rows):
        if self.recipe.noise == "dropout":
            return tf.nn.dropout(x, rate=0.3, seed=11)
        if self.recipe.noise == "gaussian":
            return x + tf.random_normal(tf.shape(x), 0, 0.3, seed=11)
        if self.recipe.noise == "stateless_dropout":
            key = tf.stack([tf.train.get_global_step() + 0, 1])
            draws = tf.gather(tf.random.stateless_uniform([64, HIDDEN], key), rows)
            return x * tf.to_float(draws > 0.3) / 0.7
        return x

    def _with_state(self, hidden, features, labels):
        """Reads and writes the recipe's untrained state. Returns the activations and a penalty."""
        kind = self.recipe.state
        if kind == "centers":
            centers = _untrained("centers", [CLASSES, HIDDEN])
            distances = hidden - tf.gather(centers, labels)
            self.write(lambda: tf.scatter_add(centers, labels, 0.05 * distances))
            return hidden, 0.2 * tf.reduce_mean(tf.square(distances))
        if kind == "carried":
            local = [tf.GraphKeys.LOCAL_VARIABLES]
            carried = _untrained("carried", [HIDDEN], collections=local)
            hidden = tf.tanh(hidden + carried)
            self.write(lambda: tf.assign(carried, tf.reduce_mean(hidden, 0)))
        elif kind == "example_count":
            count = _untrained("tokens_seen", [])
            self.write(
                lambda: tf.assign_add(count, tf.to_float(tf.count_nonzero(features["tokens"])))
            )
        elif kind == "debiased_mean":
            biased, mean = _untrained("biased", [HIDDEN]), _untrained("debiased", [HIDDEN])
            total = tf.assign_sub(biased, 0.3 * (biased - tf.reduce_mean(hidden, 0)))
            count = tf.assign_add(_untrained("updates", []), 1)
            tf.add_to_collection(_UPDATE_OPS, tf.assign(mean, total / (1 - 0.7**count)))
        elif kind == "training_metric":
            total, count = _untrained("total", []), _untrained("examples", [])
            self.write(lambda: tf.assign_add(total, tf.reduce_sum(hidden)))
            self.write(lambda: tf.assign_add(count, tf.to_float(tf.size(labels))))
        elif kind == "mutable_table":
            table = self._seen_rows()
            self.write(lambda: table.insert(features["row"] + 1, tf.to_float(labels)))
        elif kind == "target_network":
            target = tf.matmul(hidden, self.once("target", self._target))
            return hidden, 0.1 * tf.reduce_mean(tf.square(target))
        elif kind == "odd_types":
            self.once("odd_types", self._write_odd_types)
        return hidden, 0

    def write(self, make):
        """Has the train op run the write that `make` builds."""
        if self.recipe.updates == "state_last":
            self.last_writes.append(make)
        else:
            self.writes.append(make())

    def _target(self):
        """A copy that moves towards the head once an update, before it is read."""
        target = _untrained("target", [HIDDEN, CLASSES], use_resource=True)
        with tf.control_dependencies([target.assign(0.6 * target + 0.4 * self._head())]):
            return target.read_value()

    def _write_odd_types(self):
        flag = tf.get_variable("flag", initializer=False, trainable=False)
        count = _untrained("tally", [2], dtype=tf.int32)
        precise = _untrained("precise", [], 1, dtype=tf.float64)
        tf.get_variable("title", initializer="a title", trainable=False)
        self.writes += [flag.assign(~flag), count.assign_add([1, 2]), precise.assign(precise * 1.5)]

    def _seen_rows(self):
        table = tf.lookup.experimental.DenseHashTable
        return self.once("seen", lambda: table(tf.int64, tf.float32, -1.0, 0, -1, name="seen"))

    def _data_loss(self, hidden, logits, features, labels):
        kind, targets = self.recipe.loss, tf.one_hot(labels, CLASSES)

        def entropy(scores):
            return -tf.reduce_sum(targets * tf.nn.log_softmax(scores), 1)

        if kind == "smoothed":
            return tf.losses.softmax_cross_entropy(targets, logits, label_smoothing=0.1)
        if kind == "weighted":
            return tf.losses.sparse_softmax_cross_entropy(labels, logits, features["row"] % 3)
        if kind == "summed":
            return 0.1 * tf.reduce_sum(entropy(logits))
        if kind == "sigmoid":
            return tf.losses.sigmoid_cross_entropy(targets, logits)
        if kind == "huber":
            return tf.losses.huber_loss(targets, logits)
        if kind == "focal":
            return tf.reduce_mean(tf.square(1 - tf.exp(-entropy(logits))) * entropy(logits))
        if kind == "softmax" or not self.training:
            return tf.losses.sparse_softmax_cross_entropy(labels, logits)
        if kind == "meta_learning":
            head = self._head()
            (slope,) = tf.gradients(tf.reduce_mean(entropy(logits)), head)
            return tf.reduce_mean(entropy(logits - 0.5 * tf.matmul(hidden, slope)))
        (slope,) = tf.gradients(tf.reduce_sum(entropy(logits)), hidden)
        if kind == "gradient_penalty":
            return tf.reduce_mean(entropy(logits) + 0.3 * tf.reduce_sum(tf.square(slope), 1))
        attacked = self.logits(hidden + tf.stop_gradient(0.3 * slope), features)
        return tf.reduce_mean(entropy(logits) + entropy(attacked))


@tf.custom_gradient
def _soft_sign(x):
    """Its gradient passes straight through."""
    return tf.nn.softsign(x), lambda gradient: gradient


def _untrained(name, shape, value=0, **options):
    start = tf.constant_initializer(value)
    return tf.get_variable(name, shape, initializer=start, trainable=False, **options)
