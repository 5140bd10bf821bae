"""Compares the outputs of an export with those of the original model, and measures latency."""

import statistics
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.errors import HarnessError
from harness.export.graph.editable import Arrays, Runner
from harness.spec import Aligner

# The largest allowed difference, as a fraction of the largest absolute value in the output.
TOLERANCE = 1e-4

# Outputs smaller than _NEGLIGIBLE count as rounding noise. Values above _HUGE count as infinite.
_NEGLIGIBLE, _HUGE = 1e-6, 1e30
# A class index may change when two scores are close, but only in this fraction of an output.
_MAX_FLIPPED = 0.1
_TIMED_RUNS, _TIMED_SECONDS = 20, 2.0


@dataclass(frozen=True)
class Difference:
    """How much an export's outputs differ from the original model's.

    Each of the error measures is that of the output for which it is worst.
    """

    largest: float
    # The largest absolute difference, divided by the largest absolute value of that output.
    scaled: float
    # The norm of the difference over the norm of the original.
    relative: float
    worst_output: str
    # The fraction of examples that get the same top class, or None without class scores.
    agreement: float | None
    examples: int

    def require_within(self, limit: float, what: str, original: str) -> None:
        """Raises `HarnessError` if the scaled difference is over `limit`, or is NaN.

        Args:
            limit: The largest allowed value of `scaled`.
            what: Names the export in the message, such as "the frozen graph".
            original: Names what the export was compared with.
        """
        if not self.scaled <= limit:
            raise HarnessError(
                f"{what}'s output {self.worst_output} differs by {self.largest:.3g} from that of "
                f"{original}, so no file was written. Evaluate the model to check that it gives "
                "finite, sensible outputs. If it does, try exporting to another --format."
            )


def compare(
    original: Runner,
    other: Runner,
    batches: Iterable[Arrays],
    scores: str | None = None,
    align: Aligner | None = None,
    is_exact: bool = True,
    is_batched: bool = True,
) -> Difference:
    """Runs two models on the same batches, and returns how much their outputs differ.

    Args:
        original: Runs the model that gives the expected outputs.
        other: Runs the model that is being checked.
        batches: The inputs, each a mapping from input name to array.
        scores: The name of the output with class scores, to measure top-class agreement.
        align: Makes the outputs comparable first, for example by pairing up detections.
        is_exact: Whether the models should agree up to rounding. If so, an integer or string output
            counts as well as the float ones, once over a tenth of its elements (and more than one)
            differ.
        is_batched: Whether dimension 0 of the inputs is the batch.
    """
    sums: dict[str, NDArray[Any]] = {}
    peaks: dict[str, NDArray[Any]] = {}
    examples = same = 0
    for batch in batches:
        expected, found = original(batch), other(batch)
        if align:
            expected, found = align(expected, found, is_exact)
        examples += (count := len(next(iter(batch.values()))) if is_batched else 1)
        for name, reference in expected.items():
            both = _gaps(np.asarray(reference), np.asarray(found[name]))
            sums[name] = sums.get(name, 0) + np.array([np.square(x).sum(dtype=float) for x in both])
            peaks[name] = np.maximum(peaks.get(name, 0), [x.max(initial=0) for x in both])
        if scores and np.shape(expected[scores]) == np.shape(found[scores]):
            rows = count if np.size(found[scores]) % count == 0 else 1
            best = (run[scores].reshape(rows, -1).argmax(1) for run in (expected, found))
            same += int(np.equal(*best).sum()) * count // rows
    names = [name for name in peaks if np.asarray(expected[name]).dtype.kind == "f"] or list(peaks)
    # For integers and strings, the two sums count the differing elements and all elements.
    flipped = (
        x for x in peaks if x not in names and sums[x][0] > max(1, _MAX_FLIPPED * sums[x][1])
    )
    names += flipped if is_exact else ()
    scaled = {name: float(peaks[name][0] / max(_NEGLIGIBLE, peaks[name][1])) for name in names}
    return Difference(
        largest=max(float(peaks[name][0]) for name in names),
        scaled=max(scaled.values()),
        relative=max(float(np.sqrt(sums[x][0] / max(sums[x][1], 1e-30))) for x in names),
        worst_output=max(scaled, key=scaled.__getitem__),
        agreement=same / examples if scores else None,
        examples=examples,
    )


def _gaps(reference: NDArray[Any], result: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Returns `abs(result - reference)` and `abs(reference)`, elementwise, for two model outputs.

    For integers and strings, the difference is 1 where they differ and every value counts as 1. A
    NaN or a mismatch of shapes gives an infinite difference. Two huge or infinite values of the
    same sign count as equal.
    """
    if reference.shape != result.shape:
        return np.array(np.inf), np.array(1.0)
    if reference.dtype.kind != "f":
        return np.asarray(reference != result, np.float32), np.ones(reference.shape, np.float32)
    reference = reference.astype(np.float32, copy=False)
    sizes = np.abs(reference)
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = np.abs(result - reference)
        if not np.isfinite(gaps.sum()) or sizes.max(initial=0) > _HUGE:
            is_alike = (sizes > _HUGE) & (result * np.sign(reference) > _HUGE)
            gaps = np.where(is_alike, 0, np.nan_to_num(gaps, nan=np.inf, posinf=np.inf))
            sizes = np.where(sizes <= _HUGE, sizes, 0)
    return gaps, sizes


def in_batches_of(size: int | None, run: Runner) -> Runner:
    """Wraps a model with the fixed batch size `size` so that it accepts any number of examples.

    `run` runs the model on one batch. The returned function splits its examples into batches, pads
    the last with repeated examples, and joins the outputs without that padding. If `size` is None,
    returns `run` unchanged.
    """
    if size is None:
        return run

    def run_any(batch: Arrays) -> Arrays:
        count = len(next(iter(batch.values())))
        rows = np.arange(count + -count % size).reshape(-1, size) % count
        parts = [run({name: value[taken] for name, value in batch.items()}) for taken in rows]
        results = dict(parts[0])
        for name, first in parts[0].items():
            # An output may have several rows per example. An output without a batch dimension keeps
            # the value from the first batch.
            if np.ndim(first) and len(first) % size == 0:
                joined = _joined([part[name] for part in parts])
                results[name] = joined[: count * len(first) // size]
        return results

    return run_any


def _joined(parts: list[NDArray[Any]]) -> NDArray[Any]:
    """Concatenates the outputs of several batches along dimension 0.

    A decoder's outputs differ in length, so shorter ones are padded by repeating their last step.
    """
    largest = np.max([part.shape for part in parts], 0)
    margins = ([(0, 0), *((0, x) for x in (largest - part.shape)[1:])] for part in parts)
    return np.concatenate([np.pad(x, m, "edge") for x, m in zip(parts, margins, strict=True)])


def latency(run: Runner, batch: Mapping[str, NDArray[Any]]) -> float:
    """Returns the median time of `run(batch)` in seconds, not counting two warm-up runs."""
    seconds: list[float] = []
    while len(seconds) < 3 or (len(seconds) < _TIMED_RUNS and sum(seconds[2:]) < _TIMED_SECONDS):
        began = time.perf_counter()
        run(batch)
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds[2:])
