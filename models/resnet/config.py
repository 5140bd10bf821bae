"""The ResNet architectures, and the settings that a ResNet checkpoint and job are built from."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from harness.checkpoints.info import CheckpointInfo
from harness.models.images.datasets import Layout
from harness.models.manifests import MANIFEST, invalid_manifest

MODEL_NAME = "resnet.classifier"
MAX_CLASSES = 1 << 20
MAX_IMAGE_SIZE = 4096
# The root variable scope in NVIDIA's earliest checkpoints, which also number their blocks from 1.
FIRST_GENERATION = "resnet50_v1.5"

_DECAY_EPOCHS = (30, 60, 80, 90)
# The features of a record in ImageNet's layout.
IMAGE, LABEL = "image/encoded", "image/class/label"

BOX_EDGES = tuple(f"image/object/bbox/{edge}" for edge in ("ymin", "xmin", "ymax", "xmax"))

# How images reach the `model_fn`: as raw pixels in a `Layout`, generated in the graph, or already
# decoded by tf.data.
Form = Layout | Literal["synthetic", "decoded"]


@dataclass(frozen=True)
class Architecture:
    """The number of blocks in each stage, and the channel widths, of one ResNet variant."""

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
    """A ResNet's architecture, and the padding and input normalisation that its weights expect."""

    arch: str
    num_classes: int
    scope: str
    conv_padding: Literal["SAME", "SYMMETRIC"] = "SAME"
    pool_padding: Literal["SAME", "SYMMETRIC"] = "SAME"
    # For RGB values from 0 to 255. NVIDIA's code has a blue deviation of 57.385, not the usual
    # 57.375.
    mean: tuple[float, ...] = (123.68, 116.28, 103.53)
    std: tuple[float, ...] = (58.395, 57.120, 57.385)
    # NVIDIA's code asks for 1e-5, which TensorFlow 1.15's fused batch norm raised to this.
    norm_epsilon: float = 1.001e-5

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.arch]

    @property
    def head(self) -> str:
        """The variable scope of the classification layer."""
        return f"{self.scope}/output/dense"

    def block(self, stage: int, number: int) -> str:
        """Returns the variable scope of the `number`-th residual block of a stage.

        `stage` and `number` both count from 0.
        """
        first = int(self.scope == FIRST_GENERATION)
        kind = "btlnck" if self.architecture.bottleneck else "basic"
        return f"{self.scope}/{kind}_block_{stage + first}_{number + first}"

    def unit(self, block: str, number: int) -> str:
        """Returns the variable scope of one convolution and its batch norm in a residual block.

        `block` is the block's scope, and `number` is the convolution's position in it, from 1.
        """
        return f"{block}/{'bottleneck' if self.architecture.bottleneck else 'conv'}_{number}"

    def kernel(self, unit: str, grouped: bool) -> str:
        """Returns the name of the kernel variable of the convolution in the scope `unit`.

        NVIDIA's code names the kernel differently if the convolution is `grouped`, as in ResNeXt.
        """
        leaf = f"{unit.rpartition('/')[2]}group_filter" if grouped else "conv2d/kernel"
        return f"{unit}/{leaf}"

    def to_json(self) -> dict[str, Any]:
        """Returns the config as a dictionary, to be stored in a checkpoint's manifest."""
        return {**dataclasses.asdict(self), "mean": list(self.mean), "std": list(self.std)}

    @classmethod
    def fresh(cls, arch: str) -> "ResNetConfig":
        """Returns the default config for training the architecture `arch` from random weights."""
        return cls(arch, 10 if ARCHITECTURES[arch].small else 1001, scope=arch)

    @classmethod
    def from_json(cls, content: Mapping[str, Any], where: str = MANIFEST) -> "ResNetConfig":
        """Returns the config for a dictionary from `to_json`, or raises `InputError` if invalid.

        `where` names the dictionary's source in the error message.
        """
        try:
            config = cls(**{**content, **{key: tuple(content[key]) for key in ("mean", "std")}})
            if config._is_valid():
                return config
        except (TypeError, KeyError):
            pass
        raise invalid_manifest("ResNet config", where)

    @classmethod
    def of_checkpoint(cls, found: CheckpointInfo, dali: bool = False) -> "ResNetConfig | None":
        """Returns the config of a checkpoint, or None if it does not hold a ResNet classifier.

        Args:
            found: The checkpoint. Without a manifest, its variable names give the architecture.
            dali: Whether it was trained on DALI's input pipeline. This changes the normalisation of
                NVIDIA's earliest (`resnet50_v1.5`) checkpoints only.
        """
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
    """A ResNet's settings besides its architecture: image size, data formats and quantization.

    Training and export both use them. A checkpoint's manifest stores them as its `serving` section,
    and unlike a `ResNetConfig`, they may change when a run resumes.
    """

    image_size: int
    use_final_conv: bool = False
    # Whether it was trained on whole images, not on crops.
    whole_images: bool = False
    quantize: bool = False
    symmetric: bool = False
    use_qdq: bool = False
    quantize_logits: bool = True
    # These two apply only to the frozen graph.
    input_format: str = "NCHW"
    compute_format: str = "NCHW"

    @classmethod
    def from_json(cls, content: Mapping[str, Any], where: str = MANIFEST) -> "ServingConfig":
        """Returns the settings in `content`, the `serving` section of a checkpoint's manifest.

        Unknown keys are ignored. Invalid values raise `InputError`, which names the source `where`.
        """
        known = {field.name: field.type for field in dataclasses.fields(cls)}
        given = {name: value for name, value in content.items() if name in known}
        is_typed = all(type(value) is known[name] for name, value in given.items())
        if not is_typed or not 0 < given.get("image_size", 0) <= MAX_IMAGE_SIZE:
            raise invalid_manifest("'serving' settings", where)
        return cls(**given)


@dataclass(frozen=True)
class Schedule:
    """The learning-rate schedule of a ResNet job, with all lengths in steps."""

    kind: str = "step"
    steps_per_epoch: int = 1
    peak_rate: float = 0.0
    warmup_steps: int = 0
    decay_steps: int = 1
    counts_epochs: bool = False

    @property
    def boundaries(self) -> tuple[int, ...]:
        """The steps after which the "step" schedule divides the learning rate by 10."""
        return tuple(self.steps_per_epoch * epoch for epoch in _DECAY_EPOCHS)


@dataclass(frozen=True)
class Settings:
    """The settings that ResNet's `model_fn` is built from.

    `train_form` and `eval_form` say how the images reach the `model_fn`, and are None if there is
    no such data. The fields from `batch_size` on come from the flags of the same names.
    """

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
