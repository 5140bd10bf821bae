"""The faster histogram of a sparse gradient is TensorFlow's own, field for field."""

import numpy as np
import pytest

from harness.compat import tf
from harness.legacy.graph_copy import EditedCopy


def both(dtype, sides):
    """Runs the summary in the graph and in its copy."""
    with tf.Graph().as_default() as graph:
        values, rows = tf.placeholder(dtype, [None, *sides]), tf.placeholder(tf.int32, [])
        ids = tf.placeholder(tf.int32, [None])
        slices = tf.IndexedSlices(values, ids, tf.stack([rows, *sides]))
        summary = tf.summary.histogram("table/grad", slices)
    (copy := EditedCopy(graph)).catch_up()
    assert "EncodeProto" in {op.type for op in copy.graph.get_operations()}
    sessions = [tf.Session(graph=each) for each in (graph, copy.graph)]

    def run(session, *given):
        feed = {x.name: value for x, value in zip((values, ids, rows), given, strict=True)}
        return tf.Summary.FromString(session.run(summary.name, feed))

    return sessions, run


@pytest.mark.parametrize(("dtype", "sides"), [("float32", [5]), ("float64", []), ("half", [2, 3])])
def test_random_gradients(dtype, sides):
    rng, (sessions, run) = np.random.default_rng(0), both(dtype, sides)
    for _ in range(150):
        rows = int(rng.choice([0, 1, 2, 3, 500]))
        ids = rng.integers(0, max(rows, 1), rng.integers(0, 9) if rows else 0)
        values = rng.normal(rng.choice([-9, 0, 9]), 1, [len(ids), *sides])
        values *= rng.random(values.shape) < rng.choice([0, 0.5, 1])
        values *= rng.choice([1e-14, 1e-3, 1])
        expected, found = (run(session, values, ids, rows) for session in sessions)
        assert found == expected


def test_a_nan_is_still_an_error():
    (_, session), run = both("float32", [1])
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"Nan in summary histogram.*e/grad"):
        run(session, [[np.nan]], [2], 9)
