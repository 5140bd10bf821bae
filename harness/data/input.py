"""Defines `Input`, the data that a model asks for, and `Scorer`, which scores its predictions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.data.discovery import FilePatterns
from harness.data.input_fn import InputFn
from harness.data.schema import Schema

if TYPE_CHECKING:  # NumPy would slow every --help.
    from harness.data.arrays import Arrays

# Maps one record's features, and a seed for stateless random ops, to features of fixed shapes.
Decoder = Callable[[Mapping[str, Any], Any], Mapping[str, Any]]


@dataclass(frozen=True)
class Scorer:
    """Computes metrics that need the `predictions` of all examples at once, such as COCO's mAP.

    Args:
        rows: Converts one batch's predictions to a list of JSON values. It runs on every rank.
        conclude: Computes the metrics from all those values, in the order of the data. It runs on
            rank 0. Its second argument is a directory in which it may write files, or None during
            training and in a benchmark.
        metric_names: The names of the metrics that `conclude` returns.
        draw: Returns a PNG image, given a batch's predictions and an example's index in the batch.
        pictures: How many of rank 0's first examples are drawn for TensorBoard.
    """

    rows: Callable[[Mapping[str, Any]], list[Any]]
    conclude: Callable[[list[Any], Path | None], Mapping[str, float]]
    metric_names: Sequence[str] = ()
    draw: Callable[[Mapping[str, Any], int], bytes] | None = None
    pictures: int = 0


@dataclass(frozen=True)
class Input:
    """The data that a model trains, evaluates or predicts on, and how it is batched.

    Args:
        data: TFRecord files, arrays, or an `input_fn`.
        schema: The features that each record must have.
        batch_size: The number of examples in one rank's micro-batch.
        decode: Maps one record's parsed features, and a seed for stateless random ops, to features
            of fixed shapes. It runs in tf.data on several threads. A record on which it fails
            counts as corrupt.
        scorer: Computes metrics from the predictions of all examples.
        eval_stride: Evaluation uses only every `eval_stride`-th record.
        repeats_first_batch: Whether training repeats its first batch forever, for benchmarks.
        balanced_by: The name of a feature whose sum measures a record's work, such as a token mask.
            If set, training gives the ranks about equal work in each step.
    """

    data: "FilePatterns | Arrays | InputFn"
    schema: Schema
    batch_size: int
    decode: Decoder | None = None
    scorer: Scorer | None = None
    eval_stride: int = 1
    repeats_first_batch: bool = False
    balanced_by: str | None = None
