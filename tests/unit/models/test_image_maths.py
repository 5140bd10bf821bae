"""Layers, augmentation, optimisers and schedules against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.compat import tf
from harness.export.graph import editable as graphs
from harness.models.images import batches
from harness.models.resnet.config import ResNetConfig, ServingConfig
from harness.models.resnet.network import ResNet
from harness.nn.compute import Compute
from harness.nn.convolution import ConvLayers
from harness.nn.fusion import Fuser
from harness.optim import optimizers, schedules
from tests.support import reference_resnet


def training(step=0, **settings):
    return Compute(seed=tf.constant([1, step], tf.int64), **settings)


@settings(max_examples=40)
@given(
    groups=st.sampled_from([1, 2, 6, 32]),
    inputs=st.sampled_from([1, 4, 33]),
    size=st.sampled_from([1, 3, 7]),
    stride=st.integers(1, 2),
    side=st.integers(5, 8),
    padding=st.sampled_from(["SAME", "SYMMETRIC"]),
)
def test_convolutions_and_their_gradients(groups, inputs, size, stride, side, padding):
    rng = np.random.default_rng(side)
    shapes = (2, side, side + 1, groups * inputs), (size, size, inputs, 2 * groups)
    x, kernel, dx, dkernel = (rng.standard_normal(shape) for shape in shapes * 2)

    def expected(x, kernel):
        return reference_resnet.conv(x, kernel, stride, padding == "SYMMETRIC")

    with tf.GradientTape() as tape:
        tape.watch(tensors := [tf.constant(x, tf.float32), tf.constant(kernel, tf.float32)])
        y = ConvLayers(training()).conv(*tensors, stride, padding)
    np.testing.assert_allclose(y, expected(x, kernel), atol=1e-3)
    upstream = rng.standard_normal(y.shape)
    gradients = tape.gradient(y, tensors, tf.constant(upstream, tf.float32))
    # A convolution is linear in each argument.
    slopes = [np.sum(upstream * expected(dx, kernel)), np.sum(upstream * expected(x, dkernel))]
    found = [np.sum(g.numpy() * d) for g, d in zip(gradients, (dx, dkernel), strict=True)]
    assert found == pytest.approx(slopes, rel=1e-3, abs=1e-2)


def test_a_gpus_layout_computes_the_same():
    """Only oneDNN has CPU kernels for it."""
    images = np.random.default_rng(0).standard_normal((2, 32, 32, 3), np.float32)
    config = ResNetConfig("resnet18", 5, "resnet18", "SYMMETRIC", "SYMMETRIC")
    with tf.Graph().as_default(), tf.variable_scope("", reuse=tf.AUTO_REUSE):
        results = [
            ResNet(config, ConvLayers(Compute(), channels_first), ServingConfig(32)).logits(
                tf.constant(images)
            )
            for channels_first in (False, True)
        ]
        with graphs.session() as session:
            session.run(tf.global_variables_initializer())
            np.testing.assert_allclose(*session.run(results), rtol=1e-3, atol=1e-3)


def test_shift_and_mirror_takes_every_window():
    image = np.arange(1.0, 13).reshape(3, 4)
    padded = np.pad(image, 1)
    windows = [
        padded[r : r + 3, c : c + 4][:, ::s] for r in range(3) for c in range(3) for s in (1, -1)
    ]
    batch = tf.constant(np.tile(image[None, :, :, None], (400, 1, 1, 1)))
    found = batches.shift_and_mirror(batch, 1, training()).numpy()
    assert {x.tobytes() for x in found} == {window.tobytes() for window in windows}
    assert not np.array_equal(found, batches.shift_and_mirror(batch, 1, training(step=1)))


@pytest.mark.parametrize("alpha", [1e-3, 0.2, 4.0])
def test_mixup_blends_images_and_targets_alike_in_beta_ratios(alpha):
    count = 4000
    targets = tf.one_hot([0] * (count // 2) + [1] * (count // 2), 2)
    images, mixed = batches.mixup(100 * targets[:, None, None, :], targets, alpha, training())
    np.testing.assert_allclose(images[:, 0, 0], 100 * mixed, atol=1e-4)
    own_share = np.sum(mixed * targets, 1)
    assert own_share.mean() == pytest.approx(0.5, abs=0.03)
    assert own_share.var() == pytest.approx(1 / (4 * (2 * alpha + 1)), rel=0.1)


def adam(w, g, state, count):
    state["m"] = 0.9 * state.get("m", 0) + 0.1 * g
    state["v"] = 0.999 * state.get("v", 0) + 0.001 * g**2
    correction = np.sqrt(1 - 0.999**count) / (1 - 0.9**count)
    return 0.1 * correction * state["m"] / (np.sqrt(state["v"]) + 1e-7)


def rmsprop(w, g, state, count):
    state["v"] = 0.9 * state.get("v", 0) + 0.1 * g**2
    return 0.1 * g / (np.sqrt(state["v"]) + 1e-7)


def momentum(w, g, state, count):
    state["a"] = 0.8 * state.get("a", 0) + g
    return 0.1 * state["a"]


def lars(w, g, state, count):
    norm = np.linalg.norm(w)
    trust = 0.001 * norm / (np.linalg.norm(g) + 0.5 * norm) if norm else 1
    state["a"] = 0.8 * state.get("a", 0) + 0.1 * trust * (g + 0.5 * w)
    return state["a"]


@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize(
    ("optimizer", "step", "start"),
    [
        (optimizers.Adam(), adam, 1),
        (optimizers.RmsProp(), rmsprop, 1),
        (optimizers.Momentum(0.8), momentum, 1),
        (optimizers.Lars(0.8, 0.5, lambda name: False), lars, 1),
        (optimizers.Lars(0.8, 0.5, lambda name: False), lars, 0),
        (optimizers.Lars(0.8, 0.5, lambda name: True), momentum, 1),
    ],
)
def test_optimizers(optimizer, step, start, xla):
    w, *gradients = np.random.default_rng(0).standard_normal((5, 6))
    w, state = start * w, {}
    with tf.Graph().as_default(), graphs.session() as session:
        weight = tf.get_variable("w", initializer=np.float32(w), use_resource=True)
        optimizer.create_slots([weight])
        gradient, scalars = tf.placeholder(tf.float32, [6]), tf.placeholder(tf.float32, [3])
        update = optimizer.apply(Fuser(xla), weight, gradient, scalars)
        session.run(tf.global_variables_initializer())
        for count, g in enumerate(gradients, 1):
            session.run(update, {gradient: 4 * g, scalars: [0.25, 0.1, count]})
            w = w - step(w, g, state, count)
            np.testing.assert_allclose(session.run(weight), w, atol=1e-5)


def test_mlperfs_schedule():
    rates = schedules.WarmUpThenQuadratic(10, 4, 13)(tf.constant([0, 2, 4, 5, 13, 20]))
    expected = [0, 5, 10, 1e-4 + 9.9999 * 0.81, 1e-4 + 9.9999 * 0.01, 1e-4]
    assert rates.numpy() == pytest.approx(expected, rel=1e-6)
