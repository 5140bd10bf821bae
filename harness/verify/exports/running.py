"""Runs both models on the examples, and measures whether each is repeatable and how fast it is."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from harness.errors import InputError
from harness.export import comparison, input_files
from harness.export.graph.editable import Arrays
from harness.verify.exports.feeding import Feed
from harness.verify.exports.judging import Case
from harness.verify.probe.batches import as_array

# No more examples are run once the outputs of both models take this much memory.
MAX_OUTPUT_BYTES = 1 << 29
# The size of the batches, if both models take any. A fault may show only beside other examples.
_BATCH = 4
_REPEATED = 8


@dataclass
class Results:
    """What running both models gave. Each list but `cases` has an entry for each model.

    Attributes:
        cases: All outputs of both models, by name, for each example or indivisible batch.
        examples: The number of examples that were run.
        failure: Why the second model did not run on inputs that the first ran on.
        unsteady: The outputs that changed when the same inputs were run again.
        seconds: The time of one call with the smallest batch that the model takes.
        notes: Sentences about how the models were run.
    """

    cases: list[Case] = field(default_factory=list)
    examples: int = 0
    failure: str = ""
    unsteady: Sequence[set[str]] = ()
    seconds: Sequence[float] = ()
    notes: list[str] = field(default_factory=list)


def run(feed: Feed, examples: Mapping[str, Arrays]) -> Results:
    """Runs both models on `examples`, which are batches of one under their labels."""
    results, used = Results(), 0
    for labels, batch, first in _first_outputs(feed, examples, results.notes):
        try:
            second = feed.run_second(batch)
        except InputError as error:
            if not results.cases:
                raise
            results.failure = f"Only the second model fails on {', '.join(labels)}: {error}"
            break
        results.cases += _split(labels, _arrays(first), _arrays(second))
        results.examples += len(labels)
        used += sum(np.asarray(x).nbytes for x in (*first.values(), *second.values()))
        if used > MAX_OUTPUT_BYTES and results.examples < len(examples):
            results.notes.append(
                f"Only {results.examples} of {len(examples)} examples were run, because their "
                f"outputs fill {MAX_OUTPUT_BYTES >> 20} MB. --output_node_names can leave some out."
            )
            break
    batches = list(examples.values())[: 1 if results.failure else _REPEATED]
    runners = feed.run_first, feed.run_second
    results.unsteady = [{x for b in batches for x in _changed(r(b), r(b))} for r in runners]
    seconds = []
    for side, runner in zip((feed.first, feed.second), runners, strict=True):
        (timings := side.timings if side.timings is not None else []).clear()
        measured = comparison.latency(runner, batches[0])
        seconds.append(statistics.median(timings[2:]) if timings else measured)
    results.seconds = seconds
    return results


def _first_outputs(
    feed: Feed, examples: Mapping[str, Arrays], notes: list[str]
) -> Iterator[tuple[list[str], Arrays, Arrays]]:
    """Yields the labels of each batch's examples, the batch, and the first model's outputs.

    The first example runs alone. So do all, if the first model turns out to take no other batch.
    """
    fixed = [size for side in (feed.first, feed.second) if (size := side.batch_size)]
    size = min(fixed, default=_BATCH) if feed.is_batched else 1
    labels, rows, done = list(examples), list(examples.values()), 0
    while done < len(rows):
        batch = rows[done]
        if size > 1 and done:
            batch = next(input_files.joined(rows[done : done + size], size))
        count = len(next(iter(batch.values()))) if size > 1 else 1
        try:
            outputs = feed.run_first(batch)
        except InputError:
            if count == 1:
                raise
            outputs = None
        # Outputs without a row for each example could not be told apart, or matched as detections.
        if outputs is None or (count > 1 and not fixed and not _has_rows(count, outputs)):
            notes.append("The examples ran one at a time, as the first model needs.")
            size = 1
            continue
        yield labels[done : done + count], batch, outputs
        done += count


def _arrays(outputs: Arrays) -> Arrays:
    return {k: as_array(x) for k, x in outputs.items()}


def _has_rows(count: int, *outputs: Arrays) -> bool:
    return all(np.shape(value)[:1] == (count,) for each in outputs for value in each.values())


def _split(labels: Sequence[str], first: Arrays, second: Arrays) -> list[Case]:
    """Returns a case for each example of a batch, or one for all if an output has no such rows."""
    if len(labels) == 1 or not _has_rows(len(labels), first, second):
        return [Case(", ".join(labels), first, second)]
    return list(map(Case, labels, input_files.rows_of(first), input_files.rows_of(second)))


def _changed(before: Arrays, after: Arrays) -> Iterator[str]:
    """Yields the outputs that differ between two runs by more than threads' rounding explains."""
    for (name, a), b in zip(_arrays(before).items(), _arrays(after).values(), strict=True):
        if a.dtype.kind != "f" or a.shape != b.shape:
            is_same = np.array_equal(a, b)
        else:
            peak = np.abs(a[np.isfinite(a)]).max(initial=0)
            is_same = np.allclose(a, b, 0, comparison.TOLERANCE * peak, equal_nan=True)
        if not is_same:
            yield name
