"""Dataclasses that describe checkpoints, so that models can inspect them without TensorFlow."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class CheckpointInfo:
    """The variable names, shapes and saved config of the checkpoint that a job starts from."""

    prefix: str
    shapes: Mapping[str, list[int]]
    # The values of its float scalars.
    scalars: Mapping[str, float]
    # These three are empty if it has no manifest.
    model: str
    config: Mapping[str, Any]
    serving: Mapping[str, Any]
    # The step that the job resumes at. None if it only takes the weights.
    resumed_step: int | None = None


@dataclass(frozen=True)
class HfCheckpoint:
    """The config, weights and tokenizer files of a model in Hugging Face's format."""

    name: str
    # The content of config.json, and that of preprocessor_config.json if there is one.
    config: Mapping[str, Any]
    preprocessor: Mapping[str, Any]
    tensors: Mapping[str, Any]
    # The files of its tokenizer and of `sentence-transformers`, by name.
    files: Mapping[str, Path] = field(default_factory=dict)


@dataclass(frozen=True)
class ConvertedWeights:
    """The weights of an imported model, converted and ready to be written as a checkpoint.

    Attributes:
        config: The architecture as a JSON object, which a training run would give as `Job.config`.
        serving: Further settings of the inference graph, as in `Job.serving`.
        tensors: The weights as NumPy arrays, by this project's variable names.
        assets: The content of each file to store beside them, such as a vocabulary, by file name.
    """

    config: Mapping[str, Any]
    serving: Mapping[str, Any]
    tensors: Mapping[str, Any]
    assets: Mapping[str, bytes] = field(default_factory=dict)
