"""Training graphs whose inference form is easy to get wrong. NumPy gives the expected values."""

import functools
from pathlib import Path

import numpy as np
import pytest
import tensorflow
from tensorflow.python.training.moving_averages import assign_moving_average

from harness.compat import tf
from harness.errors import InputError
from tests.support.exports import manifest_of
from tests.support.small_graphs import (
    KERNEL,
    MEAN,
    NORMED,
    VARIANCE,
    Y,
    assert_gives,
    assert_refused,
    exported,
    save,
    state,
    statistics,
    tracked,
    unfused_norm,
    uniform,
)

both_versions = pytest.mark.parametrize("version", [1, 2])


def averaged(update):
    """A batch norm in training mode, whose averages are kept by `update(variable, value)`."""

    def build(x):
        moments = tf.nn.moments(x, [0], name="moments")
        list(map(update, statistics(), moments))
        return tf.nn.batch_normalization(x, *moments, None, None, 1e-3)

    return build


def renorm(x):
    (mean, variance), moments = statistics(), tf.nn.moments(x, [0])
    slow_mean, slow_deviation = state("renorm_mean", -MEAN), state("renorm_stddev", 3 * VARIANCE)
    deviation = tf.sqrt(moments[1] + 1e-3)
    r, d = deviation / slow_deviation, (moments[0] - slow_mean) / slow_deviation
    y = tf.nn.batch_normalization(x, *moments, tf.stop_gradient(d), tf.stop_gradient(r), 1e-3)
    return tracked(
        y, [mean, variance, slow_mean, slow_deviation], [*moments, moments[0], deviation]
    )


def with_bessels_correction(variable, value):
    count = tf.cast(tf.shape(tf.get_default_graph().get_tensor_by_name("x:0"))[0], tf.float32)
    value = value * count / (count - 1) if "variance" in variable.name else value
    return tf.assign(variable, 0.999 * variable + 0.001 * value)


NORMS = {
    "debiased": averaged(lambda old, new: assign_moving_average(old, new, 0.9997)),
    "unbiased": averaged(with_bessels_correction),
    "renorm": renorm,
}


@both_versions
@pytest.mark.parametrize("name", NORMS)
def test_batch_norm_takes_the_averages_that_inference_reads(tmp_path, name, version):
    assert_gives(save(tmp_path, NORMS[name], version), NORMED)
    assert manifest_of(tmp_path / "y.pb")["compared_with"] == "rewritten"


@pytest.mark.parametrize(
    ("update", "batch", "cause"),
    [
        (tf.assign_add, None, ("moments/mean (Mean)", "across the batch")),
        (tf.assign_add, 1, "not as an average"),
        (lambda old, new: tf.assign(old, 0.9 * old + 0.5 * new), None, "across the batch"),
        (
            lambda old, new: [
                tf.assign_sub(x, 0.1 * (x - new)) for x in (old, state(f"{old.op.name}_2", MEAN))
            ],
            None,
            ("several moving averages", "variance and variance_2"),
        ),
    ],
    ids=["sum", "sum_of_one_example", "multiple", "two"],
)
def test_a_statistic_without_exactly_one_average_is_refused(tmp_path, update, batch, cause):
    assert_refused(save(tmp_path, averaged(update), batch=batch), cause)


def test_averages_that_were_never_updated_are_refused(tmp_path):
    prefix = save(tmp_path, lambda x: unfused_norm(x, [state("m", [0] * 4), state("v", [1] * 4)]))
    assert_refused(prefix, ("such as m,", "never updated"))
    assert_gives(prefix, (Y - Y.mean(0)) / np.sqrt(Y.var(0) + 1e-3), "--nobatched")


def test_a_layer_norm_may_be_made_of_the_fused_op(tmp_path):
    def build(x):
        rows, ones = tf.reshape(tf.transpose(x), [1, 4, 1, -1]), tf.ones(tf.shape(x)[:1])
        y = tf.nn.fused_batch_norm(rows, ones, 0 * ones, epsilon=1e-3)[0]
        return tf.transpose(y[0, :, 0])

    expected = (Y - Y.mean(1, keepdims=True)) / np.sqrt(Y.var(1, keepdims=True) + 1e-3)
    assert_gives(save(tmp_path, build), expected)


def save_averaged(directory, average):
    """The weights of `x @ kernel + head/bias` are twice their averages."""
    with tf.Graph().as_default(), tf.Session() as session:
        variables = [tf.get_variable("kernel", initializer=KERNEL)]
        with tf.variable_scope("head"):
            variables.append(tf.get_variable("bias", initializer=MEAN))
        tf.add(tf.placeholder(tf.float32, [None, 4], "x") @ variables[0], variables[1], "y")
        tf.train.export_meta_graph(str(directory / "inference.meta"))
        average(*variables)
        session.run(tf.global_variables_initializer())
        session.run([x.assign(2 * x) for x in variables])
        return Path(tf.train.Saver().save(session, str(directory / "old")))


def in_a_scope(kernel, bias, name="ExponentialMovingAverage"):
    ema = tf.train.ExponentialMovingAverage(0.9, tf.train.get_or_create_global_step(), name=name)
    ema.apply([kernel])
    with tf.variable_scope("head"):
        ema.apply([bias])


@pytest.mark.parametrize(
    ("average", "has_updates"),
    [(in_a_scope, True), (in_a_scope, False), (functools.partial(in_a_scope, name="slow"), True)],
)
def test_averaged_weights_are_found_under_any_name(tmp_path, average, has_updates):
    prefix = save_averaged(tmp_path, average)
    flags = [] if has_updates else [f"--input_graph={tmp_path / 'inference.meta'}"]
    assert_refused(prefix, ("moving averages of 2", "--use_moving_averages"), *flags)
    assert_gives(prefix, Y + MEAN, "--use_moving_averages", *flags)
    assert_gives(prefix, 2 * (Y + MEAN), "--nouse_moving_averages", *flags)


def test_a_target_network_is_no_reason_to_ask(tmp_path):
    def build(x):
        online, target = state("online", KERNEL), state("target", -KERNEL)
        tf.assign(target, 0.99 * target + 0.01 * online)
        tf.matmul(x, target, name="target_values")
        return x @ online

    assert_gives(save(tmp_path, build), Y @ KERNEL)


def test_a_partitioned_variable_takes_its_part_of_the_average(tmp_path):
    def build(x):
        parts = tf.fixed_size_partitioner(3, axis=1)
        state("table/ExponentialMovingAverage", KERNEL)
        return x @ tf.get_variable("table", [4, 4], partitioner=parts)

    assert_gives(save(tmp_path, build), Y @ KERNEL, "--use_moving_averages")


def written_and_read(write):
    def build(x):
        memory = state("memory", VARIANCE)
        with tf.control_dependencies([write(memory, x)]):
            return x * memory

    return build


def in_a_function(x):
    memory = state("memory", VARIANCE)

    @tensorflow.function(autograph=False)
    def scaled(x):
        tensorflow.function(lambda: (memory.assign(MEAN), None)[1], autograph=False)()
        return x * memory

    return scaled(x)


@pytest.mark.parametrize(
    ("build", "version"),
    [
        *((written_and_read(lambda memory, x: memory.assign(MEAN)), n) for n in (1, 2)),
        (in_a_function, 2),
    ],
)
def test_a_variable_that_is_assigned_and_then_read_has_the_new_value(tmp_path, build, version):
    assert_gives(save(tmp_path, build, version), Y * MEAN)
    assert manifest_of(tmp_path / "y.pb")["compared_with"] == "original"


def recurrent_state(x):
    memory = state("memory", np.ones((5, 4)))
    y = tf.tanh(x + memory)
    with tf.control_dependencies([tf.assign(memory, y)]):
        return tf.identity(y)


def counted_in_a_loop(x):
    count = tf.get_variable("memory", initializer=1.0, use_resource=True)

    def step(n, y):
        y *= count
        with tf.control_dependencies([y]), tf.control_dependencies([count.assign_add(1)]):
            return n + 1, tf.identity(y)

    return tf.while_loop(lambda n, _: n < 3, step, (0, x), parallel_iterations=1)[1]


@both_versions
@pytest.mark.parametrize(
    "build",
    [
        written_and_read(lambda memory, x: memory.assign_add(MEAN)),
        written_and_read(lambda memory, x: memory.assign(2 * memory)),
        written_and_read(lambda memory, x: tf.scatter_update(memory, [0], [9.0])),
        recurrent_state,
        counted_in_a_loop,
    ],
    ids=["added_to", "doubled", "scattered", "recurrent", "loop"],
)
def test_state_that_the_outputs_depend_on_is_refused(tmp_path, build, version):
    with pytest.raises(InputError, match=r"(changes|keeps state in) memory"):
        exported(save(tmp_path, build, version, batch=5))


@pytest.mark.parametrize(
    ("build", "alone"),
    [
        (lambda x: x / tf.reduce_max(x), lambda y: y / y.max()),
        (lambda x: x - tf.reduce_min(tf.tanh(50 * x)), lambda y: y - np.tanh(50 * y).min()),
        (lambda x: tf.clip_by_norm(x, 500), lambda y: y),
        (lambda x: tf.argmax(x - 0.01 * tf.reduce_mean(x, 0), 1), lambda y: y.argmax()),
    ],
    ids=["maximum", "saturated_minimum", "clipping", "classes"],
)
def test_a_reduction_across_the_batch_needs_a_batch_of_one(tmp_path, build, alone):
    assert_refused(prefix := save(tmp_path, build), "across the batch")
    assert_gives(prefix, list(map(alone, Y)), "--batch_size=1")
    assert_gives(save(tmp_path, build, batch=1), list(map(alone, Y)))


def test_a_maximum_that_cancels_is_no_fault(tmp_path):
    def build(x):
        return (powers := tf.exp(x - tf.reduce_max(x))) / tf.reduce_sum(powers, 1, keepdims=True)

    assert_gives(save(tmp_path, build), np.exp(Y) / np.exp(Y).sum(1, keepdims=True))
    assert manifest_of(tmp_path / "y.pb")["inputs"][0]["shape"] == [None, 4]


def doubled_if(name, default=True):
    def build(x):
        return tf.cond(tf.placeholder_with_default(default, [], name), lambda: 2 * x, lambda: x)

    return build


@pytest.mark.parametrize(
    ("name", "default", "factor"),
    [
        *((name, True, 2) for name in ("apply_constraint", "use_pretrained", "training/gate")),
        *((name, True, 1) for name in ("is_training", "tower/trainMode", "phase")),
        ("is_test", False, 2),
    ],
)
def test_only_a_whole_name_makes_a_training_switch(tmp_path, name, default, factor):
    assert_gives(save(tmp_path, doubled_if(name, default)), factor * Y)


def test_a_switch_that_may_be_for_training_needs_a_value(tmp_path):
    prefix = save(tmp_path, doubled_if("train_decoder"))
    assert_refused(prefix, "--constants=train_decoder=false")
    assert_gives(prefix, 2 * Y, "--constants=train_decoder=true")


@both_versions
@pytest.mark.parametrize("kind", ["placeholder", "variable"])
def test_a_switch_is_known_by_what_it_does(tmp_path, kind, version):
    def build(x):
        variables = statistics()
        is_fed = kind == "placeholder"
        switch = tf.placeholder(tf.bool) if is_fed else tf.get_variable("mode", initializer=True)
        return tf.cond(
            tf.equal(switch, True),
            lambda: unfused_norm(x, variables) + 1,
            lambda: tf.nn.batch_normalization(x, *variables, None, None, 1e-3),
        )

    assert_gives(save(tmp_path, build, version), NORMED)


def test_a_switch_that_takes_out_batch_norm_itself_keeps_its_default(tmp_path):
    def build(x):
        variables, switch = statistics(), tf.placeholder_with_default(True, [], "use_norm")
        return tf.cond(switch, lambda: unfused_norm(x, variables), lambda: x)

    assert_gives(save(tmp_path, build), NORMED)


@pytest.mark.parametrize(
    "build",
    [
        lambda x: x * (tf.cast(uniform(x) < 0.8, tf.float32) / 0.8),
        lambda x: tf.where(uniform(x, 2.0) >= 1, 2 * x, tf.zeros_like(x)),
        lambda x: x * tf.random_normal(tf.shape(x), 1, 0.5),
        lambda x: tf.check_numerics(tf.nn.dropout(tf.nn.dropout(x, rate=0.5), rate=0.5), "finite"),
        lambda x: x * tf.floor(uniform(x) + 0.5) * 2 * tf.floor(uniform(x) + 0.5) * 2,
    ],
    ids=["scaled_mask", "wide_draw", "gaussian", "twice", "twice_scaled_last"],
)
def test_noise_that_gives_back_its_input_on_average_is_left_out(tmp_path, build):
    assert_gives(save(tmp_path, build), Y)
    assert manifest_of(tmp_path / "y.pb")["compared_with"] == "original"


@pytest.mark.parametrize(
    "build",
    [
        lambda x: 2 * x * tf.cast(uniform(x, 2.0) >= 0.5, tf.float32),
        lambda x: tf.floor(x + uniform(x)),
        lambda x: x * tf.floor(tf.placeholder(tf.float32, [], "keep") + uniform(x)),
    ],
    ids=["wrong_scale", "stochastic_rounding", "no_scale"],
)
def test_other_noise_is_refused(tmp_path, build):
    with pytest.raises(InputError, match=r"is random|--constants=keep"):
        exported(save(tmp_path, build), "--noallow_sampling")


def test_dropout_in_float16_is_left_out_exactly(tmp_path):
    def build(x):
        return tf.cast(tf.nn.dropout(tf.cast(x, tf.float16), rate=0.1), tf.float32)

    assert_gives(save(tmp_path, build), np.float16(Y))


def test_added_noise_is_left_out_only_on_request(tmp_path):
    def build(x):
        return x + tf.exp(x) * tf.random_normal(tf.shape(x)) + tf.random_uniform([4], -1, 1)

    assert_refused(prefix := save(tmp_path, build), "--noallow_sampling")
    assert_gives(prefix, Y, "--noallow_sampling")


def test_noise_that_is_seeded_by_the_step_is_not_frozen_in(tmp_path):
    def build(x):
        seed = tf.stack([tf.train.get_or_create_global_step(), 1])
        return x + tf.random.stateless_normal([4], seed)

    assert_refused(save(tmp_path, build), ("is random", "with a seed"))
