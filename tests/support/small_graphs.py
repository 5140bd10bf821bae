"""Saves small graphs that map `x` to `y`, as users' own code would, and freezes them."""

import contextlib

import numpy as np
import pytest

import harness.freeze
from harness import app
from harness.compat import tf
from harness.errors import InputError
from tests.support.exports import freeze, run_export

RNG = np.random.default_rng(0)
X, KERNEL = RNG.standard_normal((5, 4), np.float32), RNG.standard_normal((4, 4), np.float32)
MEAN, VARIANCE = np.float32([1, 2, 3, 4]), np.float32([4, 3, 2, 1])
Y = X @ KERNEL
NORMED = (Y - MEAN) / np.sqrt(VARIANCE + 1e-3)


@contextlib.contextmanager
def control_flow(version):
    tf.disable_control_flow_v2() if version == 1 else tf.enable_control_flow_v2()
    try:
        yield
    finally:
        tf.enable_control_flow_v2()


def save(directory, build, version=1, batch=None, edit=lambda node: None):
    """Saves a checkpoint whose graph maps `x` to `y`, and returns its prefix."""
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


def run_freeze(*flags):
    """Runs `harness.freeze` in this process, which is several times faster than in a new one."""
    harness.freeze.main(app.parse(harness.freeze.define_flags, list(flags)))


def exported(prefix, *flags, x=X):
    path = prefix.with_name("y.pb")
    run_freeze(f"--checkpoint={prefix}", f"--output_file={path}", "--output_node_names=y", *flags)
    return run_export(path, {"x": x})["y"]


def assert_gives(prefix, expected, *flags):
    np.testing.assert_allclose(exported(prefix, *flags), expected, atol=1e-5)


def assert_refused(prefix, cause, *flags):
    """Checks that freezing fails with `cause`, a phrase or a tuple of phrases, in its message."""
    with pytest.raises(InputError) as refusal:
        exported(prefix, *flags)
    for phrase in [cause] if isinstance(cause, str) else cause:
        assert phrase in str(refusal.value)
    assert not prefix.with_name("y.pb").exists()


def state(name, value):
    return tf.get_variable(name, initializer=np.float32(value), trainable=False)


def uniform(x, high=1.0):
    return tf.random_uniform(tf.shape(x), maxval=high)
