"""Where a GPU computes something in other ops than a CPU, the results must agree."""

import numpy as np
import pytest

from harness.compat import tf
from harness.models.detection import features, nms, tiled_nms
from harness.nn.compute import Compute
from harness.nn.convolution import BatchNorm, ConvLayers
from harness.nn.quantization import Quantizers, QuantizerSettings

RNG = np.random.default_rng(0)


def on_both(build, values):
    """`build(x, compute)` and its gradients, as a CPU and as a GPU forms them."""
    results = []
    for on_gpu in (False, True):
        with tf.Graph().as_default(), tf.Session() as session:
            tf.train.create_global_step()
            x = tf.constant(values, tf.float32)
            y = build(x, Compute(on_gpu=on_gpu, seed=tf.zeros([2], tf.int64)))
            upstream = tf.reshape(tf.sin(tf.range(tf.size(y), dtype=tf.float32)), tf.shape(y))
            gradients = tf.gradients(y, [x, *tf.trainable_variables()], upstream)
            for number, variable in enumerate(tf.global_variables()[1:], 1):
                start = np.random.default_rng(number).uniform(0.5, 2, variable.shape.as_list())
                session.run(variable.assign(start.astype(variable.dtype.as_numpy_dtype)))
            session.run(tf.train.get_global_step().initializer)
            results.append(session.run([y, *gradients]))
    return zip(*results, strict=True)


@pytest.mark.parametrize(
    "build",
    [
        lambda x, compute: features.top_down({3: x, 4: x[:, ::2, ::2] * 2}, ConvLayers(compute))[3],
        lambda x, compute: BatchNorm(ConvLayers(compute), "norm", 4, 0.9, 1e-3)(x, tracks=False),
        lambda x, compute: Quantizers(compute, QuantizerSettings(False, False, 0)).activations(
            x, "q"
        ),
        lambda x, compute: Quantizers(compute, QuantizerSettings(True, False, 0)).weights(x, "q"),
    ],
    ids=["doubling", "frozen_norm", "quantized_activations", "quantized_weights"],
)
def test_values_and_gradients_are_the_same(build):
    for on_cpu, on_gpu in on_both(build, 3 * RNG.standard_normal((2, 5, 6, 4))):
        assert np.any(on_cpu)
        np.testing.assert_allclose(on_gpu, on_cpu, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("rows", "most", "overlap", "min_score"),
    [
        (1, 3, 0.5, 0.0),
        (16, 16, 0.3, 0.5),
        (64, 5, 0.7, 0.0),
        (100, 60, 0.2, 0.1),
        (40, 9, 0.5, 1.0),
    ],
)
def test_tiled_suppression_keeps_what_tensorflows_op_keeps(
    monkeypatch, compiled, rows, most, overlap, min_score
):
    monkeypatch.setattr(tiled_nms, "_MAX_TILE", 16)
    corners = RNG.uniform(0, 20, (3, rows, 2))
    boxes = np.float32(np.concatenate([corners, corners + RNG.uniform(0, 12, corners.shape)], -1))
    scores = np.float32(RNG.random((3, rows)))
    with tf.Graph().as_default(), tf.Session() as session:
        inputs = tf.constant(boxes), tf.constant(scores), most, overlap, min_score
        forms = Compute(), Compute(on_gpu=True, whole_graph_compiled=compiled)
        plain = nms.suppress(inputs[0], inputs[1][..., None], most, most, overlap, min_score)
        expected, ranked, found = session.run(
            [plain, *(nms.suppress_one_class(*inputs, form) for form in forms)]
        )
    assert expected.classes.any() == (min_score < 1)
    for wanted, got in zip([*expected, *expected], [*ranked, *found], strict=True):
        np.testing.assert_array_equal(got, wanted)
