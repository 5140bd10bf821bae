"""What a model hands to the harness. None of it imports TensorFlow until it is called."""

import importlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from harness.cli.flagset import Flags
from harness.data.discovery import FilePatterns
from harness.data.schema import Schema
from harness.errors import InputError
from harness.reporting.clock import Timing

# (features, labels, mode, params) -> EstimatorSpec, with a StepContext in params["context"].
ModelFn = Callable[..., Any]


@dataclass(frozen=True)
class Input:
    """Records to train or evaluate on. `batch_size` is that of one rank's micro-batch."""

    patterns: FilePatterns
    schema: Schema
    batch_size: int


@dataclass(frozen=True)
class Job:
    """A model's reading of the flags."""

    # Fixed for the life of an output directory.
    config: Mapping[str, Any]
    # What else `Model.serving` needs. It may change between starts.
    serving: Mapping[str, Any]
    model_fn_builder: Callable[[], ModelFn]
    train: Input | None
    eval: Input | None
    train_flops_per_example: float
    # Choices made from the flags, for the log and the manifest.
    facts: Mapping[str, Any] = field(default_factory=dict)
    # What the logs call examples, and DLLogger metadata for the model's own keys.
    unit: str = "examples"
    log_metadata: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    # Closing lines in the original's wording, given "Training" or "Inference".
    timing_lines: Callable[[str, Timing], Sequence[str]] = lambda stage, timing: ()


@dataclass(frozen=True)
class Serving:
    """An inference graph. The first dimension of every input and output is the batch."""

    # Valid inputs for (batch size, NumPy generator). They also give names, types and shapes.
    sample: Callable[[int, Any], Mapping[str, Any]]
    # Named outputs for named input tensors. Weights come from `tf.get_variable`.
    build: Callable[[Mapping[str, Any]], Mapping[str, Any]]


@dataclass(frozen=True)
class Model:
    """`name` is the module under `harness.models` that holds this bundle as `MODEL`."""

    name: str
    # Checks the flags for a number of ranks. It may change the defaults of shared flags.
    plan: Callable[[Flags, int], Job]
    # Takes `Job.config` and `Job.serving`, as the manifest stored them.
    serving: Callable[[Mapping[str, Any], Mapping[str, Any]], Serving]


def find_model(name: str) -> Model:
    if re.fullmatch(r"[a-z]\w*(\.[a-z]\w*)*", name):
        try:
            model = getattr(importlib.import_module(f"harness.models.{name}"), "MODEL", None)
        except ModuleNotFoundError:
            model = None
        if isinstance(model, Model):
            return model
    raise InputError(f"this release has no model named {name!r}. Upgrade harness.")
