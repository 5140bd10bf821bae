"""Formats a report's numbers as text, for both the terminal and the HTML page."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from harness.logs.clock import PERCENTILES
from harness.logs.text import plain
from harness.report.comparing import Change
from harness.report.contents import Report
from harness.report.summary import Speed, Summary

ABSENT = "-"
LATENCIES = ("mean", *(f"p{level}" for level in PERCENTILES))
SHARES = {
    "compute": "Computing",
    "input_wait": "Input wait",
    "all_reduce": "All-reduce",
    "saving": "Saving",
    "evaluation": "Evaluation",
}


class Section(NamedTuple):
    """A titled group of rows in the report's table."""

    title: str
    # Maps each row's label to its cells, one for each run.
    rows: dict[str, list[str]]


def figure(value: float | None) -> str:
    """Formats a number with four significant digits, or from 1,000 up as an integer like "12,345".

    None gives "-".
    """
    if value is None:
        return ABSENT
    return f"{value:,.0f}" if math.isfinite(value) and 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def percent(share: float | None) -> str:
    """Formats a fraction as a percentage, such as "12.5%". None gives "-"."""
    return ABSENT if share is None else f"{share:.1%}"


def rate(value: float | None, unit: str | None) -> str:
    """Formats a throughput with its unit, such as "57.28 images/s". None gives "-"."""
    return ABSENT if value is None else f"{figure(value)} {plain(unit or 'examples')}/s"


def flops(value: float | None) -> str:
    """Formats FLOPs per second as GFLOP/s or TFLOP/s. None gives "-"."""
    if value is None:
        return ABSENT
    return f"{figure(value / 1e12)} TFLOP/s" if value >= 1e12 else f"{figure(value / 1e9)} GFLOP/s"


def spread(speed: Speed) -> str:
    """Formats the throughput's 10th and 90th percentiles as "LOW to HIGH", or "-" if unknown."""
    low, high = speed.throughput_p10, speed.throughput_p90
    return ABSENT if low is None else f"{figure(low)} to {figure(high)}"


def verdict(change: Change, limit: float) -> str:
    """Returns a sentence on how a run's speed differs from the baseline's, and if that is allowed.

    Args:
        change: The throughputs of the run and of the baseline run, and the slowdown between them.
        limit: The largest allowed slowdown, as a fraction, for the sentence to quote.
    """
    direction = "slower" if change.slowdown > 0 else "faster"
    return (
        f"{plain(change.run)}: {change.stage} is {abs(change.slowdown):.1%} {direction} than the "
        f"baseline ({figure(change.throughput)} against {figure(change.baseline)} a second), "
        f"which is {'over' if change.is_regression else 'within'} the limit of {100 * limit:g}%."
    )


def sections(report: Report) -> list[Section]:
    """Returns the report's table of figures, as titled groups of rows with a cell for each run.

    The groups are "Run", "Training", "Evaluation" and so on. One in which no run has a value is
    left out.
    """
    columns = [dict(_cells(run, report)) for run in report.runs]
    found = []
    for title in columns[0]:
        labels = dict.fromkeys(label for column in columns for label in column[title])
        rows = {label: [column[title].get(label, ABSENT) for column in columns] for label in labels}
        if any(cell != ABSENT for cells in rows.values() for cell in cells):
            found.append(Section(title, rows))
    return found


def flags(report: Report) -> Section:
    """Returns the part of the report's table that lists the flags whose values differ between runs.

    It has a row for each such flag, with each run's value as text.
    """
    rows = {
        plain(name): [_flag(run.parameters, name) for run in report.runs]
        for name in report.differing_flags
    }
    return Section("Flags that differ", rows)


def _flag(parameters: Mapping[str, Any], name: str) -> str:
    if name not in parameters:
        return ABSENT
    value = parameters[name]
    return plain(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _cells(run: Summary, report: Report) -> Iterator[tuple[str, dict[str, str]]]:
    counts = {"Ranks": run.ranks, "Global batch": run.global_batch, "Last step": run.last_step}
    sizes = {label: ABSENT if count is None else f"{count:,}" for label, count in counts.items()}
    yield "Run", {**sizes, "Attempts": str(run.starts), **_losses(run)}
    training = {
        **_speed(run.train, run.unit, "Update"),
        "Model FLOP/s": flops(run.flops_per_second),
        "Device's peak": flops(run.peak_flops_per_second),
        "Share of peak": percent(run.share_of_peak),
    }
    if scaled := report.scaling.get(run.name):
        training["Scaling efficiency"] = f"{scaled.efficiency:.1%} of {plain(scaled.reference)}"
    yield "Training", training
    shares = {label: percent(getattr(run.time_shares, key)) for key, label in SHARES.items()}
    slowest = run.slowest_rank
    lag = f"{slowest.rank}, by {slowest.delay:.1%}" if slowest else ABSENT
    others = {"Cores taken by others": percent(run.other_work)} if run.other_work else {}
    yield "Time in training", {**shares, "Slowest rank": lag, **others}
    yield "Slowest ops", {plain(name): percent(x) for name, x in run.slowest_ops.items()}
    yield "Evaluation", _speed(run.eval, run.unit, "Batch")
    yield "Last scores", {plain(name): figure(value) for name, value in run.scores.items()}


def _losses(run: Summary) -> dict[str, str]:
    found = {"Last loss": figure(run.loss)}
    if run.loss is not None and run.weight_decay_loss:
        found["Of that, weight decay"] = figure(run.weight_decay_loss)
        found["Without weight decay"] = figure(run.loss - run.weight_decay_loss)
    return found


def _speed(speed: Speed, unit: str | None, lap: str) -> dict[str, str]:
    levels = dict.fromkeys([*LATENCIES, *speed.latency_ms])
    return {
        "Throughput": rate(speed.throughput, unit),
        "Spread, p10 to p90": spread(speed),
        **{f"{lap} {plain(x)}, ms": figure(speed.latency_ms.get(x)) for x in levels},
    }
