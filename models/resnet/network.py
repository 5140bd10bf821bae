"""The networks, under NVIDIA's variable names."""

from typing import Any

from harness.compat import Tensor, tf
from harness.models.resnet.config import ResNetConfig
from harness.nn.convolution import ConvLayers, variance_scaling, weight

_NORM_MOMENTUM = 0.9


def normalise(images: Tensor, config: ResNetConfig) -> Tensor:
    return (images - tf.constant(config.mean, tf.float32)) / tf.constant(config.std, tf.float32)


class ResNet:
    def __init__(
        self, config: ResNetConfig, layers: ConvLayers, weight_init: str = "fan_out"
    ) -> None:
        self._config, self._architecture = config, config.architecture
        self._layers, self._weight_init = layers, weight_init

    def stages(self, images: Tensor) -> list[Tensor]:
        """Each stage's output, for normalised NHWC images."""
        config, architecture, layers = self._config, self._architecture, self._layers
        x, stem = layers.enter(images), f"{config.scope}/conv2d"
        if architecture.small:
            x = self._unit(x, stem, architecture.width, 3)
        else:
            x = layers.max_pool(self._unit(x, stem, 64, 7, stride=2), 3, 2, config.pool_padding)
        outputs = []
        for stage, blocks in enumerate(architecture.blocks):
            for number in range(blocks):
                x = self._block(x, stage, number)
            outputs.append(x)
        return outputs

    def logits(self, images: Tensor, final_conv: bool = False) -> Tensor:
        """float32 [batch, classes]"""
        layers, head, classes = self._layers, self._config.head, self._config.num_classes
        pooled = layers.spatial_mean(self.stages(images)[-1])
        initializer = self._initializer(f"{head}/kernel")
        if not final_conv:
            return tf.cast(layers.dense(pooled, head, classes, initializer), tf.float32)
        kernel = weight(f"{head}/kernel", [1, 1, int(pooled.shape[1]), classes], initializer)
        x = layers.add_bias(layers.conv(layers.per_channel(pooled), kernel), f"{head}/bias")
        return tf.cast(tf.reshape(x, [-1, classes]), tf.float32)

    def _block(self, x: Tensor, stage: int, number: int) -> Tensor:
        config, architecture = self._config, self._architecture
        block = config.block(stage, number)
        inner, outer = architecture.width << stage, architecture.output_width << stage
        stride = 2 if stage and not number else 1
        shortcut = x
        if self._layers.channels(x) != outer:
            shortcut = self._unit(x, f"{block}/shortcut/conv2d", outer, 1, stride, relu=False)
        if architecture.bottleneck:
            x = self._unit(x, config.unit(block, 1), inner, 1)
            x = self._unit(x, config.unit(block, 2), inner, 3, stride, architecture.groups)
            x = self._unit(x, config.unit(block, 3), outer, 1, relu=False)
        else:
            x = self._unit(x, config.unit(block, 1), inner, 3, stride)
            x = self._unit(x, config.unit(block, 2), outer, 3, relu=False)
        if architecture.squeeze_ratio:
            x = self._excite(x, f"{block}/bottleneck_se_layer", architecture.squeeze_ratio)
        return tf.nn.relu(shortcut + x)

    def _unit(
        self,
        x: Tensor,
        unit: str,
        channels: int,
        size: int,
        stride: int = 1,
        groups: int = 1,
        relu: bool = True,
    ) -> Tensor:
        config, layers = self._config, self._layers
        name = config.kernel(unit, grouped=groups > 1)
        shape = [size, size, layers.channels(x) // groups, channels]
        kernel = weight(name, shape, self._initializer(name))
        x = layers.conv(x, kernel, stride, config.conv_padding)
        x = layers.batch_norm(x, f"{unit}/BatchNorm", _NORM_MOMENTUM, config.norm_epsilon)
        return tf.nn.relu(x) if relu else x

    def _excite(self, x: Tensor, scope: str, ratio: int) -> Tensor:
        layers, channels = self._layers, self._layers.channels(x)

        def dense(x: Tensor, name: str, units: int) -> Tensor:
            initializer = variance_scaling(f"{scope}/{name}", 1.0, "fan_in", "truncated_normal")
            return layers.dense(x, f"{scope}/{name}", units, initializer)

        hidden = tf.nn.relu(dense(layers.spatial_mean(x), "dense", channels // ratio))
        return x * layers.per_channel(tf.sigmoid(dense(hidden, "dense_1", channels)))

    def _initializer(self, name: str) -> Any:
        return variance_scaling(name, 2.0, self._weight_init, "truncated_normal")
