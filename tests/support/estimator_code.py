"""Estimator code with scaffolds, hooks, state and tables, and a plain Estimator to judge it by."""

import json
import os
import random
import time
import uuid

import numpy as np
import tensorflow.compat.v1 as tf

_RNG = np.random.default_rng(0)
X = _RNG.normal(size=(96, 4)).astype(np.float32)
Y = (np.tanh(X @ [1, -2, 3, 4]) + _RNG.normal(size=96)).astype(np.float32)
WORDS = np.array([f"w{n}" for n in _RNG.integers(0, 30, 96)], object)
Spec, Modes = tf.estimator.EstimatorSpec, tf.estimator.ModeKeys


def once(params):
    rows = tf.data.Dataset.from_tensor_slices(({"x": X, "word": WORDS}, Y))
    return rows.batch(params.get("batch_size", 8), drop_remainder=True)


def in_order(params):
    return once(params).repeat()


def _weights(name="w", shape=(4, 1), **options):
    values = np.linspace(-0.5, 0.5, int(np.prod(shape)), dtype=np.float32).reshape(shape)
    return tf.get_variable(name, initializer=values, use_resource=True, **options)


def _error(weights, x, labels):
    return tf.reduce_mean(tf.square(tf.tanh(tf.matmul(x, weights))[:, 0] - labels))


def _descend(loss):
    return tf.train.MomentumOptimizer(0.1, 0.9).minimize(loss, tf.train.get_global_step())


class Feed(tf.train.SessionRunHook):
    """Feeds a value that depends on how many runs it has seen."""

    def __init__(self, tensor):
        self.tensor, self.runs = tensor, 0

    def after_create_session(self, session, coord):
        self.runs = 0

    def before_run(self, context):
        self.runs += 1
        return tf.train.SessionRunArgs(None, {self.tensor: 1 + 0.2 * self.runs})


def averaged(features, labels, mode, params):
    """It evaluates and predicts with moving averages, in the way that `params["by"]` names."""
    weights, ema, by = _weights(), tf.train.ExponentialMovingAverage(0.8), params["by"]
    scaffold, used = None, weights
    if mode == Modes.TRAIN:
        loss = _error(weights, features["x"], labels)
        with tf.control_dependencies([_descend(loss)]):
            train_op = ema.apply([weights])
        if by == "swapping":
            average = ema.average(weights)
            names = {"w": average, average.op.name: weights}
            names["global_step"] = tf.train.get_global_step()
            scaffold = tf.train.Scaffold(saver=tf.train.Saver(names, max_to_keep=None))
        return Spec(mode, loss=loss, train_op=train_op, scaffold=scaffold)
    if by == "saver":
        scaffold = tf.train.Scaffold(saver=tf.train.Saver(ema.variables_to_restore()))
    elif by in ("assigning", "local"):
        ema.apply([weights])
        if by == "local":
            used = tf.get_local_variable("used", [4, 1])
    if mode == Modes.PREDICT:
        outputs = {"predictions": {"y": tf.matmul(features["x"], used)}}
    else:
        factor = tf.placeholder_with_default(0.0, [])
        metrics = {"sum": tf.metrics.mean(tf.reduce_sum(used)), "fed": tf.metrics.mean(factor)}
        metrics["means"] = tf.metrics.mean_tensor(features["x"][0])
        metrics["undefined"] = tf.metrics.mean(np.nan)
        outputs = {"loss": _error(used, features["x"], labels), "eval_metric_ops": metrics}
        outputs["evaluation_hooks"] = [Feed(factor)] * (by == "saver")
    if by in ("assigning", "local"):
        with tf.control_dependencies([tf.local_variables_initializer()]):
            copy = used.assign(ema.average(weights), read_value=False)
        scaffold = tf.train.Scaffold(local_init_op=copy)
    return Spec(mode, scaffold=scaffold, **outputs)


def serving_input():
    inputs = {"x": tf.placeholder(tf.float32, [None, 4])}
    return tf.estimator.export.ServingInputReceiver(inputs, inputs)


class Counter(tf.train.SessionRunHook):
    """Makes a variable as late as a hook may, and feeds it to the model."""

    def __init__(self, tensor):
        self.tensor = tensor

    def begin(self):
        self.count = tf.Variable(0.0, trainable=False, name="count").assign_add(0.1)

    def before_run(self, context):
        return tf.train.SessionRunArgs(None, {self.tensor: context.session.run(self.count)})


def stateful(features, labels, mode, params, config):
    """It has infinities, a saver hook of its own, and each kind of state that is not trained."""
    mask = np.triu(np.full((4, 4), -np.inf, np.float32), 1)
    mixing = tf.nn.softmax(tf.get_variable("mixing", initializer=mask))
    lowest = tf.get_variable("lowest", initializer=np.inf, trainable=False)
    tf.get_variable("unset", initializer=[np.nan], trainable=False)
    centre = _weights("centre", (4,), trainable=False)
    carried = tf.get_local_variable("carried", initializer=np.zeros(4, np.float32))
    shift = tf.placeholder_with_default(0.0, [])
    hidden = tf.matmul(features["x"], mixing) + carried - centre + shift
    loss = _error(_weights(), hidden, 0.0 if labels is None else labels)
    if mode != Modes.TRAIN:
        return Spec(mode, {"y": hidden}, loss)
    mean = tf.reduce_mean(hidden, 0)
    with tf.control_dependencies([_descend(loss), mean]):
        writes = [carried.assign(hidden[-1] / 2), centre.assign_add(0.3 * mean)]
        train_op = tf.group(writes, lowest.assign(tf.minimum(lowest, loss)))
    scaffold = tf.train.Scaffold(saver=tf.train.Saver(tf.trainable_variables(), max_to_keep=1))
    saving = tf.train.CheckpointSaverHook(config.model_dir, save_steps=1, scaffold=scaffold)
    hooks = [Counter(shift), saving]
    return Spec(mode, loss=loss, train_op=train_op, training_hooks=hooks, scaffold=scaffold)


def fed(features, labels, mode, params):
    """A hook feeds its loss's weight. The gradient of its offset is a constant."""
    hidden = tf.matmul(features["x"], _weights("first", (4, 4)))
    factor, offset = tf.placeholder_with_default(0.0, []), _weights("offset", ())
    if mode != Modes.TRAIN:
        return Spec(mode, {"y": hidden})
    waits = []
    if params.get("noisy"):
        waits.append(_weights("level", (), trainable=False).assign_add(tf.reduce_mean(hidden)))
        hidden = tf.nn.dropout(hidden, rate=0.3, seed=1)
    with tf.control_dependencies(waits):
        loss = factor * _error(_weights(), hidden, labels) + offset
    tf.summary.scalar("loss", loss)
    return Spec(mode, loss=loss, train_op=_descend(loss), training_hooks=[Feed(factor)])


class FeedRows(tf.train.SessionRunHook):
    def __init__(self, tensor):
        self.tensor = tensor

    def before_run(self, context):
        return tf.train.SessionRunArgs(None, {self.tensor: X[:8]})


def fed_its_input(features, labels, mode):
    if mode != Modes.TRAIN:
        return Spec(mode, {"y": tf.matmul(features["x"], _weights())})
    loss, hooks = _error(_weights(), features["x"], labels), [FeedRows(features["x"])]
    return Spec(mode, loss=loss, train_op=_descend(loss), training_hooks=hooks)


def meta(features, labels, mode, params):
    """MAML. Each 8 rows are a task, whose first half adapts the weights for its second."""
    weights, by = _weights(), params["by"]
    if mode != Modes.TRAIN:
        return Spec(mode, {"y": tf.matmul(features["x"], weights)})

    def adapted_loss(task):
        x, y = task
        with tf.GradientTape() as tape:
            first = _error(weights, x[:4], y[:4])
        (inner,) = tape.gradient(first, [weights]) if by == "tape" else tf.gradients(first, weights)
        return _error(weights - 0.5 * inner, x[4:], y[4:])

    tasks = tf.reshape(features["x"], [-1, 8, 4]), tf.reshape(labels, [-1, 8])
    with tf.GradientTape() as tape:
        if by == "loop":
            loss = tf.reduce_mean(tf.map_fn(adapted_loss, tasks, tf.float32))
        else:
            losses = [adapted_loss(task) for task in zip(*map(tf.unstack, tasks), strict=True)]
            loss = tf.reduce_mean(losses)
    (outer,) = tape.gradient(loss, [weights]) if by == "tape" else tf.gradients(loss, weights)
    step = tf.train.get_global_step().assign_add(1)
    return Spec(mode, loss=loss, train_op=tf.group(weights.assign_sub(0.3 * outer), step))


def penalized(features, labels, mode, params):
    """Its first gradient is applied as well as differentiated, so that one is no inner gradient."""
    weights = _weights()
    if mode != Modes.TRAIN:
        return Spec(mode, {"y": tf.matmul(features["x"], weights)})
    loss = _error(weights, features["x"], labels)
    (first,) = tf.gradients(loss, weights)
    (second,) = tf.gradients(tf.nn.l2_loss(first), weights)
    step = tf.train.get_global_step().assign_add(1)
    return Spec(
        mode, loss=loss, train_op=tf.group(weights.assign_sub(0.1 * (first + second)), step)
    )


class Restore(tf.train.SessionRunHook):
    def begin(self):
        self.saver = tf.train.Saver()


def refusable(features, labels, mode, params):
    """Its evaluation hook could restore a checkpoint, and its weight overflows at step 2."""
    weight = tf.get_variable("w", initializer=[1.0, -np.inf])
    loss = tf.reduce_mean(features["x"])
    if mode != Modes.TRAIN:
        return Spec(mode, {"y": features["x"] + 1}, loss, evaluation_hooks=[Restore()])
    train_op = tf.group(weight.assign(weight * 1e30), tf.train.get_global_step().assign_add(1))
    return Spec(mode, loss=loss, train_op=train_op)


def in_parts(features, labels, mode, params):
    """Its Saver lists a partitioned variable, a reference variable and a moving average."""
    parts, initializer = tf.fixed_size_partitioner(2), tf.constant_initializer(0.1)
    weights = tf.get_variable("w", [4, 1], initializer=initializer, partitioner=parts)
    bias, gain = _weights("bias", ()), tf.get_variable("gain", initializer=1.0, use_resource=False)
    loss = _error(weights, gain * features["x"] + bias, 0.0 if labels is None else labels)
    ema = tf.train.ExponentialMovingAverage(0.8)
    if mode == Modes.TRAIN:
        with tf.control_dependencies([_descend(loss)]):
            return Spec(mode, loss=loss, train_op=ema.apply([bias]))
    names = {"w": weights, "gain": gain, "global_step": tf.train.get_global_step()}
    scaffold = tf.train.Scaffold(saver=tf.train.Saver({**names, ema.average_name(bias): bias}))
    metrics = {"sum": tf.metrics.mean(tf.reduce_sum(weights)), "fed": tf.metrics.mean(bias)}
    return Spec(mode, {"y": features["x"] + bias}, loss, eval_metric_ops=metrics, scaffold=scaffold)


def with_tables(features, labels, mode, params):
    """It counts words, numbers new ones, and remembers each one's last label."""
    if mode != Modes.TRAIN:
        return Spec(mode, {"y": features["x"] + 1})
    loss, words = _error(_weights(), features["x"], labels), features["word"]

    def table(name, default):
        kind = tf.lookup.experimental.MutableHashTable
        return kind(tf.string, tf.as_dtype(default.dtype), default, name=name)

    counts, last = table("counts", np.int32(0)), table("last", np.float32(0))
    seen, _, times = tf.unique_with_counts(words)
    writes = [counts.insert(seen, counts.lookup(seen) + times), last.insert(words, labels)]
    ids = table("ids", np.int64(-1))
    new = tf.unique(tf.boolean_mask(words, ids.lookup(words) < 0))[0]
    writes.append(ids.insert(new, ids.size() + tf.range(tf.size(new, out_type=tf.int64))))
    if params.get("total"):
        writes.append(
            last.insert("total", last.lookup(tf.constant("total")) + tf.reduce_sum(labels))
        )
    return Spec(mode, loss=loss, train_op=tf.group(_descend(loss), writes))


class Note(tf.train.SessionRunHook):
    """Writes the rows that this process trains on to a file in the output directory."""

    def __init__(self, rows, directory):
        self.tensor, self.rows, self.directory = rows, [], directory

    def before_run(self, context):
        return tf.train.SessionRunArgs(self.tensor)

    def after_run(self, context, values):
        self.rows += values.results.tolist()

    def end(self, session):
        with open(f"{self.directory}/rows-{uuid.uuid4()}.json", "w") as file:
            json.dump(self.rows, file)


def noting(features, mode, config):
    y = _weights("w", ()) * tf.cast(features, tf.float32) / 100
    loss = tf.reduce_mean(y**2)
    if mode != Modes.TRAIN:
        ones = tf.ones_like(y)
        metrics = {"mean": tf.metrics.mean(features), "rows": tf.metrics.true_positives(ones, ones)}
        return Spec(mode, {"y": y}, loss, eval_metric_ops=metrics)
    hooks = [Note(features, config.model_dir)]
    return Spec(mode, loss=loss, train_op=_descend(loss), training_hooks=hooks)


ROWS = 80


def one_pass(params, input_context):
    """The numbers below ROWS, once each, from the source that `params["by"]` names."""
    import horovod.tensorflow  # noqa: F401 (An import alone must decide nothing.)

    Dataset, rank, ranks = tf.data.Dataset, int(os.environ.get("HOROVOD_RANK", 0)), 2
    rows = list(range(ROWS))

    def shuffled(shuffle):
        shuffle(copy := list(rows))
        return copy

    def generated(make):
        return Dataset.from_generator(lambda: iter(make()), tf.int32, [])

    def through_python(dataset, function):
        return dataset.map(lambda n: tf.ensure_shape(tf.py_func(function, [n], tf.int32), []))

    def slowed(row, is_slow):
        time.sleep(0.02 * is_slow)
        return row

    whole = Dataset.from_tensor_slices(rows)
    sources = {
        "unused_horovod": lambda: whole.shuffle(ROWS),
        "random": lambda: Dataset.from_tensor_slices(shuffled(random.shuffle)),
        "own_entropy": lambda: Dataset.from_tensor_slices(shuffled(random.Random().shuffle)),
        "seeded_by_rank": lambda: whole.shuffle(ROWS, seed=rank),
        "generator": lambda: generated(lambda: shuffled(np.random.shuffle)),
        "generator_own_entropy": lambda: generated(lambda: shuffled(random.Random().shuffle)),
        "generator_by_rank": lambda: generated(lambda: rows[rank::ranks]),
        "environment": lambda: Dataset.from_tensor_slices(rows[rank::ranks]),
        "shuffled_then_sliced": lambda: Dataset.from_tensor_slices(
            shuffled(np.random.shuffle)[input_context.input_pipeline_id :: ranks]
        ),
        "shuffled_then_sharded": lambda: whole.shuffle(ROWS, seed=3).shard(ranks, rank),
        "own_entropy_then_sharded": lambda: sources["own_entropy"]().shard(ranks, rank),
        "sloppy": lambda: Dataset.range(2).interleave(
            lambda part: through_python(whole.shard(2, part), lambda n: slowed(n, n % 2 == rank)),
            cycle_length=2,
            num_parallel_calls=2,
            deterministic=False,
        ),
        "py_func": lambda: through_python(whole, lambda n: n),
        "py_func_by_rank": lambda: through_python(
            whole.take(ROWS // ranks), lambda n: np.int32(n * ranks + rank)
        ),
    }
    return sources[params["by"]]().batch(4)


def own_rows(params):
    """Each rank has its own rows, whose labels are another rank's too, in its order or another.

    It gives the number of a row if that comes with its own label, and otherwise -1.
    """
    Dataset, rank, by = tf.data.Dataset, int(os.environ["HOROVOD_RANK"]), params["by"]
    rows = np.arange(ROWS, dtype=np.int32).reshape(2, -1)[rank]
    if by in ("arrays", "places", "zipped"):
        np.random.RandomState(rank).shuffle(rows)
    labels, places = rows % 5, np.arange(len(rows), dtype=np.int32)

    def row_at(place):
        return tf.ensure_shape(tf.py_func(lambda n: rows[n], [place], tf.int32), [])

    def jittered(row):
        noise = tf.py_func(lambda: np.float32(random.Random().random()), [], tf.float32)
        return tf.cast(row, tf.float32) + tf.ensure_shape(noise, []) / 2

    if by == "augmented":  # Here all ranks have all rows.
        return Dataset.range(ROWS).map(lambda n: (jittered(n), n % 5)).batch(4)
    if by == "arrays":
        pairs = Dataset.from_tensor_slices((rows, labels))
    elif by == "zipped":
        pairs = Dataset.zip(
            (Dataset.range(len(rows)).map(row_at), Dataset.from_tensor_slices(labels))
        )
    elif by == "places":
        pairs = Dataset.from_tensor_slices((places, labels)).map(lambda n, y: (row_at(n), y))
    else:
        pairs = Dataset.from_tensor_slices(places).map(row_at).map(lambda row: (row, row % 5))
    return pairs.map(lambda row, y: (tf.where(tf.equal(row % 5, y), row, -1), y)).batch(4)


def judge(model_fn, directory, steps, **params):
    """A plain Estimator that has trained for these steps."""
    estimator = tf.estimator.Estimator(model_fn, str(directory), params=params)
    return estimator.train(in_order, steps=steps)


def sequences(params):
    """Of 1 to 4 numbers, padded to the longest of each batch."""
    rows = tf.data.Dataset.from_tensor_slices((X, Y, np.arange(len(X)) % 4 + 1))
    rows = rows.map(lambda x, y, length: ({"x": x[:length]}, y))
    return rows.padded_batch(8, ({"x": [None]}, []))


def with_positions(features, labels, mode, params):
    """Like a Transformer, it takes no sequence that is longer than its table of positions."""
    x = features["x"]
    positions = _weights(shape=(params["positions"],))[: tf.shape(x)[1]]
    y = tf.reduce_sum(tf.tanh(x + positions), 1)
    if mode == Modes.PREDICT:
        return Spec(mode, predictions={"y": y})
    loss = tf.reduce_mean(tf.square(y - labels))
    return Spec(mode, loss=loss, train_op=_descend(loss))


def chosen_by_name(features, labels, mode, params):
    """It picks the variables for its weight decay by name, and so too a tensor for a metric."""
    x = features["x"]
    if params["by"] == "get_variable":
        y = tf.matmul(x, _weights("kernel"), name="product")
    elif params["by"] == "scope":
        with tf.variable_scope("body"):
            y = tf.matmul(x, _weights("kernel"), name="product")
    else:
        with tf.name_scope("body"):
            y = tf.matmul(x, tf.Variable(X[:4, :1], name="kernel"), name="product")
    if mode == Modes.PREDICT:
        return Spec(mode, predictions={"y": y})
    prefix = "" if params["by"] == "get_variable" else "body/"
    decayed = [each for each in tf.trainable_variables() if each.name == f"{prefix}kernel:0"]
    loss = tf.reduce_mean(tf.square(y[:, 0] - labels)) + sum(map(tf.nn.l2_loss, decayed))
    product = tf.get_default_graph().get_tensor_by_name(f"{prefix}product:0")
    metrics = {"product": tf.metrics.mean(product)}
    return Spec(mode, loss=loss, train_op=_descend(loss), eval_metric_ops=metrics)


def wider_in_evaluation(features, labels, mode):
    """Its one variable has another shape in evaluation than in training."""
    weights = _weights(shape=(4, 2 if mode == Modes.EVAL else 1))
    if mode == Modes.PREDICT:
        return Spec(mode, predictions={"y": tf.matmul(features["x"], weights)})
    loss = _error(weights, features["x"], labels)
    return Spec(mode, loss=loss, train_op=_descend(loss) if mode == Modes.TRAIN else None)
