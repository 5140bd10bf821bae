"""Mask R-CNN's hyperparameters. NVIDIA's code hard-coded them, and here each is a flag."""

import dataclasses
import functools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.cli.flagset import Flags, FlagSet
from harness.errors import InputError
from harness.models.detection import anchors, backbones, label_map
from harness.models.manifests import invalid_manifest

MAX_SIDE, MAX_OBJECTS = 4096, 100
_MOST = 1 << 14
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"


def _flag(default: Any, meaning: str, low: float | None = None, high: float | None = None) -> Any:
    return dataclasses.field(default=default, metadata={"help": meaning, "low": low, "high": high})


def _share(default: float, meaning: str) -> Any:
    return _flag(default, meaning, high=1)


@dataclass(frozen=True)
class Params:
    """Mask R-CNN's architecture, sampling and inference settings."""

    image_size: tuple[float, ...] = _flag(
        (832, 1344), "Height and width that images are scaled to fit."
    )
    half_pixel_centers: bool = _flag(False, "Resize with half-pixel centres, as TensorFlow 2 does.")
    augment_input_data: bool = _flag(True, "Mirror half the training images.")
    gt_mask_size: int = _flag(
        112, "Height and width at which ground-truth masks are kept.", high=1024
    )
    num_classes: int = _flag(
        91, "Number of classes, including the background.", 2, label_map.MAX_ID + 1
    )
    skip_crowd_during_training: bool = _flag(True, "Do not train on crowd annotations.")
    use_category: bool = _flag(True, "Use class labels. If false, every object is of class 1.")
    backbone: str = _flag(
        "resnet50", "The ResNet backbone. Default: the checkpoint's, or resnet50."
    )
    fpn_channels: int = _flag(256, "Channels of the feature pyramid and of the RPN head.")
    min_level: int = _flag(2, "Finest level of the feature pyramid.", 2, 5)
    max_level: int = _flag(6, "Coarsest level of the feature pyramid.", 5, 6)
    num_scales: int = _flag(1, "Number of anchor sizes per pyramid level.", high=8)
    anchor_scale: float = _flag(
        8.0, "Base anchor size, as a multiple of its level's stride.", 1e-3, 1e3
    )
    aspect_ratios: tuple[float, ...] = _flag(
        (1.0, 1.0, 1.4, 0.7, 0.7, 1.4), "Anchor shapes, as pairs of width and height factors."
    )
    rpn_positive_overlap: float = _flag(0.7, "IoU from which an anchor is foreground.", 1e-3, 1)
    rpn_negative_overlap: float = _flag(0.3, "IoU below which an anchor is background.", 1e-3, 1)
    rpn_batch_size_per_im: int = _flag(256, "Anchors sampled per image for the RPN loss.")
    rpn_fg_fraction: float = _share(0.5, "Largest foreground share of the sampled anchors.")
    rpn_min_size: float = _flag(0.0, "Smallest height and width of a proposal, in pixels.")
    train_rpn_pre_nms_topn: int = _flag(2000, "Proposals per level before NMS, in training.")
    train_rpn_post_nms_topn: int = _flag(1000, "Proposals per image after NMS, in training.")
    train_rpn_nms_threshold: float = _share(
        0.7, "IoU threshold of the proposals' NMS, in training."
    )
    test_rpn_pre_nms_topn: int = _flag(1000, "Proposals per level before NMS, in inference.")
    test_rpn_post_nms_topn: int = _flag(1000, "Proposals per image after NMS, in inference.")
    test_rpn_nms_thresh: float = _share(0.7, "IoU threshold of the proposals' NMS, in inference.")
    use_batched_nms: bool = _flag(False, "Run NMS on all boxes, not only the top-scoring ones.")
    batch_size_per_im: int = _flag(512, "Regions sampled per image to train the box head.")
    fg_fraction: float = _flag(0.25, "Largest foreground share of the sampled regions.", 1e-3, 1)
    fg_thresh: float = _share(0.5, "IoU above which a region is foreground.")
    bg_thresh_hi: float = _share(0.5, "A background region's IoU must be below this.")
    bg_thresh_lo: float = _share(0.0, "A background region's IoU must be at least this.")
    fast_rcnn_mlp_head_dim: int = _flag(1024, "Units in each dense layer of the box head.")
    bbox_reg_weights: tuple[float, ...] = _flag(
        (10.0, 10.0, 5.0, 5.0), "Weights of the box regression targets: y, x, height and width."
    )
    test_detections_per_image: int = _flag(100, "Largest number of detections per image.")
    test_nms: float = _share(0.5, "IoU threshold of the final detections' NMS.")
    include_mask: bool = _flag(True, "Predict masks as well as boxes.")
    mask_channels: int = _flag(256, "Channels of the mask head.")
    mrcnn_resolution: int = _flag(28, "Height and width of predicted masks; must be even.", 2, 256)
    rpn_box_loss_weight: float = _flag(1.0, "Weight of the proposals' box loss.")
    fast_rcnn_box_loss_weight: float = _flag(1.0, "Weight of the box head's regression loss.")
    mrcnn_weight_loss_mask: float = _flag(1.0, "Weight of the mask loss.")

    @classmethod
    def resolve(cls, flags: Flags, inherited: Any = None) -> "Params":
        """Returns the parameters that the flags give.

        An unset flag takes its value from `inherited`, the parameters stored with a checkpoint, or
        else its default.
        """
        names = (field.name for field in dataclasses.fields(cls))
        given = {name: flags[name].value for name in names if flags[name].present}
        return cls.checked({**(inherited if isinstance(inherited, Mapping) else {}), **given})

    @classmethod
    def checked(cls, content: Mapping[str, Any]) -> "Params":
        """Returns the `Params` for a dictionary of field values. Missing ones take their defaults.

        Raises `InputError` if a value has the wrong type or form, or conflicts with another.
        """
        values = {}
        for field in dataclasses.fields(cls):
            value = content.get(field.name, field.default)
            if isinstance(field.default, tuple):
                value = numbers(field.name, str(value), positive=True)
            elif type(value) is not type(field.default):
                raise invalid_manifest(field.name)
            values[field.name] = value
        params = cls(**values)
        params._check()
        return params

    def _check(self) -> None:
        is_sized = len(self.image_size) == 2 and all(
            32 <= x <= MAX_SIDE and x % 1 == 0 for x in self.image_size
        )
        positive, most = self.rpn_positive_overlap, self.train_rpn_post_nms_topn + MAX_OBJECTS
        for name, is_valid, wanted in (
            ("image_size", is_sized, f"a height and a width from 32 to {MAX_SIDE}"),
            ("aspect_ratios", len(self.aspect_ratios) % 2 == 0, "pairs of numbers"),
            ("bbox_reg_weights", len(self.bbox_reg_weights) == 4, "four numbers"),
            ("mrcnn_resolution", self.mrcnn_resolution % 2 == 0, "an even number"),
            (
                "rpn_negative_overlap",
                self.rpn_negative_overlap <= positive,
                "at most --rpn_positive_overlap",
            ),
            ("fg_fraction", self.most_foreground >= 1, "at least 1 / --batch_size_per_im"),
            (
                "batch_size_per_im",
                self.batch_size_per_im <= most,
                f"at most --train_rpn_post_nms_topn + {MAX_OBJECTS}",
            ),
        ):
            if not is_valid:
                raise InputError(f"--{name} is {getattr(self, name)}, but must be {wanted}.")

    def to_json(self) -> dict[str, Any]:
        """Returns the parameters as a dictionary, to be stored in a checkpoint's manifest."""
        return {
            key: list(x) if isinstance(x, tuple) else x
            for key, x in dataclasses.asdict(self).items()
        }

    @property
    def most_foreground(self) -> int:
        """The largest number of foreground regions that are sampled per image."""
        return int(self.batch_size_per_im * self.fg_fraction)

    @property
    def levels(self) -> range:
        return range(self.min_level, self.max_level + 1)

    @property
    def padded_size(self) -> tuple[int, int]:
        """The input's height and width: `image_size` rounded up to multiples of 2**`max_level`."""
        height, width = (
            math.ceil(side / 2**self.max_level) << self.max_level for side in self.image_size
        )
        return height, width

    @functools.cached_property
    def anchors(self) -> dict[int, Any]:
        """The anchor boxes of each pyramid level, as arrays [anchors, 4] in pixels."""
        pairs = np.reshape(self.aspect_ratios, (-1, 2))[:, ::-1]
        shapes = np.concatenate(
            [pairs * 2 ** (step / self.num_scales) for step in range(self.num_scales)]
        )
        return {
            x: anchors.tile(self.padded_size, x, shapes * self.anchor_scale * 2**x)
            for x in self.levels
        }


def define_flags(flags: FlagSet) -> None:
    """Defines one flag for each field of `Params`."""
    for field in dataclasses.fields(Params):
        name, default, meaning = field.name, field.default, field.metadata["help"]
        low, high = field.metadata["low"], field.metadata["high"]
        if isinstance(default, bool):
            flags.switch(name, default, meaning)
        elif isinstance(default, int):
            flags.integer(name, default, meaning, low or 1, high or _MOST)
        elif isinstance(default, float):
            flags.number(name, default, meaning, low or 0, high)
        elif isinstance(default, tuple):
            flags.text(name, ",".join(map(str, default)), meaning)
        else:
            flags.choice(name, None, backbones.ARCHS, meaning)


def numbers(name: str, text: str, positive: bool = False) -> tuple[float, ...]:
    """Parses a flag's list of numbers, which may have Python's or YAML's brackets and quotes.

    Args:
        name: The flag's name, for the error message.
        text: The flag's value.
        positive: Whether to reject zeros and an empty list. Negative numbers are always rejected.
    """
    items = [item for item in re.split(r"""[\s,()\[\]'"]+""", text) if item]
    is_valid = all(re.fullmatch(_NUMBER, item) and float(item) < 1e12 for item in items)
    if not is_valid or (positive and not (items and all(map(float, items)))):
        raise InputError(f"--{name}={text} is not valid. Pass comma-separated positive numbers.")
    return tuple(map(float, items))


@dataclass(frozen=True)
class Training:
    """The values of the flags that configure Mask R-CNN's optimizer and which layers it trains."""

    init_learning_rate: float
    warmup_learning_rate: float
    warmup_steps: int
    momentum: float
    l2_weight_decay: float
    global_gradient_clip_ratio: float
    finetune_bn: bool
    train_whole_backbone: bool = False
