"""Strangers' graphs: old and new control flow, training forms, Horovod ops and SavedModels."""

import numpy as np
import pytest
import tensorflow
from tensorflow.core.protobuf import saved_model_pb2

from harness.compat import tf
from tests.support.exports import freeze, manifest_of, nodes_of, run_export
from tests.support.processes import Forked
from tests.support.small_graphs import (
    KERNEL,
    MEAN,
    NORMED,
    VARIANCE,
    X,
    frozen,
    save,
    statistics,
    tracked,
    unfused_norm,
)


def assert_computes(prefix, expected):
    path = prefix.with_name("y.pb")
    np.testing.assert_allclose(run_export(path, {"x": X})["y"], expected, atol=1e-5)
    banned = ("Var", "Assign", "Random", "Switch", "Merge", "If", "Call", "Horovod", "Norm")
    assert not [n.op for n in nodes_of(path).values() if any(word in n.op for word in banned)]


def fused_norm(x):
    y, *moments = tf.nn.fused_batch_norm(x[:, None, None], tf.ones(4), tf.zeros(4), epsilon=1e-3)
    return tracked(y[:, 0, 0], statistics(), moments)


def behind_a_switch(x):
    variables, training = statistics(), tf.placeholder_with_default(True, [], "is_training")
    return tf.cond(
        training,
        lambda: tf.nn.dropout(unfused_norm(x, variables), rate=0.5),
        lambda: tf.nn.batch_normalization(x, *variables, None, None, 1e-3),
    )


def oldest_dropout(x):
    keep = tf.placeholder(tf.float32, [], "keep_prob")
    return tf.divide(x, keep) * tf.floor(keep + tf.random_uniform(tf.shape(x)))


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    "build",
    [
        behind_a_switch,
        lambda x: tf.nn.dropout(fused_norm(x), rate=0.3),
        lambda x: oldest_dropout(unfused_norm(x)),
    ],
    ids=["switch", "fused", "unfused"],
)
def test_training_forms_become_inference(tmp_path, build, version):
    prefix = save(tmp_path, build, version)
    frozen(prefix).ok()
    assert_computes(prefix, NORMED)


def test_horovod_is_dropped_but_where_the_result_needs_other_ranks(tmp_path):
    def build(x):
        tf.identity(x, "HorovodAllreduce")
        return tf.identity(x, "HorovodBroadcast")

    def edit(node):
        node.device = "/job:worker/device:GPU:7"
        if node.name.startswith("Horovod"):
            node.op = node.name

    prefix = save(tmp_path, build, edit=edit)
    frozen(prefix).ok()
    assert_computes(prefix, X @ KERNEL)
    frozen(prefix, "--output_node_names=HorovodAllreduce").fails("HorovodAllreduce")


@pytest.mark.parametrize(
    ("build", "phrases"),
    [
        (lambda x: x + tf.random_normal(tf.shape(x), name="noise"), ["noise/RandomStandardNormal"]),
        (lambda x: x - tf.reduce_mean(x, 0, name="centre"), ["centre (Mean)", "across the batch"]),
        (
            lambda x: tf.nn.fused_batch_norm(x[:, None, None], tf.ones(4), tf.zeros(4), name="bn")[
                0
            ],
            ["bn (FusedBatchNormV3)", "in training mode"],
        ),
        (
            lambda x: x * 2 * tf.cast(tf.random_uniform(tf.shape(x), name="u") >= 0.1, tf.float32),
            ["u/RandomUniform"],
        ),
        (lambda x: tf.py_func(np.sin, [x], tf.float32, name="mine"), ["mine (PyFunc)"]),
    ],
)
def test_what_cannot_be_frozen_is_refused_by_name(tmp_path, build, phrases):
    frozen(save(tmp_path, build)).fails(*phrases)
    assert not list(tmp_path.glob("*y.pb*"))


def test_other_placeholders_and_wrong_names(tmp_path):
    prefix = save(tmp_path, lambda x: x * tf.placeholder(tf.float32, [], "heat"))
    frozen(prefix).fails("--constants=heat=VALUE")
    frozen(prefix, "--output_node_names=kernal").fails(
        "--output_node_names", "no node kernal", "kernel?"
    )
    frozen(prefix, "--constants=heat=2").ok()
    assert_computes(prefix, 2 * X @ KERNEL)
    prefix.with_name("old.meta").write_bytes(b"\x12\xff")
    frozen(prefix).fails("old.meta is damaged")


@pytest.mark.parametrize("is_built_in", [False, True])
def test_the_batch_is_freed_unless_the_graph_depends_on_it(tmp_path, is_built_in):
    prefix = save(tmp_path, lambda x: tf.reshape(x, [2 if is_built_in else -1, 4]), batch=2)
    frozen(prefix).ok()
    assert manifest_of(tmp_path / "y.pb")["inputs"][0]["shape"] == [2 if is_built_in else None, 4]
    assert_computes(prefix, X @ KERNEL)


def test_a_loop_and_a_partitioned_table_survive(tmp_path):
    def build(x):
        parts = tf.fixed_size_partitioner(2)
        table = tf.get_variable("t", [4, 4], initializer=tf.ones_initializer(), partitioner=parts)
        return tf.while_loop(lambda n, y: n < 3, lambda n, y: (n + 1, y + 1), (0, x @ table))[1]

    frozen(save(tmp_path, build)).ok()
    found = run_export(tmp_path / "y.pb", {"x": X})["y"]
    np.testing.assert_allclose(found, X @ KERNEL @ np.ones((4, 4)) + 3, atol=1e-5)


def test_a_tf2_saved_model_needs_no_names(tmp_path):
    class Model(tensorflow.Module):
        def __init__(self):
            self.table = tensorflow.Variable(KERNEL)

        @tensorflow.function(input_signature=[tensorflow.TensorSpec([None], tf.int32, "ids")])
        def serve(self, ids):
            rows = tensorflow.function(lambda: tf.gather(self.table, ids))()
            return {"rows": rows, "scores": tf.nn.softmax(rows @ self.table)}

    model = Model()
    tensorflow.saved_model.save(model, str(tmp_path / "saved"), model.serve)
    freeze(tmp_path / "saved", tmp_path / "model.pb").ok()
    found = run_export(tmp_path / "model.pb", {"serving_default_ids": np.int32([3, 0])})
    np.testing.assert_allclose(found["rows"], KERNEL[[3, 0]])
    np.testing.assert_allclose(found["scores"], tf.nn.softmax(KERNEL[[3, 0]] @ KERNEL), atol=1e-6)

    np.save(tmp_path / "ids.npy", [2] * 20)
    flags = (f"--model={tmp_path / 'model.pb'}", f"--output_file={tmp_path / 'out.npz'}")
    Forked("harness.predict", *flags, tmp_path / "ids.npy").result().ok()
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["rows"], KERNEL[[2] * 20])
    Forked("harness.predict", *flags, "photo.jpg").result().fails("cannot feed", "photo.jpg")
    Forked("harness.predict", flags[0], "--output_file=o.txt", "x").result().fails(
        "--output_file", "o.txt", ".jsonl or .npz"
    )


def test_constants_and_moving_averages_are_never_passed_over(tmp_path):
    def build(x):
        tf.get_variable("kernel/ExponentialMovingAverage", initializer=3 * KERNEL)
        return x * tf.placeholder_with_default(1.0, [], "heat")

    prefix = save(tmp_path, build)
    frozen(prefix, "--constants=heat/input=2").fails(
        "--constants", "heat/input", "only a placeholder"
    )
    frozen(prefix).fails(
        "holds moving averages", "--use_moving_averages", "--nouse_moving_averages"
    )
    frozen(prefix, "--constants=heat:0=2", "--nouse_moving_averages").ok()
    assert_computes(prefix, 2 * X @ KERNEL)
    frozen(prefix, "--use_moving_averages").ok()
    assert_computes(prefix, 3 * X @ KERNEL)


def test_channels_first_layers_need_no_special_kernels(tmp_path):
    kernel = np.float32(np.random.default_rng(1).standard_normal((2, 1, 2, 3)))

    def layers(x, layout):
        strides = [1, 1, 2, 1] if layout == "NCHW" else [1, 2, 1, 1]
        x = tf.nn.relu(tf.nn.conv2d(x, kernel, strides, "SAME", data_format=layout))
        return tf.nn.max_pool2d(x, 2, 1, "SAME", layout)

    def images(x):
        return tf.reshape(tf.tile(x, [1, 6]), [-1, 2, 4, 3])

    prefix = save(tmp_path, lambda x: layers(images(x), "NCHW"))
    frozen(prefix).ok()
    expected = layers(tf.transpose(images(X @ KERNEL), [0, 2, 3, 1]), "NHWC")
    assert_computes(prefix, tf.transpose(expected, [0, 3, 1, 2]))
    nodes = nodes_of(tmp_path / "y.pb").values()
    assert "NCHW" not in str(nodes) and sum(node.op == "Transpose" for node in nodes) == 2


def test_a_serving_saved_model_with_stripped_defaults_a_parser_and_text(tmp_path):
    with tf.Graph().as_default(), tf.Session() as session:
        records = tf.placeholder(tf.string, [None], "records")
        x = tf.io.parse_example(records, {"x": tf.io.FixedLenFeature([4], tf.float32)})["x"]
        image, small = (x @ tf.Variable(KERNEL))[:, None, None], VARIANCE * 1e-4
        y = tf.raw_ops.FusedBatchNormV3(
            x=image, scale=MEAN, offset=MEAN, mean=MEAN, variance=small, is_training=False
        )[0][:, 0, 0]
        outputs = {"p": y, "scores": y, "classes": tf.as_string(tf.argmax(y, 1))}
        outputs["by_time"] = tf.stack([y, y])
        session.run(tf.global_variables_initializer())
        tf.saved_model.simple_save(session, str(tmp_path / "saved"), {"in": records}, outputs)
        expected = session.run(y, {x: X})
    meta = tmp_path / "saved/saved_model.pb"
    saved = saved_model_pb2.SavedModel.FromString(meta.read_bytes())
    for node in saved.meta_graphs[0].graph_def.node:
        for name in {"epsilon", "transpose_b"} & set(node.attr):
            del node.attr[name]
    meta.write_bytes(saved.SerializeToString())

    path, source = tmp_path / "export", x.op.name
    listed = Forked("harness.freeze", f"--checkpoint={meta}", "--list_nodes").result().ok()
    listed.says("Try --input_node_names=records ")
    flags = (f"--input_node_names={source}", "--format=saved_model")
    freeze(tmp_path / "saved", path, *flags).ok()
    names = {x["key"]: x["name"] for x in manifest_of(path)["outputs"]}
    assert names.keys() == outputs.keys()
    found = run_export(path, {source: X})
    np.testing.assert_allclose(found[names["by_time"]], [expected] * 2, rtol=1e-4)

    (path / "assets.extra").write_text("mine")
    freeze(tmp_path / "saved", path, *flags).fails("--output_file", str(path), "modified since")


@pytest.mark.parametrize(
    ("shape", "axes"), [([5, 4], [1]), ([5, 1, 4], [2]), ([5, 1, 2, 2], [1, 2])]
)
def test_a_tf1_layer_norm_keeps_its_epsilon_under_onednn(tmp_path, shape, axes):
    gamma, beta = np.float32([[0.5, 1, 1.5, 2], [1, 2, 3, 4]])[:, : shape[-1]]

    def build(x):
        x = tf.reshape(x * 0.01, shape)
        moments = tf.nn.moments(x, axes, keep_dims=True)
        weights = (tf.get_variable(k, initializer=x) for k, x in (("b", beta), ("g", gamma)))
        return tf.reshape(tf.nn.batch_normalization(x, *moments, *weights, 1e-12), [5, 4])

    prefix = save(tmp_path, build, batch=5)
    frozen(prefix).ok()
    x = (X @ KERNEL).reshape(shape)
    normed = (x - x.mean(tuple(axes), keepdims=True)) / x.std(tuple(axes), keepdims=True)
    assert_computes(prefix, (normed * gamma + beta).reshape(5, 4))
