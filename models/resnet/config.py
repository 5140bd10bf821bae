"""Which network a ResNet checkpoint holds, and what function its weights compute."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from harness.checkpoints.info import CheckpointInfo
from harness.errors import InputError
from harness.models.images.datasets import Layout

MODEL_NAME = "resnet.classifier"
MAX_CLASSES = 1 << 20
MAX_IMAGE_SIZE = 4096
# The root scope of NVIDIA's first generation, which also numbers its blocks from 1.
FIRST_GENERATION = "resnet50_v1.5"

_DECAY_EPOCHS = (30, 60, 80, 90)
# The features of a record in ImageNet's layout.
IMAGE, LABEL = "image/encoded", "image/class/label"

BOX_EDGES = tuple(f"image/object/bbox/{edge}" for edge in ("ymin", "xmin", "ymax", "xmax"))

# How a `model_fn` gets pixels from its features.
Form = Layout | Literal["synthetic", "decoded"]


@dataclass(frozen=True)
class Architecture:
    """The depth and widths of one member of the family."""

    blocks: tuple[int, ...]
    bottleneck: bool = True
    # The inner and output widths of the first stage. Each stage doubles them.
    width: int = 64
    output_width: int = 256
    groups: int = 1
    squeeze_ratio: int | None = None
    # A 3x3 stem that keeps the size, for images of about 32 pixels.
    small: bool = False


ARCHITECTURES = {
    "resnet18": Architecture((2, 2, 2, 2), bottleneck=False, output_width=64),
    "resnet20": Architecture((3, 3, 3), bottleneck=False, width=16, output_width=16, small=True),
    "resnet34": Architecture((3, 4, 6, 3), bottleneck=False, output_width=64),
    "resnet50": Architecture((3, 4, 6, 3)),
    "resnet101": Architecture((3, 4, 23, 3)),
    "resnet152": Architecture((3, 8, 36, 3)),
    "resnext101-32x4d": Architecture((3, 4, 23, 3), width=128, groups=32),
    "se-resnext101-32x4d": Architecture((3, 4, 23, 3), width=128, groups=32, squeeze_ratio=16),
}


@dataclass(frozen=True)
class ResNetConfig:
    """An architecture, with the paddings and normalisation that its weights were trained with."""

    arch: str
    num_classes: int
    scope: str
    conv_padding: Literal["SAME", "SYMMETRIC"] = "SAME"
    pool_padding: Literal["SAME", "SYMMETRIC"] = "SAME"
    # Of RGB values from 0 to 255. NVIDIA's blue deviation has always been 57.385, not 57.375.
    mean: tuple[float, ...] = (123.68, 116.28, 103.53)
    std: tuple[float, ...] = (58.395, 57.120, 57.385)
    # TensorFlow 1.15 raised NVIDIA's 1e-5 to this.
    norm_epsilon: float = 1.001e-5

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.arch]

    @property
    def head(self) -> str:
        return f"{self.scope}/output/dense"

    def block(self, stage: int, number: int) -> str:
        """The scope of a block, for indices from 0."""
        first = int(self.scope == FIRST_GENERATION)
        kind = "btlnck" if self.architecture.bottleneck else "basic"
        return f"{self.scope}/{kind}_block_{stage + first}_{number + first}"

    def unit(self, block: str, number: int) -> str:
        """The scope of a block's convolution and its norm, for a number from 1."""
        return f"{block}/{'bottleneck' if self.architecture.bottleneck else 'conv'}_{number}"

    def kernel(self, unit: str, grouped: bool) -> str:
        leaf = f"{unit.rpartition('/')[2]}group_filter" if grouped else "conv2d/kernel"
        return f"{unit}/{leaf}"

    def to_json(self) -> dict[str, Any]:
        return {**dataclasses.asdict(self), "mean": list(self.mean), "std": list(self.std)}

    @classmethod
    def fresh(cls, arch: str) -> "ResNetConfig":
        return cls(arch, 10 if ARCHITECTURES[arch].small else 1001, scope=arch)

    @classmethod
    def from_json(cls, content: Mapping[str, Any], where: str) -> "ResNetConfig":
        try:
            config = cls(**{**content, **{key: tuple(content[key]) for key in ("mean", "std")}})
            if config._is_valid():
                return config
        except (TypeError, KeyError):
            pass
        raise InputError(f"{where} does not describe a valid ResNet. Restore or correct it.")

    @classmethod
    def of_checkpoint(cls, found: CheckpointInfo, dali: bool = False) -> "ResNetConfig | None":
        """From its manifest, or else from its names. `dali` matters to the first generation."""
        if found.model == MODEL_NAME:
            return cls.from_json(found.config, f"the manifest of {found.prefix}")
        for scope in (*ARCHITECTURES, FIRST_GENERATION):
            if shape := found.shapes.get(f"{scope}/output/dense/bias"):
                if scope != FIRST_GENERATION:
                    return cls(scope, shape[0], scope)
                mean = (121.0, 115.0, 100.0) if dali else (123.68, 116.78, 103.94)
                std = (70.0, 68.0, 71.0) if dali else (255.0, 255.0, 255.0)
                return cls("resnet50", shape[0], scope, "SYMMETRIC", "SAME", mean, std)
        return None

    def _is_valid(self) -> bool:
        return (
            self.arch in ARCHITECTURES
            and self.scope in (self.arch, FIRST_GENERATION)
            and isinstance(self.num_classes, int)
            and 0 < self.num_classes <= MAX_CLASSES
            and {self.conv_padding, self.pool_padding} <= {"SAME", "SYMMETRIC"}
            and len(self.mean) == len(self.std) == 3
            and all(map(math.isfinite, self.mean))
            and all(0 < value < math.inf for value in (*self.std, self.norm_epsilon))
        )


@dataclass(frozen=True)
class ServingConfig:
    """A network's image size, layouts and quantizers, which may change while its weights stay."""

    image_size: int
    use_final_conv: bool = False
    # Whether it was trained on whole images, not on crops.
    whole_images: bool = False
    quantize: bool = False
    symmetric: bool = False
    use_qdq: bool = False
    quantize_logits: bool = True
    # Of the frozen graph alone.
    input_format: str = "NCHW"
    compute_format: str = "NCHW"

    @classmethod
    def from_json(cls, content: Mapping[str, Any], where: str) -> "ServingConfig":
        known = {field.name: field.type for field in dataclasses.fields(cls)}
        given = {name: value for name, value in content.items() if name in known}
        is_typed = all(type(value) is known[name] for name, value in given.items())
        if not is_typed or not 0 < given.get("image_size", 0) <= MAX_IMAGE_SIZE:
            raise InputError(f"{where} has no valid 'serving' settings. Restore or correct it.")
        return cls(**given)


@dataclass(frozen=True)
class Schedule:
    """A job's learning-rate schedule, in steps."""

    kind: str = "step"
    steps_per_epoch: int = 1
    peak_rate: float = 0.0
    warmup_steps: int = 0
    decay_steps: int = 1
    counts_epochs: bool = False

    @property
    def boundaries(self) -> tuple[int, ...]:
        return tuple(self.steps_per_epoch * epoch for epoch in _DECAY_EPOCHS)


@dataclass(frozen=True)
class Settings:
    """The settings that ResNet's `model_fn` is built from. From `batch_size` on, each is a flag."""

    config: ResNetConfig
    serving_config: ServingConfig
    schedule: Schedule
    train_form: Form | None
    eval_form: Form | None
    batch_size: int
    data_format: str
    weight_init: str
    quant_delay: int
    augment: bool
    crop_padding: int
    label_smoothing: float
    mixup: float
    optimizer: str
    momentum: float
    weight_decay: float
    single_l2_loss_op: bool
    head_stddev: float | None = None
    freeze_backbone: bool = False
