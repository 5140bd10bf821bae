"""The parameters that the original fixed in its source. Each is a flag here."""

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
        (832, 1344), "Height and width that images are fitted into."
    )
    half_pixel_centers: bool = _flag(
        False, "Resize as the original did on TensorFlow 2, and not on 1."
    )
    augment_input_data: bool = _flag(True, "Mirror half the training images.")
    gt_mask_size: int = _flag(112, "Side of the crop that each true mask is kept as.", high=1024)
    num_classes: int = _flag(91, "Classes, with the background.", 2, label_map.MAX_ID + 1)
    skip_crowd_during_training: bool = _flag(True, "Leave crowds out of training.")
    use_category: bool = _flag(True, "Tell classes apart. Otherwise every object is of class 1.")
    backbone: str = _flag("resnet50", "Default: the checkpoint's, or resnet50.")
    fpn_channels: int = _flag(256, "Channels of the pyramid and of the proposal head.")
    min_level: int = _flag(2, "The pyramid's finest level.", 2, 5)
    max_level: int = _flag(6, "Its coarsest.", 5, 6)
    num_scales: int = _flag(1, "Anchor sizes an octave.", high=8)
    anchor_scale: float = _flag(8.0, "An anchor's side, in strides.", 1e-3, 1e3)
    aspect_ratios: tuple[float, ...] = _flag(
        (1.0, 1.0, 1.4, 0.7, 0.7, 1.4), "Pairs of factors on width and height."
    )
    rpn_positive_overlap: float = _flag(0.7, "An anchor with this overlap is an object.", 1e-3, 1)
    rpn_negative_overlap: float = _flag(0.3, "One with less than this is background.", 1e-3, 1)
    rpn_batch_size_per_im: int = _flag(256, "Anchors of an image that are scored in the loss.")
    rpn_fg_fraction: float = _share(0.5, "The most of those that are objects.")
    rpn_min_size: float = _flag(0.0, "The shortest side of a proposal.")
    train_rpn_pre_nms_topn: int = _flag(
        2000, "Proposals of a level before suppression, in training."
    )
    train_rpn_post_nms_topn: int = _flag(1000, "Proposals of an image after it.")
    train_rpn_nms_threshold: float = _share(0.7, "The overlap above which one is suppressed.")
    test_rpn_pre_nms_topn: int = _flag(1000, "The first of those three, outside training.")
    test_rpn_post_nms_topn: int = _flag(1000, "The second.")
    test_rpn_nms_thresh: float = _share(0.7, "The third.")
    use_batched_nms: bool = _flag(False, "Suppress among all candidates, and not only the best.")
    batch_size_per_im: int = _flag(512, "Regions of an image that the box head trains on.")
    fg_fraction: float = _flag(0.25, "The most of those that are objects.", 1e-3, 1)
    fg_thresh: float = _share(0.5, "A region with more overlap than this is an object.")
    bg_thresh_hi: float = _share(0.5, "One with less than this is background,")
    bg_thresh_lo: float = _share(0.0, "if it has at least this.")
    fast_rcnn_mlp_head_dim: int = _flag(1024, "Width of the box head.")
    bbox_reg_weights: tuple[float, ...] = _flag(
        (10.0, 10.0, 5.0, 5.0), "Scales of the box head's code."
    )
    test_detections_per_image: int = _flag(100, "Detections of an image.")
    test_nms: float = _share(0.5, "The overlap above which one is suppressed.")
    include_mask: bool = _flag(True, "Have a mask head.")
    mask_channels: int = _flag(256, "Its channels.")
    mrcnn_resolution: int = _flag(28, "Side of its masks. It must be even.", 2, 256)
    rpn_box_loss_weight: float = _flag(1.0, "Weight of the proposals' box loss.")
    fast_rcnn_box_loss_weight: float = _flag(1.0, "Weight of the box head's.")
    mrcnn_weight_loss_mask: float = _flag(1.0, "Weight of the mask loss.")

    @classmethod
    def resolve(cls, flags: Flags, inherited: Any = None) -> "Params":
        """A flag that is not given keeps the value that the checkpoint was trained with."""
        names = (field.name for field in dataclasses.fields(cls))
        given = {name: flags[name].value for name in names if flags[name].present}
        return cls.checked({**(inherited if isinstance(inherited, Mapping) else {}), **given})

    @classmethod
    def checked(cls, content: Mapping[str, Any]) -> "Params":
        values = {}
        for field in dataclasses.fields(cls):
            value = content.get(field.name, field.default)
            if isinstance(field.default, tuple):
                value = _numbers(field.name, value)
            elif type(value) is not type(field.default):
                raise InputError(
                    f"the checkpoint's manifest has no valid {field.name}. Restore it."
                )
            values[field.name] = value
        params = cls(**values)
        params._check()
        return params

    def _check(self) -> None:
        is_sized = len(self.image_size) == 2 and all(
            32 <= x <= MAX_SIDE and x % 1 == 0 for x in self.image_size
        )
        for name, is_valid, wanted in (
            ("image_size", is_sized, f"a height and a width from 32 to {MAX_SIDE}"),
            ("aspect_ratios", len(self.aspect_ratios) % 2 == 0, "pairs of numbers"),
            ("bbox_reg_weights", len(self.bbox_reg_weights) == 4, "four numbers"),
            ("mrcnn_resolution", self.mrcnn_resolution % 2 == 0, "an even number"),
            (
                "rpn_negative_overlap",
                self.rpn_negative_overlap <= self.rpn_positive_overlap,
                "less",
            ),
            ("fg_fraction", self.most_foreground >= 1, "enough for one region"),
            (
                "batch_size_per_im",
                self.batch_size_per_im <= self.train_rpn_post_nms_topn + MAX_OBJECTS,
                "fewer than there are proposals",
            ),
        ):
            if not is_valid:
                raise InputError(f"--{name} is not valid. Give {wanted}.")

    def to_json(self) -> dict[str, Any]:
        return {
            key: list(x) if isinstance(x, tuple) else x
            for key, x in dataclasses.asdict(self).items()
        }

    @property
    def most_foreground(self) -> int:
        return int(self.batch_size_per_im * self.fg_fraction)

    @property
    def levels(self) -> range:
        return range(self.min_level, self.max_level + 1)

    @property
    def padded_size(self) -> tuple[int, int]:
        height, width = (
            math.ceil(side / 2**self.max_level) << self.max_level for side in self.image_size
        )
        return height, width

    @functools.cached_property
    def anchors(self) -> dict[int, Any]:
        """By level, in pixels."""
        pairs = np.reshape(self.aspect_ratios, (-1, 2))[:, ::-1]
        shapes = np.concatenate(
            [pairs * 2 ** (step / self.num_scales) for step in range(self.num_scales)]
        )
        return {
            x: anchors.tile(self.padded_size, x, shapes * self.anchor_scale * 2**x)
            for x in self.levels
        }


def define_flags(flags: FlagSet) -> None:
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


def numbers(name: str, text: str) -> tuple[float, ...]:
    """A list, with or without the brackets and quotes that Python and YAML write."""
    items = [item for item in re.split(r"""[\s,()\[\]'"]+""", text) if item]
    if not all(re.fullmatch(_NUMBER, item) and float(item) < 1e12 for item in items):
        raise InputError(f"--{name}={text} is not valid. Give a comma list of positive numbers.")
    return tuple(map(float, items))


def _numbers(name: str, value: Any) -> tuple[float, ...]:
    found = numbers(name, str(value))
    if not (found and all(found)):
        raise InputError(f"--{name}={value} is not valid. Give a comma list of positive numbers.")
    return found


@dataclass(frozen=True)
class Training:
    """The flags of Mask R-CNN's optimizer."""

    init_learning_rate: float
    warmup_learning_rate: float
    warmup_steps: int
    momentum: float
    l2_weight_decay: float
    global_gradient_clip_ratio: float
    finetune_bn: bool
    train_whole_backbone: bool = False
