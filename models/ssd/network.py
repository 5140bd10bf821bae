"""Builds SSD's network, with the Object Detection API's variable names, and its postprocessing."""

import functools
import zlib
from typing import Any

from harness.compat import Tensor, tf
from harness.models.detection import boxes as geometry
from harness.models.detection import features, nms
from harness.models.detection.features import BackboneNetwork, Levels, SharedWeights, Treatment
from harness.models.detection.text_protos import choice
from harness.models.resnet.network import normalise
from harness.models.ssd.config import EXTRACTOR, PREDICTOR, SsdConfig
from harness.nn.compute import Compute
from harness.nn.convolution import BatchNorm, ConvLayers

_ACTIVATIONS = {"RELU": tf.nn.relu, "RELU_6": tf.nn.relu6, "NONE": tf.identity}
_CONVERTERS = {"IDENTITY": tf.identity, "SIGMOID": tf.sigmoid, "SOFTMAX": tf.nn.softmax}
_LAST_BACKBONE_LEVEL = 5


class Ssd:
    """Builds SSD's feature pyramid and its box and class prediction heads.

    Args:
        config: The model's settings, from its pipeline.config.
        compute: The dtype and device, and whether the graph is for training.
        freezes_backbone_norms: Whether training leaves the variables and moving statistics of the
            backbone's batch norms unchanged.
    """

    def __init__(
        self, config: SsdConfig, compute: Compute, freezes_backbone_norms: bool = False
    ) -> None:
        self._config, self._layers = config, ConvLayers(compute)
        self._weights, self._freezes_norms = SharedWeights(self._layers), freezes_backbone_norms

    def pyramid(self, images: Tensor) -> Levels:
        """Returns the feature maps by level, for RGB images from 0 to 255 at the config's size."""
        config, extractor = self._config, self._config.ssd.feature_extractor
        settings, depth = extractor.conv_hyperparams, extractor.fpn.additional_layer_depth
        scope, first = f"{EXTRACTOR}{config.backbone.scope}/fpn", config.levels[0]
        activate = _ACTIVATIONS[choice(settings, "activation")]

        def unit(x: Tensor, name: str, stride: int = 1) -> Tensor:
            return activate(self._normed(x, name, f"{name}/BatchNorm", depth, 3, settings, stride))

        stages = self._backbone().levels(normalise(images, config.backbone.resnet))
        laterals = {
            level: self._biased(
                stages[level], f"{scope}/projection_{level - first + 1}", depth, 1, settings
            )
            for level in config.levels
            if level <= _LAST_BACKBONE_LEVEL
        }
        levels = features.top_down(laterals, self._layers)
        for level in config.levels:
            if level < max(laterals):
                levels[level] = unit(levels[level], f"{scope}/smoothing_{level - first + 1}")
            elif level > max(laterals):
                levels[level] = unit(levels[level - 1], f"{scope}/bottom_up_block{level - 1}", 2)
        return levels

    def heads(self, levels: Levels) -> tuple[Tensor, Tensor]:
        """Applies the box and class heads to the pyramid's feature maps, `levels`.

        Returns the box regression values [batch, anchors, 4] and the logits
        [batch, anchors, classes + 1], for the anchors of all levels.
        """
        predictor, slots = self._config.predictor, self._config.ssd.num_classes + 1

        def last(x: Tensor, name: str, width: int, start: float = 0.0) -> Tensor:
            geometry_ = (self._config.anchors_per_cell * width, predictor.kernel_size)
            x = self._biased(x, PREDICTOR + name, *geometry_, predictor.conv_hyperparams, start)
            return features.flattened(x, width)

        codes, logits = [], []
        for number, x in enumerate(levels.values()):
            if predictor.share_prediction_tower:
                for_boxes = for_classes = self._tower(x, "PredictionTower", number)
            else:
                for_boxes, for_classes = (
                    self._tower(x, f"{kind}PredictionTower", number) for kind in ("Box", "Class")
                )
            codes.append(last(for_boxes, "BoxPredictor", 4))
            logits.append(
                last(for_classes, "ClassPredictor", slots, predictor.class_prediction_bias_init)
            )
        return tf.concat(codes, 1), tf.concat(logits, 1)

    def _backbone(self) -> BackboneNetwork:
        extractor = self._config.ssd.feature_extractor
        settings = extractor.conv_hyperparams
        overrides = extractor.override_base_feature_extractor_hyperparams
        treatment = Treatment(
            EXTRACTOR,
            trains_norms=not self._freezes_norms,
            tracks_norms=settings.batch_norm.train or not overrides,
            activation=_ACTIVATIONS[choice(settings, "activation")] if overrides else tf.nn.relu,
            initializer=functools.partial(_initializer, settings) if overrides else None,
        )
        return BackboneNetwork(self._config.backbone, self._layers, treatment)

    def _tower(self, x: Tensor, name: str, level_number: int) -> Tensor:
        predictor = self._config.predictor
        for layer in range(predictor.num_layers_before_predictor):
            scope = f"{PREDICTOR}{name}/conv2d_{layer}"
            norm = f"{scope}/BatchNorm/feature_{level_number}"
            sizes = (predictor.depth, predictor.kernel_size)
            x = tf.nn.relu6(self._normed(x, scope, norm, *sizes, predictor.conv_hyperparams))
        return x

    def _conv(
        self, x: Tensor, scope: str, channels: int, size: int, settings: Any, stride: int = 1
    ) -> Tensor:
        name = f"{scope}/weights"
        return self._weights.conv(x, name, channels, size, _initializer(settings, name), stride)

    def _biased(
        self, x: Tensor, scope: str, channels: int, size: int, settings: Any, start: float = 0.0
    ) -> Tensor:
        x = self._conv(x, scope, channels, size, settings)
        return self._weights.add_bias(x, f"{scope}/biases", start)

    def _normed(
        self,
        x: Tensor,
        scope: str,
        norm_scope: str,
        channels: int,
        size: int,
        settings: Any,
        stride: int = 1,
    ) -> Tensor:
        stated = settings.batch_norm
        x = self._conv(x, scope, channels, size, settings, stride)
        return BatchNorm(self._layers, norm_scope, channels, stated.decay, stated.epsilon)(
            x, stated.train
        )


def detect(codes: Tensor, logits: Tensor, config: SsdConfig) -> nms.Detections:
    """Decodes the outputs of `Ssd.heads` to boxes, and returns those that survive NMS.

    Args:
        codes: The box regression values, of shape [batch, anchors, 4].
        logits: Shape [batch, anchors, classes + 1], with the background first.
        config: The model, which gives the anchors and the NMS settings.
    """
    settings = config.ssd.post_processing
    limits = settings.batch_non_max_suppression
    boxes = geometry.Coder(config.box_scales).decode(codes, tf.constant(config.anchors))
    convert = _CONVERTERS[choice(settings, "score_converter")]
    scores = convert(logits / settings.logit_scale)[..., 1:]
    # NMS applies no overall limit, because boxes that are empty after clipping are dropped later.
    per_class = limits.max_detections_per_class
    total = per_class * config.ssd.num_classes
    found = nms.suppress(
        boxes, scores, per_class, total, limits.iou_threshold, limits.score_threshold
    )
    found = found._replace(boxes=geometry.clip(found.boxes, [1.0, 1.0]))
    return found.best(limits.max_total_detections, geometry.area(found.boxes) > 0)


def _initializer(settings: Any, name: str) -> Any:
    ((kind, normal),) = settings.initializer.ListFields()
    return getattr(tf, kind.name)(normal.mean, normal.stddev, zlib.crc32(name.encode()))
