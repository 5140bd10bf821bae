"""A user's iterator and random ops go on from any step as if they had never stopped."""

import numpy as np
import pytest

from harness.cluster.base import Cluster
from harness.compat import after_tracing, tf
from harness.data.input_fn import InputFn
from harness.data.input_fn_feed import FEATURES, Beginning, training_feed
from harness.data.iterator_state import IteratorState
from harness.graph_edits import rules
from harness.graph_edits.random_ops import SavedRandomOps
from harness.host.launchers import Launch

STEPS = 30


def files():
    return tf.data.Dataset.range(4).shuffle(4)


def rows(number):
    return tf.data.Dataset.range(10 * number, 10 * number + 3)


PIPELINES = {
    "repeated_at_once": lambda: files().repeat().batch(3),
    "batched_first": lambda: files().batch(3).repeat(),
    "shuffled_twice": lambda: files().flat_map(rows).shuffle(20).batch(2).repeat().prefetch(2),
    "interleaved": lambda: files().interleave(rows, 4, num_parallel_calls=2).repeat().batch(2),
    "old_interleave": lambda: (
        files().apply(tf.data.experimental.parallel_interleave(rows, 4)).repeat(9).batch(2)
    ),
}


def batches(name, saved=None, is_plain=False):
    """Each batch, with the state before it."""
    source = InputFn("--input_fn", lambda context: PIPELINES[name](), False, False)
    with tf.Graph().as_default(), tf.Session() as session:
        feed = training_feed(source, Cluster(Launch("none", 0, 1, 0, 1)), Beginning(5))
        state = None if is_plain else IteratorState(feed, 2)
        session.run([tf.local_variables_initializer(), (state or feed).initializer])
        if saved:
            state.restore(session, saved)
        return [
            (state and state.save(session, True), session.run(feed.features[FEATURES]).tolist())
            for _ in range(STEPS)
        ]


@pytest.mark.parametrize("name", PIPELINES)
def test_an_iterator_goes_on_from_every_step(name):
    states, whole = zip(*batches(name), strict=True)
    plain = tuple(batch for _, batch in batches(name, is_plain=True))
    assert whole == plain or name == "shuffled_twice"
    assert len(set(map(str, whole))) > 3
    for step in range(1, 14):
        rest = tuple(batch for _, batch in batches(name, states[step]))
        assert rest[: STEPS - step] == whole[step:], step


@pytest.mark.parametrize("is_v2", [False, True])
def test_a_loops_iterations_draw_in_order(is_v2):
    def body(n, x):
        return n + 1, tf.concat([x, tf.random_uniform([1]) * 1], 0)

    with tf.Graph().as_default() as graph, tf.Session() as session:
        tf.set_random_seed(1)
        random_ops, shapes = SavedRandomOps(), (tf.TensorShape([]), tf.TensorShape([None]))
        (tf.enable_control_flow_v2 if is_v2 else tf.disable_control_flow_v2)()
        try:
            with after_tracing(random_ops.edit_function):
                drawn = tf.while_loop(lambda n, _: n < 50, body, (0, tf.zeros([0])), shapes)[1]
            rules.apply(graph, [random_ops])
            random_ops.finish()
        finally:
            tf.enable_control_flow_v2()
        loops = [op for op in graph.get_operations() if op.type in ("Enter", "While")]
        assert {op.get_attr("parallel_iterations") for op in loops} == {1}
        found = []
        for _ in range(20):
            random_ops.start(session, [])
            found.append(session.run(drawn))
    assert len(set(found[0])) == 50 and np.equal(found, found[0]).all()
