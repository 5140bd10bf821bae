"""An SSD: the `model` section of its pipeline, and the backbone that its weights are for."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from google.protobuf import text_format

from harness.checkpoints.info import CheckpointInfo
from harness.models.detection import anchors
from harness.models.detection.backbones import Backbone
from harness.models.ssd.pipeline import ARCH_OF_TYPE, Pipeline

MODEL_NAME = "ssd.detector"
EXTRACTOR, PREDICTOR = "FeatureExtractor/", "WeightSharedConvolutionalBoxPredictor/"


@dataclass(frozen=True)
class SsdConfig:
    """An SSD's architecture, anchors and losses."""

    # The message `model.ssd`.
    ssd: Any
    backbone: Backbone

    @classmethod
    def choose(cls, pipeline: Pipeline, found: CheckpointInfo | None) -> "SsdConfig":
        ssd = pipeline.message.model.ssd
        arch = ARCH_OF_TYPE[ssd.feature_extractor.type]
        backbone = Backbone.of_checkpoint(found) or Backbone.usual("slim", arch)
        if found and backbone.resnet.arch != arch:
            raise pipeline.error(
                "model.ssd.feature_extractor.type",
                f"is of {arch}, but {found.prefix} holds a {backbone.resnet.arch}. Change one",
            )
        return cls(ssd, backbone)

    @classmethod
    def from_manifest(cls, config: Mapping[str, Any], serving: Mapping[str, Any]) -> "SsdConfig":
        pipeline = Pipeline.stored(serving)
        return cls(pipeline.message.model.ssd, Backbone.from_json(config.get("backbone")))

    @property
    def stated(self) -> dict[str, Any]:
        """What gives the weights their meaning, and so may not change during a run."""
        generator = self.generator
        return {
            "backbone": self.backbone.to_json(),
            "num_classes": self.ssd.num_classes,
            "levels": list(self.levels),
            "anchors": [
                generator.anchor_scale,
                generator.scales_per_octave,
                list(generator.aspect_ratios),
            ],
            "box_scales": list(self.box_scales),
        }

    @property
    def text(self) -> str:
        return f"model {{ ssd {{ {text_format.MessageToString(self.ssd, as_one_line=True)} }} }}"

    @property
    def generator(self) -> Any:
        return self.ssd.anchor_generator.multiscale_anchor_generator

    @property
    def predictor(self) -> Any:
        return self.ssd.box_predictor.weight_shared_convolutional_box_predictor

    @property
    def size(self) -> tuple[int, int]:
        resizer = self.ssd.image_resizer.fixed_shape_resizer
        return resizer.height, resizer.width

    @property
    def levels(self) -> range:
        return range(self.generator.min_level, self.generator.max_level + 1)

    @property
    def box_scales(self) -> tuple[float, ...]:
        coder = self.ssd.box_coder.faster_rcnn_box_coder
        return coder.y_scale, coder.x_scale, coder.height_scale, coder.width_scale

    @property
    def anchors_a_cell(self) -> int:
        return int(len(self.generator.aspect_ratios) * self.generator.scales_per_octave)

    @functools.cached_property
    def anchors(self) -> Any:
        """From 0 to 1. Rounding decides ties in matching, so every step is in float32."""
        steps = self.generator.scales_per_octave
        scales = np.array([2 ** (step / steps) for step in range(steps)], np.float32)
        roots = np.sqrt(np.array(self.generator.aspect_ratios, np.float32))[:, None]
        shapes = np.stack([scales / roots, scales * roots], -1).reshape(-1, 2)
        pixels = [
            anchors.tile(
                self.size, level, shapes * np.float32(self.generator.anchor_scale * 2**level)
            )
            for level in self.levels
        ]
        return np.concatenate(pixels) * (np.float32(1) / np.array(self.size * 2, np.float32))


@dataclass(frozen=True)
class Settings:
    """The settings that SSD's `model_fn` is built from."""

    config: SsdConfig
    # The message `train_config`.
    training: Any
    freezes_backbone_norms: bool
    makes_up_images: bool
