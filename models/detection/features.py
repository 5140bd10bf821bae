"""Builds a detector's backbone feature maps, and the parts of a feature pyramid network (FPN)."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from harness.compat import Tensor, tf
from harness.models.detection.backbones import Backbone
from harness.models.resnet.config import ServingConfig
from harness.models.resnet.network import ResNet
from harness.nn.convolution import BatchNorm, ConvLayers, weight

Levels = dict[int, Tensor]

_UNIT = re.compile(r"block_(\d+)_(\d+)/(?:shortcut|\w+_(\d))")
_ORIGINALS_NORM_MOMENTUM, _CLASSIFIERS_NORM_MOMENTUM = 0.997, 0.9


@dataclass(frozen=True)
class Treatment:
    """Which parts of its backbone a detector trains, and how the backbone's layers are set up."""

    # Prepended to the name of each of the backbone's variables.
    prefix: str = ""
    # The stem and this many stages are frozen. None trains all layers.
    frozen_stages: int | None = None
    trains_norms: bool = True
    # Whether norms use the batch's statistics in training.
    tracks_norms: bool = True
    # The activation inside the blocks of a TF-Slim backbone. Other backbones always use ReLU.
    activation: Callable[[Tensor], Tensor] = tf.nn.relu
    # Maps a kernel's name to its initializer. None uses ResNet's default.
    initializer: Callable[[str], Any] | None = None


class BackboneNetwork(ResNet):
    """Builds a detector's ResNet backbone, which has no classification layer.

    Its variables are named as in TF-Slim, Cloud TPU or `harness.resnet`, so that checkpoints from
    there can be loaded.

    Args:
        backbone: The architecture, and which of those three it follows.
        layers: Creates the layers, in the job's precision.
        treatment: Which layers are frozen, and the name prefix, activation and initializer to use.
    """

    def __init__(self, backbone: Backbone, layers: ConvLayers, treatment: Treatment) -> None:
        super().__init__(backbone.resnet, layers, ServingConfig(0))
        self._backbone, self._treatment = backbone, treatment
        self._units = 0

    def levels(self, images: Tensor) -> Levels:
        """Returns the feature maps of normalised images, keyed by level from 2 to 5.

        Level l has a stride of 2 to the power l.
        """
        return dict(enumerate(self.stages(images), 2))

    def _halving(self, x: Tensor) -> tuple[Tensor, int]:
        return (subsample(x), 1) if self._backbone.form == "slim" else (x, 2)

    def _activated(self, x: Tensor, unit: str, *geometry: int) -> Tensor:
        activate = self._treatment.activation if self._backbone.form == "slim" else tf.nn.relu
        return activate(self._unit(x, unit, *geometry))

    def _unit(
        self, x: Tensor, unit: str, channels: int, size: int, stride: int = 1, groups: int = 1
    ) -> Tensor:
        config, layers, treatment = self._config, self._layers, self._treatment
        form = self._backbone.form
        name, scope = (treatment.prefix + name for name in self._names(unit, groups > 1))
        frozen = treatment.frozen_stages
        stages = range(len(self._architecture.blocks))
        stage = next((n + 1 for n in stages if unit.startswith(config.block(n, 0)[:-1])), 0)
        is_trained = frozen is None or stage > frozen
        shape = [size, size, layers.channels(x) // groups, channels]
        kernel = weight(name, shape, (treatment.initializer or self._initializer)(name), is_trained)
        momentum = _CLASSIFIERS_NORM_MOMENTUM if form == "classifier" else _ORIGINALS_NORM_MOMENTUM
        first_gamma = float(not (form == "tpu" and unit.endswith("_3")))
        is_trained &= treatment.trains_norms
        norm = BatchNorm(
            layers, scope, channels, momentum, config.norm_epsilon, is_trained, first_gamma
        )

        def conv(kernel: Tensor) -> Tensor:
            return layers.conv(x, kernel, stride, config.conv_padding)

        is_tracked = is_trained and treatment.tracks_norms and layers.compute.training
        return norm(conv(kernel)) if is_tracked else norm.fixed(conv, kernel)

    def _names(self, unit: str, grouped: bool) -> tuple[str, str]:
        """Returns the name of a convolution's kernel variable, and the scope of its batch norm.

        It translates `unit`, the convolution's scope in `harness.resnet`, to the naming of this
        backbone: TF-Slim's, Cloud TPU's or that same one. `grouped` says whether the convolution is
        grouped. Each call advances the counter from which Cloud TPU's names come, so call it once
        for each convolution, in order.
        """
        backbone, number = self._backbone, self._units
        self._units += 1
        # Cloud TPU's ResNet numbers its layers in the order in which they run.
        if backbone.form == "tpu":
            suffix = f"_{number}" if number else ""
            return (
                f"{backbone.scope}/conv2d{suffix}/kernel",
                f"{backbone.scope}/batch_normalization{suffix}",
            )
        if backbone.form == "classifier":
            return self._config.kernel(unit, grouped), f"{unit}/BatchNorm"
        scope = f"{backbone.scope}/conv1"
        if found := _UNIT.search(unit):
            layer = f"conv{found[3]}" if found[3] else "shortcut"
            block = f"block{int(found[1]) + 1}/unit_{int(found[2]) + 1}"
            scope = f"{backbone.scope}/{block}/bottleneck_v1/{layer}"
        return f"{scope}/weights", f"{scope}/BatchNorm"


class SharedWeights:
    """Creates each variable once and then reuses it, for layers that all pyramid levels share."""

    def __init__(self, layers: ConvLayers) -> None:
        self._layers = layers
        self._made: dict[str, Tensor] = {}

    def get(self, name: str, shape: list[int], initializer: Any) -> Tensor:
        """Returns the variable `name`, which is created on the first call."""
        if name not in self._made:
            self._made[name] = weight(name, shape, initializer)
        return self._made[name]

    def conv(
        self, x: Tensor, name: str, channels: int, size: int, initializer: Any, stride: int = 1
    ) -> Tensor:
        """Convolves `x` with the `size` x `size` kernel variable `name`, to `channels` channels."""
        kernel = self.get(name, [size, size, self._layers.channels(x), channels], initializer)
        return self._layers.conv(x, kernel, stride)

    def add_bias(self, x: Tensor, name: str, start: float = 0.0) -> Tensor:
        """Adds the bias variable `name`, whose initial value is `start`, to `x`."""
        bias = self.get(name, [int(x.shape[-1])], tf.constant_initializer(start))
        return tf.nn.bias_add(x, tf.cast(bias, x.dtype))


def subsample(x: Tensor) -> Tensor:
    """Halves an NHWC feature map's resolution by keeping every second row and column."""
    return tf.nn.max_pool2d(x, 1, 2, "VALID")


def top_down(laterals: Mapping[int, Tensor], layers: ConvLayers) -> Levels:
    """Returns the FPN's top-down pathway: each level plus the upsampled sum from the one above.

    Args:
        laterals: The NHWC outputs of the lateral 1x1 convolutions, by pyramid level.
        layers: Only says whether the graph runs on a GPU, which decides how to upsample.
    """
    sums: Levels = {}
    for level in sorted(laterals, reverse=True):
        x = laterals[level]
        if (above := sums.get(level + 1)) is not None:
            doubled = _doubled(above, layers.compute.on_gpu)
            is_exact = doubled.shape[1:3] == x.shape[1:3]
            x += doubled if is_exact else doubled[:, : x.shape[1], : x.shape[2]]
        sums[level] = x
    return dict(sorted(sums.items()))


def _doubled(x: Tensor, on_gpu: bool) -> Tensor:
    """Upsamples an NHWC feature map by 2, with nearest-neighbour interpolation.

    On a GPU it uses concat and reshape, because the resize op has no deterministic gradient there.
    """
    height, width, channels = x.shape[1:].as_list()
    if not on_gpu:
        return tf.image.resize_nearest_neighbor(x, [2 * height, 2 * width])
    rows = tf.reshape(tf.concat([x, x], 3), [-1, height, 2 * width * channels])
    return tf.reshape(tf.concat([rows, rows], 2), [-1, 2 * height, 2 * width, channels])


def flattened(x: Tensor, width: int) -> Tensor:
    """Reshapes [batch, rows, columns, anchors * width] to float32 [batch, all anchors, width].

    `x` is a detection head's output on one pyramid level, and `width` is the number of values per
    anchor, such as 4 for a box.
    """
    return tf.cast(tf.reshape(x, [-1, x.shape[1:].num_elements() // width, width]), tf.float32)


def l2_loss(decay: Callable[[str], float]) -> Tensor:
    """Returns the weight decay loss: a weighted sum of `tf.nn.l2_loss` of the trainable variables.

    `decay` maps a variable's name to the factor on its loss. A factor of 0 leaves the variable out.
    """
    rates = [(decay(variable.op.name), variable) for variable in tf.trainable_variables()]
    return tf.reduce_sum([0.0, *(rate * tf.nn.l2_loss(x) for rate, x in rates if rate)])
