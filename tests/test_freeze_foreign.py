"""Strangers' graphs: old and new control flow, training forms, Horovod ops and SavedModels."""

import contextlib

import numpy as np
import pytest
import tensorflow

from harness.compat import tf
from tests.support.exports import freeze, manifest_of, nodes_of, run_export
from tests.support.processes import Forked

RNG = np.random.default_rng(0)
X, KERNEL = RNG.standard_normal((5, 4), np.float32), RNG.standard_normal((4, 4), np.float32)
MEAN, VARIANCE = np.float32([1, 2, 3, 4]), np.float32([4, 3, 2, 1])
NORMED = (X @ KERNEL - MEAN) / np.sqrt(VARIANCE + 1e-3)


@contextlib.contextmanager
def control_flow(version):
    tf.disable_control_flow_v2() if version == 1 else tf.enable_control_flow_v2()
    try:
        yield
    finally:
        tf.enable_control_flow_v2()


def save(directory, build, version=1, batch=None, edit=lambda node: None):
    """A checkpoint whose graph maps `x` to `y`."""
    with control_flow(version), tf.Graph().as_default(), tf.Session() as session:
        with tf.variable_scope(tf.get_variable_scope(), use_resource=version == 2):
            x = tf.placeholder(tf.float32, [batch, 4], "x")
            tf.identity(build(x @ tf.get_variable("kernel", initializer=KERNEL)), "y")
        session.run(tf.global_variables_initializer())
        saver = tf.train.Saver()
        saver.save(session, str(directory / "old"), write_meta_graph=False)
        meta = saver.export_meta_graph()
    for node in meta.graph_def.node:
        edit(node)
    (directory / "old.meta").write_bytes(meta.SerializeToString())
    return directory / "old"


def frozen(prefix, *flags):
    return freeze(prefix, prefix.with_name("y.pb"), "--output_node_names=y", *flags)


def assert_computes(prefix, expected):
    path = prefix.with_name("y.pb")
    np.testing.assert_allclose(run_export(path, {"x": X})["y"], expected, atol=1e-5)
    banned = ("Var", "Assign", "Random", "Switch", "Merge", "If", "Call", "Horovod", "Norm")
    assert not [n.op for n in nodes_of(path).values() if any(word in n.op for word in banned)]


def statistics():
    return [tf.get_variable(k, initializer=x) for k, x in (("mean", MEAN), ("variance", VARIANCE))]


def tracked(y, variables, values):
    pairs = zip(variables, values, strict=True)
    with tf.control_dependencies([tf.assign_sub(v, (v - x) * 0.1) for v, x in pairs]):
        return tf.identity(y)


def unfused_norm(x, variables=None):
    moments = tf.nn.moments(x, [0])
    y = tf.nn.batch_normalization(x, *moments, None, None, 1e-3)
    return tracked(y, variables or statistics(), moments)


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
    ("build", "message"),
    [
        (lambda x: x + tf.random_normal(tf.shape(x), name="noise"), "noise/RandomStandardNormal"),
        (lambda x: x - tf.reduce_mean(x, 0, name="centre"), "centre (Mean) works across the batch"),
        (
            lambda x: tf.nn.fused_batch_norm(x[:, None, None], tf.ones(4), tf.zeros(4), name="bn")[
                0
            ],
            "bn (FusedBatchNormV3) is batch norm in training mode",
        ),
        (lambda x: tf.py_func(np.sin, [x], tf.float32, name="mine"), "mine (PyFunc)"),
    ],
)
def test_what_cannot_be_frozen_is_refused_by_name(tmp_path, build, message):
    frozen(save(tmp_path, build)).fails(message)
    assert not list(tmp_path.glob("*y.pb*"))


def test_other_placeholders_and_wrong_names(tmp_path):
    prefix = save(tmp_path, lambda x: x * tf.placeholder(tf.float32, [], "heat"))
    frozen(prefix).fails("--constants=heat=VALUE")
    frozen(prefix, "--output_node_names=kernal").fails("no node kernal. Did you mean kernel?")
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
    Forked("harness.predict", *flags, "photo.jpg").result().fails("Give them as an .npz")
