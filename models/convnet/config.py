"""The four old programs: each one's network and defaults."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from harness.errors import InputError
from harness.models.images.datasets import Layout

MAX_CLASSES = 1 << 16


@dataclass(frozen=True)
class Program:
    """The defaults and habits of one of the old scripts."""

    # Values for the flags that the user leaves unset.
    defaults: Mapping[str, Any]
    # The smallest image that the network's unpadded layers leave something of.
    min_side: int
    # What white is to the network.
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
    """A network's name, and the shape of its data."""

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
        network, *sizes = (content.get(field.name) for field in dataclasses.fields(cls))
        if isinstance(network, str) and network in PROGRAMS:
            valid = [size for size in sizes if isinstance(size, int) and 0 < size <= MAX_CLASSES]
            if valid == sizes and min(valid[1:3]) >= PROGRAMS[network].min_side:
                return cls(network, *valid)
        raise InputError("the checkpoint's manifest does not describe a valid convnet. Restore it.")


@dataclass(frozen=True)
class Settings:
    """The settings that the convnets' `model_fn` is built from."""

    config: ConvnetConfig
    # By role: "train", "validation" and "eval".
    layouts: Mapping[str, Layout]
    optimizer: str
    learning_rate: float
    momentum: float
    weight_decay: float
    augment: bool
