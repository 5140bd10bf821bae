"""The settings of an SSD model: the `model` section of its pipeline.config, and its backbone."""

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
        """Returns the config for the `model` section of a parsed pipeline.config.

        `found` is the checkpoint that the weights come from, if any. The backbone is the one that
        this checkpoint is known to need, or else the default, which follows TF-Slim. Raises
        `InputError` if the checkpoint and the pipeline name different ResNets.
        """
        ssd = pipeline.message.model.ssd
        arch = ARCH_OF_TYPE[ssd.feature_extractor.type]
        backbone = Backbone.of_checkpoint(found) or Backbone.usual("slim", arch)
        if found and backbone.resnet.arch != arch:
            raise pipeline.error(
                "model.ssd.feature_extractor.type",
                f"asks for {arch}, but the checkpoint {found.prefix} holds a "
                f"{backbone.resnet.arch}. Change the type to match, or use another checkpoint",
            )
        return cls(ssd, backbone)

    @classmethod
    def from_manifest(cls, config: Mapping[str, Any], serving: Mapping[str, Any]) -> "SsdConfig":
        """Rebuilds the config from the `config` and `serving` sections of a manifest."""
        pipeline = Pipeline.stored(serving)
        return cls(pipeline.message.model.ssd, Backbone.from_json(config.get("backbone")))

    @property
    def stated(self) -> dict[str, Any]:
        """The settings that trained weights depend on, as a dictionary for a checkpoint's manifest.

        They are the backbone, classes, levels, anchors and box scales. A resumed run or an export
        may not change them.
        """
        generator = self.generator
        ratios = list(generator.aspect_ratios)
        return {
            "backbone": self.backbone.to_json(),
            "num_classes": self.ssd.num_classes,
            "levels": list(self.levels),
            "anchors": [generator.anchor_scale, generator.scales_per_octave, ratios],
            "box_scales": list(self.box_scales),
        }

    @property
    def text(self) -> str:
        """The `model` section in protobuf text format, on one line."""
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
    def anchors_per_cell(self) -> int:
        return int(len(self.generator.aspect_ratios) * self.generator.scales_per_octave)

    @functools.cached_property
    def anchors(self) -> Any:
        """The anchor boxes of all levels, as an array [anchors, 4] in fractions of the image.

        Every operation is in float32, as in the Object Detection API, because rounding decides ties
        in matching.
        """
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
