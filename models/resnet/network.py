"""Builds the ResNet graphs, float or quantized, with NVIDIA's variable names."""

from typing import Any

from harness.compat import Tensor, tf
from harness.models.resnet.config import ResNetConfig, ServingConfig
from harness.nn.convolution import BatchNorm, ConvLayers, variance_scaling, weight
from harness.nn.quantization import Quantizers, QuantizerSettings

_NORM_MOMENTUM = 0.9


def normalise(images: Tensor, config: ResNetConfig) -> Tensor:
    """Returns `(images - config.mean) / config.std`, for channels-last RGB from 0 to 255."""
    return (images - tf.constant(config.mean, tf.float32)) / tf.constant(config.std, tf.float32)


class ResNet:
    """Builds a ResNet on normalised NHWC images.

    Args:
        config: The architecture, variable scope and padding.
        layers: Creates the layers, in the job's precision and data format.
        serving_config: The kind of classification layer, and the quantization settings.
        weight_init: The mode of the variance-scaling initializer: "fan_in" or "fan_out".
        quant_delay: The number of steps before quantization begins.
        head_stddev: The standard deviation of the last layer's initial weights, or None to follow
            `weight_init`.
    """

    def __init__(
        self,
        config: ResNetConfig,
        layers: ConvLayers,
        serving_config: ServingConfig,
        weight_init: str = "fan_out",
        quant_delay: int = 0,
        head_stddev: float | None = None,
    ) -> None:
        self._head_stddev = head_stddev
        self._config, self._architecture = config, config.architecture
        self._layers, self._interface, self._weight_init = layers, serving_config, weight_init
        settings = QuantizerSettings(serving_config.symmetric, serving_config.use_qdq, quant_delay)
        self._quantizers = Quantizers(layers.compute, settings) if serving_config.quantize else None

    def stages(self, images: Tensor) -> list[Tensor]:
        """Builds the network without its classification layer, and returns each stage's output."""
        config, architecture, layers = self._config, self._architecture, self._layers
        x, stem = layers.enter(images), f"{config.scope}/conv2d"
        if architecture.small:
            x = self._activated(x, stem, architecture.width, 3)
        elif layers.compute.on_gpu and not self._quantizers:
            # Pooling before the ReLU gives the same values, and the ReLU reads a quarter as many.
            x = tf.nn.relu(
                layers.max_pool(self._unit(x, stem, 64, 7, 2), 3, 2, config.pool_padding)
            )
        else:
            x = layers.max_pool(self._activated(x, stem, 64, 7, 2), 3, 2, config.pool_padding)
        outputs = []
        for stage, blocks in enumerate(architecture.blocks):
            for number in range(blocks):
                x = self._block(x, stage, number)
            outputs.append(x)
        return outputs

    def head(self, images: Tensor) -> Tensor:
        """Builds the whole network, and returns its logits in the compute dtype.

        They have shape [batch, classes], or are a 1x1 feature map if the last layer is a
        convolution.
        """
        layers, scope, is_conv = self._layers, self._config.head, self._interface.use_final_conv
        x = layers.spatial_mean(self.stages(images)[-1])
        shape = [1, 1] * is_conv + [int(x.shape[1]), self._config.num_classes]
        initializer = self._initializer(f"{scope}/kernel")
        if self._head_stddev is not None:
            initializer = tf.random_normal_initializer(0, self._head_stddev, seed=1)
        kernel = weight(f"{scope}/kernel", shape, initializer)
        if self._quantizers:
            kernel = self._quantizers.weights(kernel, f"{scope}/weights_quant")
        if is_conv:
            x = layers.conv(layers.per_channel(x), kernel)
        else:
            x = tf.matmul(x, tf.cast(kernel, x.dtype))
        x = layers.add_bias(x, scope)
        return self._quantized(x, f"{scope}/act_quant") if self._interface.quantize_logits else x

    def logits(self, images: Tensor) -> Tensor:
        """Builds the whole network, and returns float32 logits of shape [batch, classes]."""
        return tf.cast(tf.reshape(self.head(images), [-1, self._config.num_classes]), tf.float32)

    def _block(self, x: Tensor, stage: int, number: int) -> Tensor:
        config, architecture = self._config, self._architecture
        block = config.block(stage, number)
        inner, outer = architecture.width << stage, architecture.output_width << stage
        x, stride = self._halving(x) if stage and not number else (x, 1)
        last = config.unit(block, 3 if architecture.bottleneck else 2)
        # tf.contrib.quantize named an addition's quantizers after the first operand that had a
        # kernel. Checkpoints depend on those names.
        shortcut, branch_scope, sum_scope = x, f"{last}/conv2d/conv_quant", f"{last}/act_quant"
        if self._layers.channels(x) != outer:
            unit = f"{block}/shortcut/conv2d"
            shortcut = self._unit(x, unit, outer, 1, stride)
            shortcut = self._quantized(shortcut, f"{unit}/conv2d/conv_quant")
            branch_scope, sum_scope = f"{last}/conv2d/act_quant", f"{unit}/act_quant"
        if architecture.bottleneck:
            x = self._activated(x, config.unit(block, 1), inner, 1)
            x = self._activated(x, config.unit(block, 2), inner, 3, stride, architecture.groups)
            x = self._unit(x, last, outer, 1)
        else:
            x = self._activated(x, config.unit(block, 1), inner, 3, stride)
            x = self._unit(x, last, outer, 3)
        if architecture.squeeze_ratio:
            x = self._excite(x, f"{block}/bottleneck_se_layer", architecture.squeeze_ratio)
        x = tf.nn.relu(shortcut + self._quantized(x, branch_scope), f"{block}/relu")
        return self._quantized(x, sum_scope)

    def _halving(self, x: Tensor) -> tuple[Tensor, int]:
        """Returns the input and stride with which a stage's first block halves the resolution.

        Here that is the feature map `x` itself and a stride of 2. A subclass can instead subsample
        `x` and return a stride of 1, as the detectors' TF-Slim backbone does.
        """
        return x, 2

    def _activated(self, x: Tensor, unit: str, *geometry: int) -> Tensor:
        x = tf.nn.relu(self._unit(x, unit, *geometry), f"{unit}/relu")
        return self._quantized(x, f"{unit}/conv2d/act_quant")

    def _unit(
        self, x: Tensor, unit: str, channels: int, size: int, stride: int = 1, groups: int = 1
    ) -> Tensor:
        """Applies a `size` x `size` convolution and its batch norm to `x`, with no activation.

        The variables are created in the scope `unit`, and the output has `channels` channels. In a
        quantized network, the batch norm is folded into the kernel before the kernel is quantized.
        """
        config, layers = self._config, self._layers
        name = config.kernel(unit, grouped=groups > 1)
        shape = [size, size, layers.channels(x) // groups, channels]
        kernel = weight(name, shape, self._initializer(name))
        norm = BatchNorm(layers, f"{unit}/BatchNorm", channels, _NORM_MOMENTUM, config.norm_epsilon)

        def conv(kernel: Tensor) -> Tensor:
            return layers.conv(x, kernel, stride, config.conv_padding)

        if self._quantizers is None:
            return norm(conv(kernel))
        folded = tf.multiply(kernel, norm.folding_factor, f"{unit}/conv2d/mul_fold")
        y = conv(self._quantizers.weights(folded, f"{unit}/conv2d/weights_quant"))
        return norm.after_folding(y, lambda: conv(kernel), f"{unit}/conv2d/add_fold")

    def _quantized(self, x: Tensor, scope: str) -> Tensor:
        return self._quantizers.activations(x, scope) if self._quantizers else x

    def _excite(self, x: Tensor, scope: str, ratio: int) -> Tensor:
        layers, channels = self._layers, self._layers.channels(x)

        def dense(x: Tensor, name: str, units: int) -> Tensor:
            initializer = variance_scaling(f"{scope}/{name}", 1.0, "fan_in", "truncated_normal")
            return layers.dense(x, f"{scope}/{name}", units, initializer)

        hidden = tf.nn.relu(dense(layers.spatial_mean(x), "dense", channels // ratio))
        return x * layers.per_channel(tf.sigmoid(dense(hidden, "dense_1", channels)))

    def _initializer(self, name: str) -> Any:
        return variance_scaling(name, 2.0, self._weight_init, "truncated_normal")
