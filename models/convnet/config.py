"""The default settings of the four small networks, each taken from one SageMaker example."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from harness.models.images.datasets import Layout
from harness.models.manifests import invalid_manifest

MAX_CLASSES = 1 << 16


@dataclass(frozen=True)
class Program:
    """The flag defaults and training conventions of one of the original SageMaker scripts.

    `PROGRAMS` holds one for each value of --network.
    """

    # Values for the flags that the user leaves unset.
    defaults: Mapping[str, Any]
    # The smallest height and width for which the unpadded layers still produce an output.
    min_side: int
    # The input value that stands for white: 1 or 255.
    white: int = 1
    rate_scales_with_ranks: bool = False
    # Whether an epoch counts a last, partial batch.
    keeps_remainder: bool = False
    # If set, the job's length is this many batches over all ranks, unless --epochs is given.
    total_batches: int | None = None


PROGRAMS = {
    "mnist": Program({"batch_size": 512, "keep_checkpoint_max": 11}, 7, keeps_remainder=True),
    "mnist_dropout": Program(
        {"learning_rate": 0.000125, "display_loss_steps": 50},
        min_side=6,
        rate_scales_with_ranks=True,
        total_batches=10000,
    ),
    "cifar10": Program(
        {"weight_decay": 2e-4, "augment": True}, 22, white=255, rate_scales_with_ranks=True
    ),
    "deterministic": Program({"batch_size": 64, "optimizer": "sgd", "momentum": 0.0}, 3),
}


@dataclass(frozen=True)
class ConvnetConfig:
    """Which small network to build, with its number of classes and its input size."""

    network: str
    num_classes: int
    height: int
    width: int
    channels: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "ConvnetConfig":
        """Returns the config that a checkpoint's manifest stores as the dictionary `content`.

        Raises `InputError` if the network is unknown, or a size is missing or out of range.
        """
        network, *sizes = (content.get(field.name) for field in dataclasses.fields(cls))
        if isinstance(network, str) and network in PROGRAMS:
            valid = [size for size in sizes if isinstance(size, int) and 0 < size <= MAX_CLASSES]
            if valid == sizes and min(valid[1:3]) >= PROGRAMS[network].min_side:
                return cls(network, *valid)
        raise invalid_manifest("convnet config")


@dataclass(frozen=True)
class Settings:
    """The network, input formats, optimizer and augmentation that the `model_fn` is built from."""

    config: ConvnetConfig
    # By role: "train", "validation" and "eval".
    layouts: Mapping[str, Layout]
    optimizer: str
    learning_rate: float
    momentum: float
    weight_decay: float
    augment: bool
