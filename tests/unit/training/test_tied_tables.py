"""A tied table's gradient is split by rows, and joined again without a change."""

import numpy as np
import pytest

from harness.cluster.base import Cluster
from harness.compat import tf
from harness.host.launchers import Launch
from harness.nn.dependencies import ancestors
from harness.nn.packing import take_rows
from harness.training import tied_tables


def differentiate(rows, lookups=1, is_tied=True):
    table = tf.identity(tf.Variable(tf.random.normal([rows, 64], seed=1)))
    ids = tf.placeholder(tf.int32, [None])
    x = tf.tanh(sum(take_rows(table, ids) for _ in range(lookups)))
    loss = tf.reduce_sum(tf.tanh(tf.matmul(x, table, transpose_b=True)) if is_tied else x)
    before = len(loss.graph.get_operations())
    whole = tf.gradients(loss, [table])
    backward = loss.graph.get_operations()[before:]
    return ids, whole, tied_tables.split(whole, backward, Cluster(Launch()))


def test_the_parts_make_up_the_gradient_and_the_early_one_needs_no_lookup():
    rng, rows, sizes = np.random.default_rng(0), 20_011, set()
    with tf.Graph().as_default(), tf.Session() as session:
        ids, whole, split = differentiate(rows)
        early, late = pieces = tied_tables.pieces(split)
        joined = tied_tables.joined(split, pieces)
        lookup = next(x.op for x in whole[0].op.inputs if x.op.type == "UnsortedSegmentSum")
        assert lookup.inputs[0].op not in ancestors([early.op])
        assert lookup.inputs[0].op in ancestors([late.op])
        session.run(tf.global_variables_initializer())
        for count in (0, 1, *rng.integers(2, 500, 8)):
            feed = {ids: rng.zipf(1.2, count) * 7 % rows}
            (expected,), (found,), part = session.run([whole, joined, late], feed)
            np.testing.assert_array_equal(found, expected)
            sizes.add(len(part))
    assert sizes == {201, 402}


@pytest.mark.parametrize("form", [{"rows": 100}, {"lookups": 2}, {"is_tied": False}])
def test_other_gradients_stay_whole(form):
    with tf.Graph().as_default():
        _, whole, split = differentiate(**{"rows": 20_000, **form})
        assert split[0] is whole[0]
