"""Composes a seed's network, from its inputs to its train op."""

import contextlib

import numpy as np
import tensorflow.compat.v1 as tf

from tests.generators.graphs import layers
from tests.generators.graphs.noises import NOISES
from tests.generators.graphs.norms import NORMS

CLASSES, STEPS_IN_TIME, WORDS, TRAINING_BATCH = 3, 5, 12, 8


class Inputs:
    """A network's inputs: their data, and the placeholders or the pipeline that bring it."""

    def __init__(self, net):
        self.net = net
        self.kind = net.pick("vector", "vector", "image", "pixels", "sequence", "ids", "words")
        self.has_lengths = self.kind in ("sequence", "ids", "words") and net.pick(False, True)
        self.pipeline = net.pick("placeholder", "placeholder", "dataset", "handle", "queue")
        net.recipe += [self.kind, self.pipeline]
        # What a training session runs first, and the placeholders by their names.
        self.preparation, self.fed, self.handle = [], {}, None

    def sample(self, count, random):
        """The examples differ in scale and in level, as real ones do."""
        shape = {"vector": [6], "sequence": [STEPS_IN_TIME, 4]}.get(self.kind, [6, 6, 3])
        per_example = [count] + [1] * len(shape)
        x = random.normal(size=[count, *shape]) * random.uniform(0.3, 2, per_example)
        x = np.float32(x + random.normal(0.5, 0.5, per_example))
        if self.kind == "pixels":
            x = np.uint8(np.clip(100 + 40 * x, 0, 255))
        elif self.kind in ("ids", "words"):
            x = random.integers(0, WORDS, [count, STEPS_IN_TIME], np.int32)
            x = x if self.kind == "ids" else np.char.mod("w%d", x).astype(object)
        lengths = random.integers(1, STEPS_IN_TIME + 1, count, np.int32)
        data = {"labels": random.integers(0, CLASSES, count), "x": x}
        return data | ({"lengths": lengths} if self.has_lengths else {})

    def tensors(self):
        net, data = self.net, self.sample(64, np.random.default_rng(0))
        batch = net.batch if net.is_training else None
        kinds = {name: tf.as_dtype(x.dtype) for name, x in data.items()}
        if self.pipeline == "placeholder" or not net.is_training:
            for name, x in data.items():
                self.fed[name] = tf.placeholder(kinds[name], [batch, *x.shape[1:]], name)
            return self.fed
        size = batch or TRAINING_BATCH
        if self.pipeline == "queue":
            shapes = [x.shape[1:] for x in data.values()]
            queue = tf.FIFOQueue(64, list(kinds.values()), shapes, names=list(data))
            self.preparation.append(queue.enqueue_many(data))
            return queue.dequeue_many(size) if batch else queue.dequeue_up_to(size)
        dataset = tf.data.Dataset.from_tensor_slices(data).shuffle(64, seed=0).repeat()
        iterator = tf.data.make_initializable_iterator(dataset.batch(size, bool(batch)))
        self.preparation.append(iterator.initializer)
        if self.pipeline == "dataset":
            return iterator.get_next()
        self.handle = tf.placeholder(tf.string, [], "handle"), iterator.string_handle()
        structure = tf.data.get_output_types(iterator), tf.data.get_output_shapes(iterator)
        return tf.data.Iterator.from_string_handle(self.handle[0], *structure).get_next()


class Network:
    """One of the two graphs, which it builds in the default graph."""

    def __init__(self, net):
        self.net, self.inputs = net, Inputs(net)
        tf.train.get_or_create_global_step()
        given = self.inputs.tensors()
        scope = net.pick(None, "model", "tower_0/net")
        with tf.variable_scope(scope) if scope else contextlib.nullcontext():
            logits = self._logits(given["x"], given.get("lengths"))
        self.outputs = {"logits": tf.identity(logits, "logits")}
        if net.pick(False, True):
            self.outputs["scores"] = tf.nn.softmax(logits, name="scores")
        self.averaging = net.weighted({None: 14, "ema": 2, "scoped": 2, "all": 1, "by_hand": 1})
        self.uses_averages = bool(self.averaging) and net.pick(True, True, False)
        if self.averaging:
            net.recipe.append(f"averages={self.averaging}")
            net.flags.add(f"--{'' if self.uses_averages else 'no'}use_moving_averages")
        # The name of each variable's moving average.
        self.shadows = {}
        if net.is_training:
            self.train_op = self._train_op(logits, given["labels"])

    def _part(self, part, *inputs):
        self.net.recipe.append(part.__name__)
        # Tensors get the same names in both graphs, and so do the variables that average them.
        with tf.variable_scope(self.net.name(part.__name__)):
            return part(self.net, *inputs)

    def _logits(self, x, lengths):
        net, x = self.net, self._embedded(x)
        for _ in range(net.pick(1, 1, 2) if x.shape.rank > 2 else 0):
            x = self._block(x)
        if x.shape.rank == 3:
            x = self._part(
                net.pick(layers.recurrent, layers.recurrent, layers.attention), x, lengths
            )
        elif x.shape.rank == 4:
            x = tf.nn.max_pool2d(x, 2, 2, "SAME")
            x = net.pick(tf.layers.flatten, lambda x: tf.reduce_mean(x, [1, 2]), _flattened)(x)
        for _ in range(net.pick(1, 2) if self.inputs.kind == "vector" else net.pick(0, 1)):
            x = self._block(x)
        return tf.layers.dense(x, CLASSES, name="head")

    def _embedded(self, x):
        if x.dtype == tf.uint8:
            return tf.cast(x, tf.float32) / 64 - 1
        if x.dtype == tf.string:
            words = [f"w{n}" for n in range(WORDS - 2)]
            pairs = tf.lookup.KeyValueTensorInitializer(words, list(range(1, WORDS - 1)))
            x = tf.lookup.StaticHashTable(pairs, 0).lookup(x)
        if x.dtype.is_floating:
            return x
        table = tf.get_variable(
            "embedding",
            [WORDS, 4],
            initializer=tf.random_normal_initializer(),
            partitioner=self.net.pick(None, None, tf.fixed_size_partitioner(2)),
        )
        return tf.nn.embedding_lookup(table, x)

    def _block(self, x):
        net = self.net
        is_dense = x.shape.rank == 2 or net.pick(False, False, True)
        y = self._part(layers.dense if is_dense else layers.convolution, x)
        if net.random.random() < 0.75:
            y = self._part(net.weighted(NORMS), y)
        y = net.pick(tf.nn.relu, tf.tanh, tf.nn.elu, tf.nn.leaky_relu)(y)
        if net.random.random() < 0.65:
            y = self._part(net.weighted(NOISES), y)
        if net.random.random() < 0.35:
            y = self._part(net.weighted(layers.ODD_PARTS), y)
        return x + y if net.pick(False, True) and x.shape[-1] == y.shape[-1] else y

    def _train_op(self, logits, labels):
        net, step = self.net, tf.train.get_global_step()
        loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
        optimizer = net.pick(tf.train.AdamOptimizer(0.03), tf.train.GradientDescentOptimizer(0.1))
        pairs = [(x, v) for x, v in optimizer.compute_gradients(loss) if x is not None]
        clipped, _ = tf.clip_by_global_norm([x for x, _ in pairs], 2.0)
        updates = tf.get_collection(tf.GraphKeys.UPDATE_OPS)
        updates += [x for layer in net.keras_layers for x in layer.updates]
        with tf.control_dependencies(updates):
            applied = optimizer.apply_gradients(
                zip(clipped, (v for _, v in pairs), strict=True), step
            )
        with tf.control_dependencies([applied]):
            return tf.group(applied, *self._averaging_ops())

    def _averaging_ops(self):
        variables = tf.trainable_variables()
        if self.averaging == "all":
            variables += [x for x in tf.global_variables() if "/moving_mean:" in x.name]
        if self.averaging == "by_hand":
            for variable in variables:
                with tf.control_dependencies(None):
                    zeros = tf.zeros(variable.shape)
                    shadow = tf.Variable(zeros, False, name=f"slow/{variable.op.name}")
                self.shadows[variable.op.name] = shadow
                yield tf.assign(shadow, 0.6 * shadow + 0.4 * variable)
        elif self.averaging:
            steps = self.net.pick(None, tf.train.get_global_step())
            ema, half = tf.train.ExponentialMovingAverage(0.8, steps), len(variables) // 2
            yield ema.apply(variables[:half])
            with tf.variable_scope(
                "head" if self.averaging == "scoped" else tf.get_variable_scope()
            ):
                update = ema.apply(variables[half:])
            yield update
            self.shadows = {x.op.name: ema.average(x) for x in variables}


def _flattened(x):
    """With the batch size built in, where the graph has one."""
    return tf.reshape(x, [x.shape[0] or -1, x.shape[1:].num_elements()])
