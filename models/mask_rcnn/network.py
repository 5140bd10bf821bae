"""Builds Mask R-CNN's layers, with the variable names of NVIDIA's implementation."""

import math
import zlib
from typing import Any

from harness.compat import Tensor, tf
from harness.models.detection import features
from harness.models.detection.backbones import Backbone
from harness.models.detection.features import BackboneNetwork, Levels, SharedWeights, Treatment
from harness.models.mask_rcnn.config import Params, Training
from harness.models.resnet.network import normalise
from harness.nn.compute import Compute
from harness.nn.convolution import ConvLayers, variance_scaling

BOX_CROP = 7
_MASK_LAYERS = 4
_COCO_CLASSES = 91


class MaskRcnn:
    """Builds Mask R-CNN's backbone, feature pyramid, and proposal, box and mask heads.

    Args:
        params: The model's hyperparameters.
        backbone: Describes the model's ResNet.
        compute: The dtype and device, and whether the graph is for training.
        training: Says which backbone layers are trained. By default, the stem, the first stage and
            all batch norms are frozen.
    """

    def __init__(
        self, params: Params, backbone: Backbone, compute: Compute, training: Training | None = None
    ) -> None:
        self._params, self._backbone, self._layers = params, backbone, ConvLayers(compute)
        self._weights = SharedWeights(self._layers)
        self._treatment = Treatment(frozen_stages=1, trains_norms=False)
        if training and training.train_whole_backbone:
            self._treatment = Treatment()
        elif training and training.finetune_bn:
            self._treatment = Treatment(frozen_stages=1)

    def normalised(self, images: Tensor, info: Tensor) -> Tensor:
        """Returns padded RGB images normalised by the backbone's mean and deviation.

        The padding is then set to 0 again, because NVIDIA's code pads after it normalises. `info`
        is the batch's `image_info`, whose first two columns are each image's height and width
        without the padding.
        """
        rows, columns = (
            tf.cast(tf.range(side, dtype=tf.float32) < info[:, axis, None], tf.float32)
            for axis, side in enumerate(self._params.padded_size)
        )
        return (
            normalise(images, self._backbone.resnet)
            * (rows[:, :, None] * columns[:, None])[..., None]
        )

    def pyramid(self, normalised: Tensor) -> Levels:
        """Returns the feature pyramid's maps by level, for normalised images."""
        params, channels = self._params, self._params.fpn_channels
        stages = BackboneNetwork(self._backbone, self._layers, self._treatment).levels(normalised)
        laterals = {
            n: self._conv(x, f"fpn/l{n}", channels, 1)
            for n, x in stages.items()
            if n in params.levels
        }
        sums = features.top_down(laterals, self._layers)
        levels = {n: self._conv(x, f"fpn/post_hoc_d{n}", channels, 3) for n, x in sums.items()}
        if params.max_level not in levels:
            levels[params.max_level] = features.subsample(levels[max(levels)])
        return levels

    def proposal_head(self, levels: Levels) -> tuple[Levels, Levels]:
        """Applies the region proposal network to the pyramid's feature maps, `levels`.

        Returns two dictionaries by level: the objectness logits [batch, anchors], and the box
        regression values [batch, anchors, 4].
        """
        params, logits, codes = self._params, {}, {}
        count = params.num_scales * len(params.aspect_ratios) // 2
        for level, x in levels.items():
            x = tf.nn.relu(self._conv(x, "rpn_head/rpn", params.fpn_channels, 3, 0.01))
            logits[level] = features.flattened(
                self._conv(x, "rpn_head/rpn-class", count, 1, 0.01), 1
            )[..., 0]
            codes[level] = features.flattened(
                self._conv(x, "rpn_head/rpn-box", 4 * count, 1, 0.01), 4
            )
        return logits, codes

    def box_head(self, crops: Tensor) -> tuple[Tensor, Tensor]:
        """Applies the box head to RoIAlign crops of shape [regions, height, width, channels].

        Returns the class logits [regions, classes] and box regression values [regions, classes, 4].
        """
        params, x = self._params, tf.reshape(crops, [-1, crops.shape[1:].num_elements()])

        def dense(x: Tensor, name: str, units: int, spread: float | None = None) -> Tensor:
            return self._layers.dense(x, f"box_head/{name}", units, _initializer(name, spread))

        for name in ("fc6", "fc7"):
            x = tf.nn.relu(dense(x, name, params.fast_rcnn_mlp_head_dim))
        logits = dense(x, "class-predict", params.num_classes, 0.01)
        codes = tf.reshape(
            dense(x, "box-predict", 4 * params.num_classes, 0.001), [-1, params.num_classes, 4]
        )
        return tf.cast(logits, tf.float32), tf.cast(codes, tf.float32)

    def mask_head(self, x: Tensor, classes: Tensor) -> Tensor:
        """Returns the mask logits [regions, 2 * height, 2 * width] of each region's own class.

        `x` holds RoIAlign crops [regions, height, width, channels], and `classes` their class ids.
        """
        channels, count = self._params.mask_channels, self._params.num_classes
        for layer in range(_MASK_LAYERS):
            spread = math.sqrt(2 / (9 * channels))
            x = tf.nn.relu(self._conv(x, f"mask_head/mask-conv-l{layer}", channels, 3, spread))
        name, spread = "mask_head/conv5-mask", math.sqrt(2 / (4 * channels))
        kernel = self._weights.get(
            f"{name}/kernel", [2, 2, channels, channels], _initializer(name, spread)
        )
        # With kernel size 2 and stride 2, a transposed convolution is a 1x1 one and depth_to_space.
        taps = tf.reshape(tf.transpose(kernel, [3, 0, 1, 2]), [1, 1, channels, 4 * channels])
        x = tf.depth_to_space(self._layers.conv(x, taps), 2)
        x = tf.nn.relu(self._weights.add_bias(x, f"{name}/bias"))
        # The original's variance is 2 / classes, which gives huge logits if there are few classes.
        spread = math.sqrt(2 / max(count, _COCO_CLASSES))
        logits = tf.cast(self._conv(x, "mask_head/mask_fcn_logits", count, 1, spread), tf.float32)
        return tf.reduce_sum(logits * tf.one_hot(classes, count)[:, None, None], -1)

    def _conv(
        self, x: Tensor, scope: str, channels: int, size: int, spread: float | None = None
    ) -> Tensor:
        x = self._weights.conv(x, f"{scope}/kernel", channels, size, _initializer(scope, spread))
        return self._weights.add_bias(x, f"{scope}/bias")


def _initializer(name: str, spread: float | None) -> Any:
    """Returns a normal initializer with standard deviation `spread`, or Glorot uniform if None.

    It is seeded by the layer's `name`, so the initial values do not depend on the rest of the
    graph.
    """
    if spread is None:
        return variance_scaling(name, 1.0, "fan_avg", "uniform")
    return tf.random_normal_initializer(0, spread, zlib.crc32(name.encode()))
