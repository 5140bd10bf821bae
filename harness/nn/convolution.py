"""Convolutional layers that work, forward and backward, on any device."""

import zlib
from collections.abc import Callable
from typing import Any, Literal

from harness.compat import Tensor, tf
from harness.nn.compute import Compute

# "SYMMETRIC" pads both sides alike, as PyTorch does. It differs from "SAME" at stride 2.
Padding = Literal["SAME", "VALID", "SYMMETRIC"]

# Narrower convolutions than this use a CPU's vector units poorly.
_MIN_SLICE_CHANNELS = 32


def variance_scaling(name: str, scale: float, mode: str, distribution: str) -> Any:
    """Returns a variance-scaling initializer that is seeded by the variable's `name`.

    The initial values then do not depend on the rest of the graph.
    """
    return tf.variance_scaling_initializer(scale, mode, distribution, zlib.crc32(name.encode()))


def weight(name: str, shape: list[int], initializer: Any, trainable: bool = True) -> Tensor:
    """Creates or reuses a float32 variable with `tf.get_variable`, and returns it as a tensor."""
    kept = None if trainable else [tf.GraphKeys.GLOBAL_VARIABLES, tf.GraphKeys.MODEL_VARIABLES]
    variable = tf.get_variable(
        name, shape, None, initializer, trainable=trainable, collections=kept
    )
    return tf.convert_to_tensor(variable)


def statistic(name: str, shape: list[int], start: float) -> Any:
    """Creates or reuses a non-trainable variable, such as a moving mean, filled with `start`."""
    collections = [tf.GraphKeys.GLOBAL_VARIABLES, tf.GraphKeys.MOVING_AVERAGE_VARIABLES]
    initializer = tf.constant_initializer(start)
    return tf.get_variable(
        name, shape, initializer=initializer, trainable=False, collections=collections
    )


class ConvLayers:
    """Builds convolutions, pools and dense layers in one data format, NHWC or NCHW.

    Weights are float32, and are cast to the type of the input.

    Args:
        compute: The dtype of the activations, and whether the graph is for a GPU and for training.
        channels_first: Whether the layers use NCHW.
    """

    def __init__(self, compute: Compute, channels_first: bool = False) -> None:
        self.compute, self._channels_first = compute, channels_first
        self.format = "NCHW" if channels_first else "NHWC"
        self.spatial_axes = [2, 3] if channels_first else [1, 2]

    def enter(self, images: Tensor) -> Tensor:
        """Converts float32 NHWC images to the dtype and layout that the layers use."""
        images = tf.cast(images, self.compute.dtype)
        return tf.transpose(images, [0, 3, 1, 2]) if self._channels_first else images

    def channels(self, x: Tensor) -> int:
        """Returns the number of channels of a batch of images."""
        return int(x.shape[1 if self._channels_first else 3])

    def conv(self, x: Tensor, kernel: Tensor, stride: int = 1, padding: Padding = "SAME") -> Tensor:
        """Convolves `x` with an HWIO kernel, in groups if that has fewer input channels than `x`.

        `padding` is "SAME", "VALID", or "SYMMETRIC", which pads both sides alike, as PyTorch does.
        """
        kernel = tf.cast(kernel, x.dtype)
        x, mode = self._padded(x, int(kernel.shape[0]), stride, padding)

        def plain(x: Tensor, kernel: Tensor) -> Tensor:
            return tf.nn.conv2d(x, kernel, stride, mode, data_format=self.format)

        if self.compute.on_gpu or kernel.shape[2] == self.channels(x):
            return plain(x, kernel)
        # TensorFlow's CPU kernels have no gradient for groups.
        kernels = _ungrouped(kernel, groups=self.channels(x) // int(kernel.shape[2]))
        axis = 1 if self._channels_first else 3
        return tf.concat(list(map(plain, tf.split(x, len(kernels), axis), kernels)), axis)

    def add_bias(self, x: Tensor, scope: str) -> Tensor:
        """Returns `x` plus a per-channel bias: the variable `SCOPE/bias`, created if need be."""
        is_image = x.shape.rank == 4
        size = self.channels(x) if is_image else int(x.shape[-1])
        bias = tf.cast(weight(f"{scope}/bias", [size], tf.zeros_initializer()), x.dtype)
        return tf.nn.bias_add(x, bias, self.format if is_image else None, f"{scope}/BiasAdd")

    def dense(self, x: Tensor, scope: str, units: int, initializer: Any) -> Tensor:
        """Applies a dense layer with the variables `SCOPE/kernel` and `SCOPE/bias`."""
        kernel = weight(f"{scope}/kernel", [int(x.shape[-1]), units], initializer)
        return self.add_bias(tf.matmul(x, tf.cast(kernel, x.dtype)), scope)

    def max_pool(self, x: Tensor, size: int, stride: int, padding: Padding) -> Tensor:
        """Applies max pooling over windows of `size` by `size`.

        `padding` is "SAME", "VALID", or "SYMMETRIC", which pads both sides alike, as PyTorch does.
        But it pads with zeros, which would win over negative values, so use it only next to a ReLU.
        """
        x, mode = self._padded(x, size, stride, padding)
        return tf.nn.max_pool2d(x, size, stride, mode, self.format)

    def spatial_mean(self, x: Tensor) -> Tensor:
        """Returns the mean over height and width, computed in float32."""
        return tf.cast(tf.reduce_mean(tf.cast(x, tf.float32), self.spatial_axes), x.dtype)

    def per_channel(self, values: Tensor) -> Tensor:
        """Reshapes `values`, [channels] or [batch, channels], to broadcast over images."""
        size = int(values.shape[-1])
        return tf.reshape(values, [-1, size, 1, 1] if self._channels_first else [-1, 1, 1, size])

    def _padded(self, x: Tensor, size: int, stride: int, padding: Padding) -> tuple[Tensor, str]:
        if padding != "SYMMETRIC":
            return x, padding
        if size == 1 or stride == 1:
            return x, "SAME"
        margins = [[size // 2 * (axis in self.spatial_axes)] * 2 for axis in range(4)]
        return tf.pad(x, margins), "VALID"


class BatchNorm:
    """A batch normalization layer, whose moving statistics change only when the weights do.

    Creating it creates its variables. It does not use `UPDATE_OPS`: in training it adds the new
    statistics to `Compute.with_update`, and the train op assigns them unless it skips the update.

    Args:
        layers: Gives the data format, and the `Compute` that says whether the graph is for
            training.
        scope: The prefix of the variables' names.
        size: The number of channels.
        momentum: The decay of the moving statistics.
        epsilon: Added to the variance.
        trainable: Whether gamma and beta are trained.
        first_gamma: The initial value of gamma.
    """

    def __init__(
        self,
        layers: ConvLayers,
        scope: str,
        size: int,
        momentum: float,
        epsilon: float,
        trainable: bool = True,
        first_gamma: float = 1.0,
    ) -> None:
        self._layers, self._momentum, self._epsilon = layers, momentum, epsilon
        self._gamma = weight(
            f"{scope}/gamma", [size], tf.constant_initializer(first_gamma), trainable
        )
        self._beta = weight(f"{scope}/beta", [size], tf.zeros_initializer(), trainable)
        self._mean = statistic(f"{scope}/moving_mean", [size], 0.0)
        self._variance = statistic(f"{scope}/moving_variance", [size], 1.0)

    def __call__(self, x: Tensor, tracks: bool = True) -> Tensor:
        """Returns the batch normalization of the images `x`.

        In training it uses the batch's statistics, and has the train op update the moving ones.
        Outside training, or if `tracks` is false, it uses the moving statistics and leaves them
        unchanged.
        """
        inputs = (x, self._gamma, self._beta)
        settings = {"epsilon": self._epsilon, "data_format": self._layers.format}
        compute = self._layers.compute
        if compute.training and compute.on_gpu and not tracks:
            # A GPU has no deterministic gradient for the fused op with stored statistics.
            factor = self.folding_factor
            scale, shift = (
                self._layers.per_channel(each)
                for each in (factor, self._beta - self._mean * factor)
            )
            return tf.cast(tf.cast(x, tf.float32) * scale + shift, x.dtype)
        if not (tracks and compute.training):
            statistics = (self._mean, self._variance)
            return tf.nn.fused_batch_norm(*inputs, *statistics, is_training=False, **settings)[0]
        y, mean, variance = tf.nn.fused_batch_norm(*inputs, **settings)
        self._track(mean, variance)
        return y

    @property
    def folding_factor(self) -> Tensor:
        """The per-channel factor that folds this norm's scaling into a convolution's kernel."""
        return self._gamma * tf.rsqrt(self._variance + self._epsilon)

    def fixed(self, conv: Callable[[Tensor], Tensor], kernel: Tensor) -> Tensor:
        """Returns a convolution followed by this batch norm, frozen at its moving statistics.

        The norm's scale is folded into `kernel`, and its shift is added as a bias. `conv` is a
        function that convolves the input with the kernel that it is given.
        """
        factor = self.folding_factor
        y = conv(kernel * factor)
        return tf.nn.bias_add(
            y, tf.cast(self._beta - self._mean * factor, y.dtype), self._layers.format
        )

    def after_folding(self, y: Tensor, unfolded: Callable[[], Tensor], name: str) -> Tensor:
        """Finishes a batch norm that is folded into a kernel, for quantization-aware training.

        It adds the norm's shift. In training it also rescales `y` from the moving statistics to the
        batch's own, and has the train op update the moving statistics.

        Args:
            y: The output of a convolution whose kernel was multiplied by `folding_factor`.
            unfolded: Returns the convolution's output with the original kernel, from which the
                batch's statistics are taken. It is called only in training.
            name: The name of the final Add op.
        """
        layers, mean, variance = self._layers, self._mean, self._variance

        def spread(values: Tensor) -> Tensor:
            return tf.cast(values if layers.format == "NHWC" else values[:, None, None], y.dtype)

        if layers.compute.training:
            x = tf.cast(unfolded(), tf.float32)
            mean, variance = tf.nn.moments(x, [0, *layers.spatial_axes])
            count = tf.cast(tf.size(x) // tf.size(mean), tf.float32)
            self._track(mean, variance * count / tf.maximum(count - 1, 1))
            y *= spread(tf.sqrt((self._variance + self._epsilon) / (variance + self._epsilon)))
        shift = self._beta - self._gamma * mean * tf.rsqrt(variance + self._epsilon)
        return tf.raw_ops.Add(x=y, y=spread(shift), name=name)

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        for moving, value in ((self._mean, mean), (self._variance, variance)):
            moved = moving - (moving - value) * (1 - self._momentum)
            self._layers.compute.with_update.append((moving, moved))


def _ungrouped(kernel: Tensor, groups: int) -> list[Tensor]:
    """Converts a grouped HWIO kernel into ordinary kernels, one for each equal slice of channels.

    Convolving each slice of the input with its kernel, and concatenating, gives the grouped
    convolution, for which TensorFlow has no gradient on a CPU. Narrow groups are merged for speed,
    so that a kernel may be block-diagonal over several groups.
    """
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
