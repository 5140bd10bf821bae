"""Plain Estimator code for the tests of accumulation, resuming, evaluation and serving."""

import os

import numpy as np
import tensorflow.compat.v1 as tf

_RNG = np.random.default_rng(0)
X = _RNG.normal(size=(256, 4)).astype(np.float32)
IDS = _RNG.integers(0, 50, (256, 3))
Y = ((X[:, 0] > 0) ^ (IDS[:, 0] < 5)).astype(np.int64)
Spec, Modes = tf.estimator.EstimatorSpec, tf.estimator.ModeKeys


def _rows():
    return tf.data.Dataset.from_tensor_slices(({"x": X, "ids": IDS}, Y))


def once(params):
    return _rows().batch(params.get("batch_size", 8))


def in_order(params):
    return once(params).repeat()


def shuffled(params):
    rows = _rows().shuffle(100).repeat().map(lambda x, y: (x, y), num_parallel_calls=2)
    return rows.batch(params.get("batch_size", 8)).prefetch(3)


def augmented(params):
    return in_order(params).map(lambda x, y: ({**x, "x": x["x"] + tf.random_normal([4])}, y))


def generated(params):
    numbers = tf.data.Dataset.from_generator(lambda: iter(range(256)), tf.int32, [])
    return numbers.batch(8).map(lambda n: ({"x": tf.gather(X, n), "ids": tf.gather(IDS, n)}, n % 2))


def from_file(params):
    numbers = tf.data.TextLineDataset(params["file"]).repeat().batch(8)
    numbers = numbers.map(lambda line: tf.strings.to_number(line, tf.int64))
    return numbers.map(lambda n: ({"x": tf.gather(X, n), "ids": tf.gather(IDS, n)}, n % 2))


def _hidden(features, params):
    parts = tf.fixed_size_partitioner(params["parts"]) if "parts" in params else None
    table = tf.get_variable("table", [50, 4], partitioner=parts)
    x = features["x"] + tf.reduce_sum(tf.nn.embedding_lookup(table, features["ids"]), 1)
    return tf.tanh(tf.matmul(x, tf.get_variable("first", [4, 8])))


def _finish(hidden, labels, mode, params, **metrics):
    logits = tf.matmul(hidden, tf.get_variable("second", [8, 2]))
    if mode == Modes.PREDICT:
        return Spec(mode, {"logits": logits})
    tf.losses.sparse_softmax_cross_entropy(labels, logits)
    loss = tf.losses.get_total_loss()
    if mode == Modes.EVAL:
        metrics["accuracy"] = tf.metrics.accuracy(labels, tf.argmax(logits, 1))
        return Spec(mode, loss=loss, eval_metric_ops=metrics)
    kind = getattr(tf.train, f"{params.get('optimizer', 'Adagrad')}Optimizer")
    optimizer, variables = kind(0.1), tf.trainable_variables()
    gradients, norm = tf.clip_by_global_norm(tf.gradients(loss, variables), params.get("clip", 9))
    tf.summary.histogram("norm", norm)
    update = optimizer.apply_gradients(zip(gradients, variables, strict=True))
    step = tf.train.get_global_step()
    return Spec(mode, loss=loss, train_op=tf.group(update, step.assign_add(1)))


def model_fn(features, labels, mode, params):
    return _finish(_hidden(features, params), labels, mode, params)


def with_dropout(features, labels, mode, params):
    hidden = _hidden(features, params)
    if mode == Modes.TRAIN:
        hidden = tf.nn.dropout(hidden, rate=0.3) + tf.truncated_normal(tf.shape(hidden), 0, 0.1)
        hidden += 0.01 * tf.to_float(tf.random_uniform([8], 0, 5, tf.int32))
        _, hidden = tf.while_loop(
            lambda n, _: n < 2,
            lambda n, x: (n + 1, tf.nn.dropout(x, rate=0.1) + tf.random_normal([8], 0, 0.1)),
            (0, hidden),
        )
    return _finish(hidden, labels, mode, params)


def with_shuffle(features, labels, mode, params):
    return _finish(tf.random_shuffle(_hidden(features, params)), labels, mode, params)


def with_table(features, labels, mode, params):
    """It counts the steps in a table, and reports that count."""
    table = tf.lookup.experimental.DenseHashTable(tf.string, tf.float32, 0.0, "", "$", name="seen")
    count = table.lookup(tf.constant(["steps"]))
    if mode != Modes.TRAIN:
        return _finish(_hidden(features, params), labels, mode, params, seen=tf.metrics.mean(count))
    with tf.control_dependencies([table.insert(["steps"], count + 1)]):
        hidden = _hidden(features, params) + 0.01 * count
    return _finish(hidden, labels, mode, params)


def with_maximum(features, labels, mode, params):
    collections = [tf.GraphKeys.LOCAL_VARIABLES]
    most = tf.Variable(0.0, False, collections, name="most")
    update = most.assign(tf.maximum(most, tf.reduce_max(features["x"])))
    return _finish(_hidden(features, params), labels, mode, params, most=(most.value(), update))


def in_two_stages(features, labels, mode, params):
    first = model_fn(features, labels, mode, params)
    if mode != Modes.TRAIN:
        return first
    with tf.control_dependencies([first.train_op]):
        loss = tf.nn.l2_loss(tf.get_variable("third", [2]) * tf.identity(1.0))
    return first._replace(train_op=tf.train.GradientDescentOptimizer(0.1).minimize(loss))


def with_python(features, labels, mode, params):
    hidden = tf.ensure_shape(tf.py_func(np.abs, [features["x"]], tf.float32), [None, 4])
    return model_fn({**features, "x": hidden}, labels, mode, params)


def with_other_names(features, labels, mode, params):
    with tf.variable_scope("serving" if mode == Modes.PREDICT else "training"):
        return model_fn(features, labels, mode, params)


def with_full_disk(features, labels, mode, params):
    with tf.control_dependencies([tf.write_file("/dev/full", "words")] * (mode == Modes.TRAIN)):
        features = {**features, "x": tf.identity(features["x"])}
    return model_fn(features, labels, mode, params)


LAYOUT = {"x": tf.FixedLenFeature([4], tf.float32), "ids": tf.FixedLenFeature([3], tf.int64)}
serving_input = tf.estimator.export.build_parsing_serving_input_receiver_fn(LAYOUT)
without_ids = tf.estimator.export.build_parsing_serving_input_receiver_fn({"x": LAYOUT["x"]})


def not_a_receiver():
    return LAYOUT


def halved(pairs):
    return [(gradient / 2, variable) for gradient, variable in pairs]


def __getattr__(name):
    if name != "warm":
        raise AttributeError(name)
    settings = tf.estimator.WarmStartSettings(os.environ["WARM"], "table|first")
    return tf.estimator.Estimator(model_fn, params={"parts": 3}, warm_start_from=settings)


def with_heads_metrics(features, labels, mode, params):
    """Its metrics are Keras's."""
    logits = tf.matmul(_hidden(features, params), tf.get_variable("second", [8, 1]))
    optimizer = tf.train.AdagradOptimizer(0.1)
    return tf.estimator.BinaryClassHead().create_estimator_spec(
        features, mode, logits, labels[:, None], train_op_fn=optimizer.minimize
    )


def with_summaries_behind_writes(features, labels, mode, params):
    hidden = _hidden(features, params)
    if mode != Modes.TRAIN:
        return _finish(hidden, labels, mode, params)
    level = tf.get_variable("level", [], trainable=False).assign(tf.reduce_mean(hidden))
    tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, level)
    spec = _finish(hidden, labels, mode, params)
    with tf.control_dependencies([spec.train_op, level]):
        loss = tf.identity(spec.loss)
    tf.summary.scalar("level", level), tf.summary.scalar("afterwards", loss)
    return spec._replace(loss=loss, train_op=loss)
