"""Compares an export with its original, and times it."""

import statistics
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from harness.bundle import Aligner
from harness.errors import HarnessError
from harness.export.graph import Arrays, Runner

# Of the largest value in an output, or of 1 if that is smaller.
TOLERANCE = 1e-4

_TIMED_RUNS, _TIMED_SECONDS = 20, 2.0


@dataclass(frozen=True)
class Difference:
    """Of the float output that is worst by each measure."""

    largest: float
    # Relative to the largest value, or to 1 if that is smaller.
    scaled: float
    # The norm of the difference over the norm of the original.
    relative: float
    worst_output: str
    # The share of examples with the same highest class score, if the model has those.
    agreement: float | None
    examples: int

    def require_within(self, limit: float, what: str) -> None:
        if not self.scaled <= limit:
            raise HarnessError(
                f"{what}'s {self.worst_output} differs from the checkpoint's by "
                f"{self.largest:.3g}, so no file was written. Evaluate the checkpoint to see "
                "whether it is sound."
            )


def compare(
    original: Runner,
    other: Runner,
    batches: Iterable[Arrays],
    scores: str | None = None,
    align: Aligner | None = None,
    is_exact: bool = True,
) -> Difference:
    sums: dict[str, np.ndarray] = {}
    peaks: dict[str, np.ndarray] = {}
    examples = same = 0
    for batch in batches:
        expected, found = original(batch), other(batch)
        if align:
            expected, found = align(expected, found, is_exact)
        count = len(next(iter(batch.values())))
        examples += count
        for name, reference in expected.items():
            reference, result = np.asarray(reference), np.asarray(found[name])
            if reference.dtype.kind in "OSU":
                reference, result = np.zeros(1), np.array([not np.array_equal(reference, result)])
            reference = reference.astype(np.float32, copy=False)
            gap = result - reference if result.shape == reference.shape else np.float32("inf")
            gap = np.nan_to_num(np.abs(gap), nan=np.inf, posinf=np.inf)
            both = (gap, np.abs(reference))
            sums[name] = sums.get(name, 0) + np.array([np.square(x).sum(dtype=float) for x in both])
            peaks[name] = np.maximum(peaks.get(name, 0), [x.max(initial=0) for x in both])
        if scores:
            best = (side[scores].reshape(count, -1).argmax(1) for side in (expected, found))
            same += int(np.equal(*best).sum())
    # An index that flips between two close scores says little, unless there is nothing else.
    names = [name for name in peaks if np.asarray(expected[name]).dtype.kind == "f"] or list(peaks)
    scaled = {name: float(peaks[name][0] / max(1, peaks[name][1])) for name in names}
    return Difference(
        largest=max(float(peaks[name][0]) for name in names),
        scaled=max(scaled.values()),
        relative=max(float(np.sqrt(sums[x][0] / max(sums[x][1], 1e-30))) for x in names),
        worst_output=max(scaled, key=scaled.__getitem__),
        agreement=same / examples if scores else None,
        examples=examples,
    )


def in_batches_of(size: int | None, run: Runner) -> Runner:
    """Lets a graph with a fixed batch take any number of examples."""
    if size is None:
        return run

    def run_any(batch: Arrays) -> Arrays:
        count = len(next(iter(batch.values())))
        rows = np.arange(count + -count % size).reshape(-1, size) % count
        parts = [run({name: value[taken] for name, value in batch.items()}) for taken in rows]
        results = dict(parts[0])
        for name, first in parts[0].items():
            # An output may have several rows an example. One with none stays the first batch's.
            if np.ndim(first) and len(first) % size == 0:
                joined = np.concatenate([part[name] for part in parts])
                results[name] = joined[: count * len(first) // size]
        return results

    return run_any


def latency(run: Runner, batch: Mapping[str, np.ndarray]) -> float:
    """The median seconds of a run, after two to warm up."""
    seconds: list[float] = []
    while len(seconds) < 3 or (len(seconds) < _TIMED_RUNS and sum(seconds[2:]) < _TIMED_SECONDS):
        began = time.perf_counter()
        run(batch)
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds[2:])
