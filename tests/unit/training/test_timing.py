"""Counting FLOPs, and adding up time."""

import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.compat import tf
from harness.logs import trace
from harness.logs.clock import Clock
from harness.training import peak
from harness.training.flops import flops_behind


def counted(build, *shapes, known=True):
    """Forward and backward, with a batch size that is only known at run time."""
    with tf.Graph().as_default(), tf.Session() as session:
        stated = [[None, *shapes[0][1:]], *shapes[1:]] if known else [None] * len(shapes)
        inputs = [tf.placeholder(tf.float32, shape) for shape in stated]
        output = build(*inputs)
        flops = flops_behind(x.op for x in [output, *tf.gradients(output, inputs)])
        feed = dict(zip(inputs, map(np.ones, shapes), strict=True))
        return None if flops is None else session.run(flops, feed)


@settings(max_examples=12)
@given(st.tuples(*[st.integers(1, 6)] * 3), st.tuples(*[st.booleans()] * 4))
def test_the_flops_of_products(sides, choices):
    (m, k, n), (turns_a, turns_b, is_batched, known) = sides, choices
    batch = [5] * is_batched
    a, b = [*batch, *([k, m] if turns_a else [m, k])], [*batch, *([n, k] if turns_b else [k, n])]
    found = counted(lambda x, y: tf.matmul(x, y, turns_a, turns_b), a, b, known=known)
    assert found == 3 * 2 * m * k * n * (5 if is_batched else 1)


def test_the_flops_of_convolutions_and_of_what_cannot_be_counted():
    image, kernel = [2, 8, 8, 3], [3, 3, 3, 5]
    each = 2 * (2 * 4 * 4) * (3 * 3 * 3 * 5)
    for convolve in (tf.nn.conv2d, tf.nn.depthwise_conv2d):
        found = counted(lambda x, w, f=convolve: f(x, w, [1, 2, 2, 1], "SAME"), image, kernel)
        assert found == 3 * each
    assert counted(lambda x: tf.einsum("ab,cb->ac", x, x) @ x, [2, 2]) is None
    assert counted(tf.square, [2, 2]) is None


def test_the_peak_is_that_of_the_best_product(monkeypatch):
    seconds = {256: 0.001, 512: 0.002, 1024: 0.5}
    assert peak._time_matmul(tf.ConfigProto(), tf.float32, 8) > 0
    monkeypatch.setattr(peak, "_time_matmul", lambda config, dtype, side: seconds[side])
    assert peak.flops_per_second(tf.ConfigProto(), "float32") == 2 * 512**3 / 0.002


def test_pauses_are_added_up_by_their_reason():
    clock = Clock(0, now=itertools.count().__next__)
    for reason in ("saving", "evaluation", "saving"):
        with clock.paused(reason):
            pass
    assert (clock.pauses, clock.lap(1)) == ({"saving": 2, "evaluation": 1}, 4)


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(0, 20)), max_size=8))
def test_ops_that_overlap_are_counted_once(times):
    spans = [trace.Span(1, "cpu", "node", "Op", start, length) for start, length in times]
    assert trace.covered(spans) == len({t for x in spans for t in range(x.start, x.end)})
