"""The update from step s reads s, however the train op increments the global step."""

import types

import numpy as np
import pytest

from harness.compat import tf
from harness.graph_edits import rules
from harness.graph_edits.global_step import GlobalStepOrder
from tests.support.racing_code import CONFIG, STEPS, late_zero, read_late, train_op

BEFORE, AFTER = sum(range(STEPS)), sum(range(1, STEPS + 1))


@pytest.fixture(params=["reference", "resource", "resource, control flow v2"])
def step(request):
    was_v2 = tf.control_flow_v2_enabled()
    (tf.enable_control_flow_v2 if "v2" in request.param else tf.disable_control_flow_v2)()
    keys = [tf.GraphKeys.GLOBAL_VARIABLES, tf.GraphKeys.GLOBAL_STEP]
    with tf.Graph().as_default():
        yield tf.Variable(np.int64(0), collections=keys, use_resource=request.param != "reference")
    (tf.enable_control_flow_v2 if was_v2 else tf.disable_control_flow_v2)()


def as_estimator(update):
    rules.apply(update.graph, [GlobalStepOrder(types.SimpleNamespace(train_op=update, loss=None))])


def as_session(update):
    update.graph.finalize()
    rules.apply(update.graph, [GlobalStepOrder()])
    assert update.graph.finalized


def trained(update, total, mend):
    initialize = tf.global_variables_initializer()
    mend(update)
    with tf.Session(config=CONFIG) as session:
        session.run(initialize)
        for _ in range(STEPS):
            session.run(update)
        assert session.run(tf.train.get_global_step()) == STEPS
        return session.run(total)


def in_a_branch(step, zero):
    return tf.cond(zero < 1, lambda: read_late(step, zero), lambda: 0.0)


def in_a_loop(step, zero):
    def body(count, value):
        return count + 1, read_late(step, zero)

    return tf.while_loop(lambda count, _: count < 1, body, [0, 0.0])[1]


def in_a_function(step, zero):
    if step.op.type != "VarHandleOp":  # A function cannot capture a reference variable.
        return read_late(step, zero)
    return tf.function(lambda zero: read_late(step, zero), autograph=False)(zero)


def beside_an_untaken_branch_and_its_gradient(step, zero):
    x = tf.ones([2])

    def untaken():
        return tf.reduce_sum(x * tf.cast(step, tf.float32)) + tf.gather(x, step)

    y = tf.cond(zero > 0, untaken, lambda: 0.0 * tf.reduce_sum(x))
    return read_late(step, zero) + y + tf.reduce_sum(tf.convert_to_tensor(tf.gradients(y, x)[0]))


@pytest.mark.parametrize("increment", ["assign", "assign_add"])
@pytest.mark.parametrize(
    "read",
    [read_late, in_a_branch, in_a_loop, in_a_function, beside_an_untaken_branch_and_its_gradient],
)
def test_a_late_read_comes_before_the_increment(step, read, increment):
    assert trained(*train_op(step, read(step, late_zero()), increment), as_estimator) == BEFORE


def test_the_rigged_race_is_lost_without_the_mending(step):
    assert trained(*train_op(step, read_late(step, late_zero())), lambda update: None) > BEFORE


def test_a_sessions_graph_is_mended_though_it_is_finalized(step):
    assert trained(*train_op(step, read_late(step, late_zero())), as_session) == BEFORE


def test_a_read_that_the_code_puts_after_the_increment_stays_there(step):
    total = tf.Variable(0.0)
    with tf.control_dependencies([step.assign_add(1)]):
        update = total.assign_add(tf.cast(step, tf.float32))
    assert trained(tf.group(update), total, as_estimator) == AFTER


def test_an_increment_in_a_branch_waits_too(step):
    zero, total = late_zero(), tf.Variable(0.0)
    increment = tf.cond(step >= 0, lambda: tf.group(step.assign_add(1)), tf.no_op)
    update = tf.group(total.assign_add(read_late(step, zero)), increment)
    assert trained(update, total, as_estimator) == BEFORE


@pytest.mark.parametrize("step", ["reference", "resource"], indirect=True)
def test_a_read_and_an_increment_in_one_branch(step):
    zero, total = late_zero(), tf.Variable(0.0)

    def apply():
        return tf.group(total.assign_add(read_late(step, zero)), step.assign_add(1))

    assert trained(tf.cond(step >= 0, apply, tf.no_op), total, as_estimator) == BEFORE


def test_a_sessions_increment_still_runs_alone(step):
    fed, total = tf.placeholder(tf.int64, []), tf.Variable(0.0)
    increment = tf.group(step.assign_add(1))
    tf.group(total.assign_add(read_late(step, fed)), increment)
    assert trained(increment, total, as_session) == 0


@pytest.mark.parametrize("mend", [as_estimator, as_session])
@pytest.mark.parametrize("increment", ["assign", "assign_add"])
def test_a_bias_correction_counts_from_one_and_the_rate_from_zero(step, mend, increment):
    correction = 1 - 0.5 ** tf.cast(step, tf.float32)
    update, total = train_op(step, read_late(step, late_zero()) / correction, increment)

    def twice(update):
        as_estimator(update)
        mend(update)

    expected = sum(s / (1 - 0.5 ** (s + 1)) for s in range(STEPS))
    assert trained(update, total, twice) == pytest.approx(expected)
