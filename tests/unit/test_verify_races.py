"""Which parts of an update `harness.verify` must run apart, so that they do not race with it."""

import pytest

from harness.compat import tf
from harness.verify.probe import graphs, races


@pytest.mark.parametrize("has_regularizer", [False, True])
def test_only_a_loss_that_may_read_an_updated_weight_is_fetched_first(has_regularizer):
    with tf.Graph().as_default():
        weight, x = tf.Variable([[1.0], [2.0]]), tf.placeholder(tf.float32, [None, 2])
        loss = tf.reduce_mean(tf.square(tf.matmul(x, weight)))
        if has_regularizer:
            loss += tf.nn.l2_loss(weight)
        (gradient,) = tf.gradients(loss, weight)
        train = tf.train.GradientDescentOptimizer(0.1).apply_gradients([(gradient, weight)])
    noted = graphs.Gradient(loss, {gradient.op}, {weight.op})
    plan = graphs.plan([train], {x: None}, [noted], set())
    assert races.losses_to_fetch_first(plan, {x: None}) == [loss] * has_regularizer
