"""Convolutional layers that work, forward and backward, on any device."""

import zlib
from typing import Any, Literal

from harness.compat import Tensor, tf
from harness.nn.compute import Compute

# "SYMMETRIC" pads both sides alike, as PyTorch does. It differs from "SAME" at stride 2.
Padding = Literal["SAME", "VALID", "SYMMETRIC"]

# Narrower convolutions than this use a CPU's vector units poorly.
_MIN_SLICE_CHANNELS = 32


def variance_scaling(name: str, scale: float, mode: str, distribution: str) -> Any:
    """Seeded by name, so that initial values do not depend on the rest of the graph."""
    return tf.variance_scaling_initializer(scale, mode, distribution, zlib.crc32(name.encode()))


def weight(name: str, shape: list[int], initializer: Any) -> Tensor:
    return tf.convert_to_tensor(tf.get_variable(name, shape, initializer=initializer))


def _statistic(name: str, size: int, initializer: Any) -> Any:
    collections = [tf.GraphKeys.GLOBAL_VARIABLES, tf.GraphKeys.MOVING_AVERAGE_VARIABLES]
    return tf.get_variable(
        name, [size], initializer=initializer, trainable=False, collections=collections
    )


class ConvLayers:
    """Weights are float32, and are cast to the type of the input."""

    def __init__(self, compute: Compute, channels_first: bool = False) -> None:
        self.compute, self._channels_first = compute, channels_first
        self._format = "NCHW" if channels_first else "NHWC"
        self._spatial_axes = [2, 3] if channels_first else [1, 2]

    def enter(self, images: Tensor) -> Tensor:
        """From float32 NHWC to the type and layout that the layers use."""
        images = tf.cast(images, self.compute.dtype)
        return tf.transpose(images, [0, 3, 1, 2]) if self._channels_first else images

    def channels(self, x: Tensor) -> int:
        return int(x.shape[1 if self._channels_first else 3])

    def conv(self, x: Tensor, kernel: Tensor, stride: int = 1, padding: Padding = "SAME") -> Tensor:
        """It is grouped if the kernel, in HWIO, has fewer input channels than `x`."""
        kernel = tf.cast(kernel, x.dtype)
        x, mode = self._padded(x, int(kernel.shape[0]), stride, padding)

        def plain(x: Tensor, kernel: Tensor) -> Tensor:
            return tf.nn.conv2d(x, kernel, stride, mode, data_format=self._format)

        if self.compute.on_gpu or kernel.shape[2] == self.channels(x):
            return plain(x, kernel)
        # TensorFlow's CPU kernels have no gradient for groups.
        kernels = _ungrouped(kernel, groups=self.channels(x) // int(kernel.shape[2]))
        axis = 1 if self._channels_first else 3
        return tf.concat(list(map(plain, tf.split(x, len(kernels), axis), kernels)), axis)

    def add_bias(self, x: Tensor, name: str) -> Tensor:
        bias = weight(name, [self.channels(x)], tf.zeros_initializer())
        return tf.nn.bias_add(x, tf.cast(bias, x.dtype), self._format)

    def dense(self, x: Tensor, scope: str, units: int, initializer: Any) -> Tensor:
        kernel = weight(f"{scope}/kernel", [int(x.shape[-1]), units], initializer)
        bias = weight(f"{scope}/bias", [units], tf.zeros_initializer())
        return tf.nn.bias_add(tf.matmul(x, tf.cast(kernel, x.dtype)), tf.cast(bias, x.dtype))

    def batch_norm(self, x: Tensor, scope: str, momentum: float, epsilon: float) -> Tensor:
        size, zeros, ones = self.channels(x), tf.zeros_initializer(), tf.ones_initializer()
        gamma, beta = weight(f"{scope}/gamma", [size], ones), weight(f"{scope}/beta", [size], zeros)
        moving_mean = _statistic(f"{scope}/moving_mean", size, zeros)
        moving_variance = _statistic(f"{scope}/moving_variance", size, ones)
        settings = {"epsilon": epsilon, "data_format": self._format}
        if not self.compute.training:
            statistics = (moving_mean, moving_variance)
            return tf.nn.fused_batch_norm(
                x, gamma, beta, *statistics, is_training=False, **settings
            )[0]
        y, mean, variance = tf.nn.fused_batch_norm(x, gamma, beta, **settings)
        self.compute.with_update += [
            lambda: moving_mean.assign_sub((moving_mean - mean) * (1 - momentum)),
            lambda: moving_variance.assign_sub((moving_variance - variance) * (1 - momentum)),
        ]
        return y

    def max_pool(self, x: Tensor, size: int, stride: int, padding: Padding) -> Tensor:
        """Symmetric padding is with zeros, so it is meant for the output of a ReLU."""
        x, mode = self._padded(x, size, stride, padding)
        return tf.nn.max_pool2d(x, size, stride, mode, self._format)

    def spatial_mean(self, x: Tensor) -> Tensor:
        return tf.cast(tf.reduce_mean(tf.cast(x, tf.float32), self._spatial_axes), x.dtype)

    def per_channel(self, values: Tensor) -> Tensor:
        """Shapes [batch, channels] to broadcast over an image."""
        return values[:, :, None, None] if self._channels_first else values[:, None, None, :]

    def _padded(self, x: Tensor, size: int, stride: int, padding: Padding) -> tuple[Tensor, str]:
        if padding != "SYMMETRIC":
            return x, padding
        if size == 1 or stride == 1:
            return x, "SAME"
        margins = [[size // 2 * (axis in self._spatial_axes)] * 2 for axis in range(4)]
        return tf.pad(x, margins), "VALID"


def _ungrouped(kernel: Tensor, groups: int) -> list[Tensor]:
    """Kernels for equal slices of the channels. Each is block-diagonal over a few groups."""
    height, width, inputs, outputs = kernel.shape.as_list()
    merged = max(
        count
        for count in range(1, groups + 1)
        if groups % count == 0 and (count == 1 or count * inputs <= _MIN_SLICE_CHANNELS)
    )
    if merged > 1:
        owner = [output * groups // outputs % merged for output in range(outputs)]
        mask = tf.one_hot(owner, merged, axis=0, dtype=kernel.dtype)[:, None, :]
        kernel = tf.reshape(kernel[:, :, None] * mask, [height, width, merged * inputs, outputs])
    return list(tf.split(kernel, groups // merged, 3))
