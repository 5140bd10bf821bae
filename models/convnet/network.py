"""Builds the four small networks, with the default settings of the original Keras layers."""

import math
from typing import Any

from harness.compat import Tensor, tf
from harness.models.convnet.config import ConvnetConfig
from harness.nn import functions
from harness.nn.compute import Compute
from harness.nn.convolution import BatchNorm, ConvLayers, Padding, variance_scaling, weight

_NORM_EPSILON = 1e-3
_FIXED_SEED, _FIXED_DEVIATION = 99, 0.05


class Network:
    """Builds the small convolutional network that a `ConvnetConfig` names.

    Args:
        config: The network's name, number of classes and input size.
        compute: The dtype and device, whether the graph is for training, and the seed for dropout.
    """

    def __init__(self, config: ConvnetConfig, compute: Compute) -> None:
        self._config, self._compute, self._layers = config, compute, ConvLayers(compute)

    def logits(self, images: Tensor) -> Tensor:
        """Returns float32 logits of shape [batch, classes] for NHWC images."""
        body = getattr(self, f"_{self._config.network}")
        features = body(self._layers.enter(images))
        return tf.cast(self._dense(features, "output", self._config.num_classes), tf.float32)

    def _mnist(self, x: Tensor) -> Tensor:
        for name in ("conv_1", "conv_2"):
            # Epochs are so short that the moving statistics would lag at Keras's momentum of 0.99.
            x = tf.nn.relu(self._norm(self._conv(x, name, 16, stride=2), name, momentum=0.9))
        return _flatten(x)

    def _mnist_dropout(self, x: Tensor) -> Tensor:
        x = tf.nn.relu(self._conv(tf.nn.relu(self._conv(x, "conv_1", 32)), "conv_2", 64))
        x = self._dropout(self._layers.max_pool(x, 2, 2, "VALID"), 0.25)
        return self._dropout(tf.nn.relu(self._dense(_flatten(x), "dense", 128)), 0.5)

    def _cifar10(self, x: Tensor) -> Tensor:
        for block, (width, rate) in enumerate(((32, 0.2), (64, 0.3), (128, 0.4))):
            first, second = (f"conv_{2 * block + number}" for number in (1, 2))
            x = tf.nn.relu(self._norm(self._conv(x, first, width, padding="SAME"), first))
            x = tf.nn.relu(self._norm(self._conv(x, second, width), second))
            x = self._dropout(self._layers.max_pool(x, 2, 2, "VALID"), rate)
        return self._dropout(tf.nn.relu(self._dense(_flatten(x), "dense", 512)), 0.5)

    def _deterministic(self, x: Tensor) -> Tensor:
        x = _flatten(self._norm(tf.nn.relu(self._conv(x, "conv_1", 32)), "conv_1"))
        return x + x

    def _conv(
        self, x: Tensor, name: str, width: int, stride: int = 1, padding: Padding = "VALID"
    ) -> Tensor:
        shape = [3, 3, self._layers.channels(x), width]
        kernel = weight(f"{name}/kernel", shape, self._initializer(name))
        return self._layers.add_bias(self._layers.conv(x, kernel, stride, padding), name)

    def _dense(self, x: Tensor, name: str, units: int) -> Tensor:
        return self._layers.dense(x, name, units, self._initializer(name))

    def _norm(self, x: Tensor, name: str, momentum: float = 0.99) -> Tensor:
        size = self._layers.channels(x)
        return BatchNorm(self._layers, f"{name}/BatchNorm", size, momentum, _NORM_EPSILON)(x)

    def _dropout(self, x: Tensor, rate: float) -> Tensor:
        compute = self._compute
        if not compute.training:
            return x
        key = compute.random_key()
        return compute.fuser.differentiable(
            functions.dropout, x, key, rate=rate, hashed=compute.hashes_dropout
        )

    def _initializer(self, name: str) -> Any:
        if self._config.network != "deterministic":
            return variance_scaling(name, 1.0, "fan_avg", "uniform")
        return lambda shape, **_: tf.random.stateless_truncated_normal(
            shape, [_FIXED_SEED, 0], stddev=_FIXED_DEVIATION
        )


def _flatten(x: Tensor) -> Tensor:
    return tf.reshape(x, [-1, math.prod(x.shape.as_list()[1:])])
