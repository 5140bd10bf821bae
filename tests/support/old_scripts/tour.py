"""A tour of the TF1 API: `tour.py RESULTS.json`. It runs as it is on TensorFlow 1.15.

tour.json holds what it gave there (1.15.5, Python 3.7).
"""

import collections
import glob
import inspect
import json
import os
import sys
import tempfile
import traceback

import numpy as np
import tensorflow as tf
import tensorflow.contrib.slim as slim
from tensorflow.contrib import layers
from tensorflow.contrib.tpu.python.tpu import tpu_config, tpu_estimator

RANDOM = np.random.RandomState(0)
X = RANDOM.randn(32, 4).astype(np.float32)
Y = (X[:, 0] > X[:, 1]).astype(np.int32)
Modes = tf.estimator.ModeKeys
CASES = []


def case(function):
    CASES.append(function)
    return function


def ramp(shape, dtype=tf.float32, partition_info=None):
    """Starts weights alike everywhere, which a seed would not."""
    return np.sin(np.arange(np.prod(list(map(int, shape))))).reshape(shape).astype(np.float32)


def run(fetches, times=1, then=None):
    with tf.Session() as session:
        session.run([tf.global_variables_initializer(), tf.local_variables_initializer()])
        session.run(tf.tables_initializer())
        results = [session.run(fetches) for _ in range(times)]
        return results if then is None else session.run(then)


def state():
    return {variable.op.name: variable for variable in tf.global_variables()}


def numpy_input(**options):
    return tf.estimator.inputs.numpy_input_fn({"x": X}, Y, 8, shuffle=False, **options)


def dataset_input(params):
    examples = tf.data.Dataset.from_tensor_slices(({"x": X}, Y))
    return examples.apply(tf.contrib.data.batch_and_drop_remainder(params.get("batch_size", 8)))


def serving_input():
    return tf.estimator.export.build_raw_serving_input_receiver_fn(
        {"x": tf.placeholder(tf.float32, [None, 4])}
    )


def network(features, labels, mode):
    hidden = tf.layers.dense(features["x"], 3, tf.nn.relu, kernel_initializer=ramp)
    hidden = tf.layers.batch_normalization(hidden, training=mode == Modes.TRAIN)
    logits = tf.layers.dense(hidden, 2, kernel_initializer=ramp)
    return logits, None if labels is None else tf.losses.sparse_softmax_cross_entropy(
        labels, logits
    )


def model_fn(features, labels, mode):
    logits, loss = network(features, labels, mode)
    if mode == Modes.PREDICT:
        return tf.estimator.EstimatorSpec(mode, logits)
    with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
        update = tf.train.AdamOptimizer(0.1).minimize(loss, tf.train.get_global_step())
    metrics = {"accuracy": tf.metrics.accuracy(labels, tf.argmax(logits, 1))}
    return tf.estimator.EstimatorSpec(mode, None, loss, update, metrics)


@case
def tf1_behaviour():
    x = tf.placeholder(tf.float32, [None, 3])
    tf.cond(x[0, 0] > 0, lambda: x, lambda: -x)
    return [
        tf.executing_eagerly(),
        x.shape[1].value,
        {x: 1}[x],
        tf.get_variable("v", []).op.type,
        isinstance(tf.get_variable("r", [], use_resource=True), tf.Variable),
        isinstance(x, tf.Variable),
        "Switch" in {op.type for op in x.graph.get_operations()},
        tf.gfile.Exists(__file__),
    ]


@case
def spellings_of_imports():
    import tensorflow.compat.v1 as v1
    import tensorflow.compat.v2 as v2
    import tensorflow.contrib.slim.nets
    from tensorflow import estimator, gfile
    from tensorflow.compat.v1.train import AdamOptimizer
    from tensorflow.contrib.framework.python.ops import add_arg_scope
    from tensorflow.contrib.layers.python.layers import utils
    from tensorflow.contrib.slim.python.slim.nets import resnet_v1
    from tensorflow.contrib.training.python.training.hparam import HParams
    from tensorflow.keras.layers import Dense
    from tensorflow.python.estimator import model_fn
    from tensorflow.python.estimator.export.export_output import PredictOutput
    from tensorflow.python.keras import layers as private_layers
    from tensorflow.python.keras.models import Model
    from tensorflow.python.tpu import tpu_estimator as moved
    from tensorflow.python.training.tracking import base, util

    return [
        v1.estimator.tpu.TPUEstimator is moved.TPUEstimator is tf.contrib.tpu.TPUEstimator,
        v2.estimator.DNNClassifier is not tf.estimator.DNNClassifier,
        tf.compat.v1.estimator.DNNClassifier is estimator.DNNClassifier,
        tensorflow.contrib.slim.nets.resnet_v1 is resnet_v1,
        gfile.GFile is tf.gfile.GFile and AdamOptimizer is tf.train.AdamOptimizer,
        add_arg_scope is slim.add_arg_scope and HParams is tf.contrib.training.HParams,
        utils.two_element_tuple(3),
        Dense is tf.keras.layers.Dense is private_layers.Dense and Model is tf.keras.Model,
        util.CheckpointV1 is tf.train.Checkpoint,
        model_fn.EstimatorSpec is tf.estimator.EstimatorSpec,
        PredictOutput is tf.estimator.export.PredictOutput,
        isinstance(tf.Variable(1), base.Trackable),
    ]


@case
def private_names_that_moved():
    from tensorflow.python import pywrap_tensorflow
    from tensorflow.python.framework import graph_util, ops
    from tensorflow.python.ops import array_ops, control_flow_ops, variables

    pair = array_ops.stack([tf.Variable(1, name="one"), 2])
    chosen = control_flow_ops.cond(pair[0] > 0, lambda: pair, lambda: -pair, name="out")
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        path = tf.train.Saver().save(session, os.path.abspath("moved"))
        frozen = graph_util.convert_variables_to_constants(
            session, session.graph_def, [chosen.op.name]
        )
    return [
        isinstance(chosen, ops.Tensor) and ops.IndexedSlices is tf.IndexedSlices,
        isinstance(tf.global_variables()[0], variables.RefVariable),
        pywrap_tensorflow.NewCheckpointReader(path).get_tensor("one"),
        [node.op for node in frozen.node if node.name == "one"],
    ]


@case
def python_and_numpy_of_the_time():
    return [
        np.zeros(1, np.int).dtype.name,
        [np.float(2), np.bool(1), np.str(3), np.object is object, np.NaN != np.NaN, np.Inf > 1e300],
        [np.product([2, 3]), np.asscalar(np.ones(1)), np.in1d([[1, 2]], [2])],
        np.fromstring(np.arange(3, dtype=np.uint8).tostring(), np.uint8),
        np.fromstring("1 2", sep=" "),
        isinstance({}, collections.Mapping) and isinstance([], collections.Iterable),
        inspect.getargspec(lambda a, b=1, **c: None)._asdict(),
    ]


@case
def train_and_evaluate_with_exporters():
    config = tf.estimator.RunConfig("exporting", save_checkpoints_steps=4, keep_checkpoint_max=2)
    estimator = tf.estimator.Estimator(model_fn, config=config)
    exporters = [tf.estimator.BestExporter("best", serving_input())]
    exporters.append(tf.estimator.FinalExporter("final", serving_input()))
    hooks = [
        tf.train.LoggingTensorHook(["global_step"], 4),
        tf.estimator.experimental.stop_if_higher_hook(estimator, "accuracy", 2),
    ]
    result, _ = tf.estimator.train_and_evaluate(
        estimator,
        tf.estimator.TrainSpec(numpy_input(num_epochs=None), 8, hooks),
        tf.estimator.EvalSpec(numpy_input(), exporters=exporters, throttle_secs=0),
    )
    (final,) = glob.glob("exporting/export/final/*")
    with tf.Session(graph=tf.Graph()) as session:
        signature = tf.saved_model.loader.load(session, ["serve"], final).signature_def
        ends = signature["serving_default"]
        served = session.run(ends.outputs["output"].name, {ends.inputs["x"].name: X[:2]})
    best = bool(glob.glob("exporting/export/best/*/saved_model.pb"))
    return [result, served, best, estimator.get_variable_names()]


@case
def canned_estimators():
    number = tf.feature_column.numeric_column("x", [4])
    bucket = tf.feature_column.bucketized_column(number, [0.0])
    crossed = tf.feature_column.crossed_column([bucket, bucket], 16)
    linear = tf.estimator.LinearClassifier([number, bucket, crossed])
    linear.train(numpy_input(num_epochs=2))
    columns = [number, tf.feature_column.embedding_column(crossed, 2)]
    deep = tf.estimator.DNNClassifier([4], columns, batch_norm=True).train(numpy_input())
    return [linear.evaluate(numpy_input()), deep.get_variable_names()]


@case
def keras_model_as_estimator():
    dense = tf.keras.layers.Dense(2, "softmax", kernel_initializer="ones", name="dense")
    inputs = tf.keras.Input([4], name="x")
    model = tf.keras.Model(inputs, dense(inputs))
    model.compile(tf.keras.optimizers.SGD(lr=0.5), "sparse_categorical_crossentropy")
    estimator = tf.keras.estimator.model_to_estimator(model)
    return estimator.train(numpy_input()).evaluate(numpy_input())


@case
def mirrored_strategy():
    def linear(features, labels, mode):
        logits = tf.layers.dense(features["x"], 2, kernel_initializer=ramp)
        loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
        update = tf.train.GradientDescentOptimizer(0.5).minimize(loss, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, None, loss, update)

    config = tf.estimator.RunConfig(
        train_distribute=tf.contrib.distribute.MirroredStrategy(num_gpus=0)
    )
    estimator = tf.estimator.Estimator(linear, config=config)
    return estimator.train(dataset_input, steps=3).evaluate(dataset_input)


@case
def tpu_estimator_with_a_host_call():
    def record(step, loss):
        with tf.contrib.summary.create_file_writer("host").as_default():  # noqa: SIM117
            with tf.contrib.summary.always_record_summaries():
                tf.contrib.summary.scalar("from_host", loss[0], step=step[0])
                return tf.contrib.summary.all_summary_ops()

    def tpu_model_fn(features, labels, mode, params):
        logits, loss = network(features, labels, mode)
        if mode == Modes.PREDICT:
            return tpu_estimator.TPUEstimatorSpec(mode, {"logits": logits})
        step = tf.train.get_global_step()
        return tpu_estimator.TPUEstimatorSpec(
            mode,
            loss=loss,
            train_op=tf.train.MomentumOptimizer(0.1, 0.9).minimize(loss, step),
            eval_metrics=(lambda y: {"share": tf.metrics.mean(y)}, [labels]),
            host_call=(record, [step[None], loss[None]]) if mode == Modes.TRAIN else None,
        )

    config = tpu_config.RunConfig(tpu_config.TPUConfig(2, num_shards=8))
    sizes = {"train_batch_size": 8, "eval_batch_size": 16, "predict_batch_size": 4}
    estimator = tpu_estimator.TPUEstimator(tpu_model_fn, config=config, use_tpu=False, **sizes)
    estimator.train(dataset_input, steps=3)
    events = [e for path in glob.glob("host/*") for e in tf.train.summary_iterator(path)]
    return [
        estimator.evaluate(dataset_input),
        next(estimator.predict(dataset_input)),
        [value.simple_value for event in events for value in event.summary.value],
    ]


@case
def slim_and_layers():
    images = tf.constant(X.reshape(2, 4, 4, 4))
    options = {"weights_initializer": ramp, "weights_regularizer": layers.l2_regularizer(0.1)}
    with slim.arg_scope([slim.conv2d, layers.fully_connected], **options):
        net = slim.conv2d(images, 2, 3, normalizer_fn=slim.batch_norm)
        net = slim.batch_norm(net, is_training=tf.placeholder_with_default(True, []), fused=False)
        net = layers.layer_norm(layers.fully_connected(layers.flatten(net), 3, None))
    net += layers.embed_sequence([0, 1], 2, 3, initializer=ramp)
    loss = tf.reduce_sum(net * net[::-1]) + tf.losses.get_regularization_loss()
    update = slim.learning.create_train_op(loss, tf.train.GradientDescentOptimizer(0.01))
    names = [variable.op.name for variable in tf.contrib.framework.get_model_variables()]
    return [run(update, 3), names]


@case
def recurrent_cells():
    with tf.variable_scope("cells", initializer=ramp):
        cell = tf.contrib.rnn.MultiRNNCell([tf.contrib.rnn.LSTMCell(2), tf.nn.rnn_cell.GRUCell(2)])
        outputs, _ = tf.nn.dynamic_rnn(cell, X[:4].reshape(2, 2, 4), dtype=tf.float32)
    return [run(outputs), sorted(state())]


@case
def streaming_metrics():
    metrics = tf.contrib.metrics
    values, updates = zip(  # noqa: B905
        metrics.streaming_pearson_correlation(tf.constant(X[:, 0]), tf.constant(X[:, 1])),
        metrics.streaming_concat(tf.constant(Y[:2])),
        metrics.f1_score(tf.constant(Y), tf.sigmoid(X[:, 0])),
    )
    return run(updates, 2, then=values)


@case
def datasets():
    data, numbers = tf.contrib.data, tf.data.Dataset.range(5)
    options = tf.data.Options()
    options.experimental_optimization.map_vectorization.enabled = False
    options.experimental_optimization.autotune = True
    options.experimental_threading.max_intra_op_parallelism = 1
    steps = [
        data.map_and_batch(lambda n: n * 2, 2, drop_remainder=True),
        data.padded_batch_and_drop_remainder(2, []),
        data.sliding_window_batch(2, window_shift=2),
        data.sloppy_interleave(lambda n: tf.data.Dataset.from_tensors(n).repeat(2), 1),
        lambda d: tf.data.Dataset.zip((d, {"a": d})).apply(data.sliding_window_batch(3)),
    ]
    whole = [numbers.apply(step).with_options(options).batch(99) for step in steps]
    return run([dataset.make_one_shot_iterator().get_next() for dataset in whole])


def optimized(make, resource):
    """Three steps on a dense variable, and on one of which some rows are looked up."""
    with tf.Graph().as_default():
        dense = tf.get_variable("dense", [2], initializer=ramp, use_resource=resource)
        rows = tf.get_variable("rows", [3, 1], initializer=ramp, use_resource=resource)
        chosen = tf.placeholder(tf.int32, [None])
        # In 1.15, a gradient that read the weights raced with their decay.
        slope = tf.cast(chosen[0], tf.float32) - 0.7
        loss = slope * (tf.reduce_sum(dense * [1, 2]) + tf.reduce_sum(tf.gather(rows, chosen)))
        update = make().minimize(loss)
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            for step in ([0, 1, 1], [2], [1]):
                session.run(update, {chosen: step})
            return session.run(state())


@case
def optimizers():
    opt = tf.contrib.opt
    makers = {
        "adamw": lambda: opt.AdamWOptimizer(0.1, 0.2),
        "momentumw": lambda: opt.MomentumWOptimizer(0.1, 0.2, 0.9),
        "lazy": lambda: opt.LazyAdamOptimizer(0.2),
        "lars": lambda: opt.LARSOptimizer(0.2, weight_decay=0.1, eeta=0.5),
        "lars_nesterov": lambda: opt.LARSOptimizer(0.2, skip_list=["dense"], use_nesterov=True),
        "extended": lambda: opt.extend_with_decoupled_weight_decay(tf.train.AdagradOptimizer)(
            0.1, learning_rate=0.2
        ),
    }
    found = {name: [optimized(make, r) for r in (False, True)] for name, make in makers.items()}
    return {**found, "nadam": optimized(lambda: opt.NadamOptimizer(0.2), False)}


@case
def swapping_saver():
    weight = tf.Variable(1.0, name="weight")
    optimizer = tf.contrib.opt.MovingAverageOptimizer(tf.train.GradientDescentOptimizer(1), 0.75)
    update, saver = optimizer.minimize(2 * weight), optimizer.swapping_saver()
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        session.run(update)
        path = saver.save(session, os.path.abspath("swapped"))
    return {name: tf.train.load_variable(path, name) for name in state()}


@case
def loss_scaling():
    precision = tf.contrib.mixed_precision
    manager = precision.ExponentialUpdateLossScaleManager(8, 2, decr_ratio=0.5)
    optimizer = precision.LossScaleOptimizer(tf.train.MomentumOptimizer(0.1, 0.5), manager)
    factor = tf.placeholder(tf.float32, [])
    loss = factor * tf.Variable(1.0, name="weight")
    update = optimizer.minimize(loss, tf.train.get_or_create_global_step())
    history = []
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        for value in (1, 1, 1, np.inf, 1, np.nan, 1, np.inf, 1, 1):
            session.run(update, {factor: value})
            history.append(session.run(state()))
    return [history, run(precision.FixedLossScaleManager(4).get_loss_scale())]


@case
def hparams():
    def attempt(text):
        values = tf.contrib.training.HParams(rate=0.5, n=1, sizes=[1], on=False, name="a")
        try:
            return values.parse(text).to_json(sort_keys=True)
        except ValueError:
            return "refused"

    texts = ["", "rate=1, n=3,sizes=[4, 5],on=true,name=b/c", "on=0", "on=1", "name=", "n=1.5"]
    texts += ["other=1", "n=1,n=2", "sizes=3", "n=[1]", "sizes[0]=2", "on=yes", "n"]
    values = tf.contrib.training.HParams(rate=0.5, on=True, anything=None)
    values.parse_json('{"rate": 2, "anything": "x"}').add_hparam("pair", (1, 2))
    values.del_hparam("on")
    return [
        list(map(attempt, texts)),
        str(values),
        repr(values),
        "on" in values,
        values.get("n", 7),
    ]


@case
def warm_up_of_no_steps():
    shares = [tf.cast(tf.Variable(step), tf.float32) / tf.cast(0, tf.float32) for step in (0, 1)]
    return run([[tf.minimum(1.0, x), tf.math.maximum(0.5, -x)] for x in shares])


@case
def smallest_epsilon_of_batch_norm():
    x = tf.constant(1e-3 * X[:2].reshape(2, 2, 2, 1))
    layer = tf.layers.batch_normalization(x, epsilon=1e-8, training=True)
    return run([layer, tf.nn.fused_batch_norm(x, [1.0], [0.0], epsilon=1e-5)[0]])


def main(arguments):
    path, results = os.path.abspath(arguments[1]), {}
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for function in (x for x in CASES if x.__name__.startswith(tuple(arguments[2:] or [""]))):
            try:
                with tf.Graph().as_default():
                    results[function.__name__] = function()
            except Exception:
                results[function.__name__] = traceback.format_exc()
    lines = [
        f"{json.dumps(name)}: {json.dumps(value, default=lambda x: x.tolist(), sort_keys=True)}"
        for name, value in results.items()
    ]
    with open(path, "w") as file:
        file.write("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    __file__ = os.path.abspath(__file__)
    tf.app.run(main, sys.argv)
