"""The arithmetic of quantizers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.compat import tf
from harness.export.graph import editable as graphs
from harness.export.quantization import weight_codes
from harness.nn.compute import Compute
from harness.nn.convolution import BatchNorm, ConvLayers
from harness.nn.quantization import Quantizers, QuantizerSettings


def decoded(stored):
    return (np.float32(stored.codes) - np.float32(stored.zero_point)) * stored.scale


@given(st.integers(0, 2**32 - 1), st.integers(0, 2), st.floats(1e-6, 1e6))
def test_int8_weights_are_within_half_a_step(seed, axis, size):
    rng = np.random.default_rng(seed)
    weights = np.float32(rng.standard_normal((3, 4, 5)) * size * rng.integers(0, 9, (3, 4, 5)))
    stored = weight_codes.per_channel(weights, axis)
    assert stored.scale.size == weights.shape[axis] and np.abs(stored.codes).max() == 127
    assert (np.abs(decoded(stored) - weights) <= 0.5001 * stored.scale).all()


@given(st.integers(0, 2**32 - 1), st.floats(-3, 0), st.floats(0.01, 3))
def test_a_trained_grid_is_stored_exactly(seed, low, high):
    values = np.random.default_rng(seed).uniform(low, high, 600).astype(np.float32)
    weights = tf.quantization.fake_quant_with_min_max_vars(values, low, high, narrow_range=True)
    np.testing.assert_allclose(decoded(weight_codes.of_grid(weights.numpy())), weights, atol=1e-5)
    assert weight_codes.of_grid(values) is None


@pytest.mark.parametrize("symmetric", [False, True])
def test_ranges_follow_the_old_rules(symmetric):
    compute = Compute(seed=np.zeros(2))
    with tf.Graph().as_default(), graphs.session() as session:
        with tf.variable_scope("", use_resource=True):
            quantizers = Quantizers(compute, QuantizerSettings(symmetric, delay=1))
            x = tf.placeholder(tf.float32, [3])
            outputs = [quantizers.weights(x, "w"), quantizers.activations(x, "act_quant")]
        with tf.control_dependencies(outputs + [value for _, value in compute.with_update]):
            update = [variable.assign(value) for variable, value in compute.with_update]
        session.run(tf.global_variables_initializer())
        first, _ = session.run([outputs, update], {x: [1, 0.3001, 2]})
        second, _ = session.run([outputs, update], {x: [-1, 0.3001, 4]})
        found = session.run({v.op.name: v for v in tf.moving_average_variables()})
    assert np.array_equal(first, np.float32([[1, 0.3001, 2]] * 2))
    high = (0.999 * 2 + 4) / 1.999
    low = -high * 256 / 254 if symmetric else -1 / 1.999
    expected = {"w/min": -4 if symmetric else -1, "w/max": 4}
    assert found == pytest.approx({**expected, "act_quant/min": low, "act_quant/max": high}, 1e-3)
    step = (8 if symmetric else 5) / 254
    assert second[0][1] == pytest.approx(step * round(0.3001 / step), rel=1e-5)
    assert second[1][2] == pytest.approx(high, abs=0.02)


def test_a_folded_norm_trains_like_a_plain_one():
    rng = np.random.default_rng(0)
    x, kernel = (np.float32(rng.standard_normal(s)) for s in ((2, 5, 5, 3), (3, 3, 3, 4)))
    compute = Compute(seed=np.zeros(2))
    with tf.Graph().as_default(), graphs.session() as session:
        layers, x, kernel = ConvLayers(compute), tf.constant(x), tf.constant(kernel)
        norm = BatchNorm(layers, "norm", 4, 0.9, 1e-3)
        folded = layers.conv(x, kernel * norm.folding_factor)
        ys = [
            norm(layers.conv(x, kernel)),
            norm.after_folding(folded, lambda: layers.conv(x, kernel), "y"),
        ]
        wanted = [kernel, *tf.trainable_variables()]
        results = [[y, *tf.gradients(y**3, wanted)] for y in ys]
        for place, result in enumerate(results):
            result += [value for _, value in compute.with_update[2 * place :][:2]]
        session.run([v.assign(rng.uniform(1, 2, 4)) for v in tf.global_variables()])
        for plain, ours in zip(*session.run(results), strict=True):
            np.testing.assert_allclose(ours, plain, rtol=1e-3, atol=2e-3)
