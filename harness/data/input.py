"""`Input`: the records that a model asks for, and how its predictions on them are scored."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.data.discovery import FilePatterns
from harness.data.input_fn import InputFn
from harness.data.schema import Schema

if TYPE_CHECKING:  # NumPy would slow every --help.
    from harness.data.arrays import Arrays

# (one record's features, a seed for stateless random ops) -> features of fixed shapes.
Decoder = Callable[[Mapping[str, Any], Any], Mapping[str, Any]]


@dataclass(frozen=True)
class Scorer:
    """Computes the results that need every example's `predictions`, such as COCO's mAP."""

    # On each rank: a batch's predictions to JSON values.
    rows: Callable[[Mapping[str, Any]], list[Any]]
    # On the chief: all rows, in the data's order, to metrics. It may write files in the directory,
    # which is None during training and in a benchmark.
    conclude: Callable[[list[Any], Path | None], Mapping[str, float]]
    metric_names: Sequence[str] = ()
    # A PNG for (a batch's predictions, a row). TensorBoard shows the chief's first `pictures`.
    draw: Callable[[Mapping[str, Any], int], bytes] | None = None
    pictures: int = 0


@dataclass(frozen=True)
class Input:
    """Records to train or evaluate on. `batch_size` is that of one rank's micro-batch."""

    data: "FilePatterns | Arrays | InputFn"
    schema: Schema
    batch_size: int
    # It runs on several threads. A record on which it fails counts as damaged.
    decode: Decoder | None = None
    scorer: Scorer | None = None
    # Evaluation takes every n-th record.
    eval_stride: int = 1
    # For timing: training sees its first batch again and again.
    repeats_first_batch: bool = False
    # A feature whose sum is a record's work. Training then gives the ranks about equal sums.
    balanced_by: str | None = None
