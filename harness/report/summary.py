"""Computes one run's throughput, latency, time breakdown and last results from its log."""

import itertools
import logging
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.logs import trace
from harness.logs.clock import latency_figures, percentiles
from harness.logs.style import LogStyle
from harness.report.history import Attempt, History, Point, Stage, finite, positive, whole_number

log = logging.getLogger(__name__)

_OPS_SHOWN = 5


@dataclass(frozen=True)
class Speed:
    """The throughput and latency of training or evaluation. A figure that is unknown is None.

    Throughput is in examples per second, summed over all ranks. `latency_ms` maps statistics such
    as "mean" and "p90" to the time of one training step or evaluation batch.
    """

    throughput: float | None = None
    # The 10th and 90th percentiles of the logged rates.
    throughput_p10: float | None = None
    throughput_p90: float | None = None
    latency_ms: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Shares:
    """The fraction of training time spent on each activity, averaged over the ranks."""

    compute: float | None = None
    input_wait: float | None = None
    all_reduce: float | None = None
    saving: float | None = None
    evaluation: float | None = None


@dataclass(frozen=True)
class SlowestRank:
    """The rank that the others waited for, identified as the one that waited least in all-reduces.

    Attributes:
        rank: Its rank number.
        delay: The fraction of the time that the other ranks spent waiting for it (their median).
        input_wait: The fraction of the time that it spent waiting for input.
    """

    rank: int
    delay: float
    input_wait: float


@dataclass(frozen=True)
class Summary:
    """The figures that a report shows for one run. A figure that the log does not hold is None.

    The field names are the keys of the report's JSON, which docs/reference/formats.md describes.
    `starts` is the number of attempts, that is, of times that the run was launched.
    """

    name: str
    log: str
    unit: str | None
    ranks: int | None
    global_batch: int | None
    last_step: int | None
    starts: int
    loss: float | None
    train: Speed
    eval: Speed
    time_shares: Shares
    slowest_rank: SlowestRank | None
    flops_per_second: float | None
    peak_flops_per_second: float | None
    share_of_peak: float | None
    scores: Mapping[str, float]
    parameters: Mapping[str, Any]
    notes: Sequence[str]
    # The part of `loss` that is weight decay.
    weight_decay_loss: float | None = None
    # The share of the cores that other programs took during training.
    other_work: float | None = None
    # Each of the slowest ops' fraction of the time, in the newest trace of --profile_steps.
    slowest_ops: Mapping[str, float] = field(default_factory=dict)


def summarise(name: str, history: History) -> Summary:
    """Computes a run's throughput, time breakdown and last results from its parsed log, `history`.

    `name` is what the report calls the run. If the run was launched several times, speed and flags
    come from the last launch that timed any training, since settings may have changed in between.
    """
    trained = [attempt for attempt in history.attempts if attempt.trains]
    attempt = next((x for x in reversed(trained) if _training_speed(x).throughput), None)
    attempt = attempt or (trained or history.attempts)[-1]
    evaluated = [x.eval for x in history.attempts if x.eval != Stage() or not x.trains]
    timing, train = attempt.train.timing, _training_speed(attempt)
    flops, peak = _quotient(timing, "flops"), positive(timing.get("peak_flops_per_second"))
    shares, slowest = _shares(timing) or (Shares(input_wait=_logged_input_wait(attempt)), None)
    last = next((point for point in reversed(history.points) if point.loss is not None), None)
    steps = [x.step for x in history.points[-1:]] + [
        whole_number(x.train.timing.get("step")) for x in trained[-1:]
    ]
    return Summary(
        name=name,
        log=str(history.path),
        unit=history.unit,
        ranks=whole_number(attempt.parameters.get("ranks")) or None,
        global_batch=_global_batch(attempt),
        last_step=max(filter(None, steps), default=None),
        starts=len(history.attempts),
        loss=last.loss if last else history.closing_loss,
        train=train,
        eval=_speed(evaluated[-1], evaluated[-1].warm_rates) if evaluated else Speed(),
        time_shares=shares,
        slowest_rank=slowest,
        flops_per_second=flops,
        peak_flops_per_second=peak,
        share_of_peak=flops / peak if flops and peak else None,
        scores={key: value for scores in history.scores for key, value in scores.values.items()},
        parameters=attempt.parameters,
        notes=_notes(history, attempt, trained, train),
        weight_decay_loss=last.weight_decay if last else None,
        other_work=finite(timing.get("other_work")),
        slowest_ops=_slowest_ops(history),
    )


def _slowest_ops(history: History) -> dict[str, float]:
    """Returns the five slowest ops in a run's newest profiler trace, with their fractions of time.

    `history` is the run's parsed log. The trace is read from the log's directory, or else from the
    run's output directory. The dict is empty if there is no readable trace, or if the log does not
    show --profile_steps, since the directory may hold traces of an older run.
    """
    asking = [x.parameters for x in history.attempts if x.parameters.get("profile_steps")]
    folders = [history.path.parent, *(Path(str(x.get("output_dir"))) for x in asking[-1:])]
    for folder in folders if asking else ():
        if found := list(folder.glob("trace-*-*.json")):
            try:
                spans = trace.read(max(found, key=lambda path: path.stat().st_mtime))
                return dict(trace.slowest(spans, _OPS_SHOWN))
            except InputError as error:
                log.warning("%s The report leaves out this profiler trace.", error)
    return {}


def _global_batch(attempt: Attempt) -> int | None:
    return whole_number(attempt.parameters.get("global_batch")) or None


def _warm_intervals(attempt: Attempt) -> list[tuple[int, float, Point]]:
    """Returns the intervals between a training log's throughput records, after the warm-up steps.

    `attempt` holds the records of one launch of a run. Each interval is a tuple of its number of
    steps, its throughput, and the record at its end.
    """
    timed = [point for point in attempt.points if point.rate]
    warm_up = whole_number(attempt.train.timing.get("warm_up_updates"))
    warm_up = LogStyle.warm_up_updates if warm_up is None else warm_up
    warm_from = (attempt.first_step or 0) + warm_up
    return [
        (point.step - before.step, point.rate, point)
        for before, point in itertools.pairwise(timed)
        if before.step >= warm_from and point.rate
    ]


def _training_speed(attempt: Attempt) -> Speed:
    stage = attempt.train
    if attempt.times_training and stage.warm_rates:
        return _speed(stage, stage.warm_rates)
    intervals = _warm_intervals(attempt)
    rates, updates = [rate for _, rate, _ in intervals], [count for count, _, _ in intervals]
    # Step latencies can be recovered only if every record covers exactly one step.
    batch = _global_batch(attempt)
    seconds = [batch / rate for rate in rates] if batch and set(updates) == {1} else []
    return _speed(stage, rates or stage.warm_rates, updates or None, seconds)


def _speed(
    stage: Stage,
    rates: Sequence[float],
    weights: Sequence[int] | None = None,
    seconds: Sequence[float] = (),
) -> Speed:
    logged = statistics.harmonic_mean(rates, weights) if rates else None
    low, high = percentiles(rates, (10, 90)) if len(rates) > 1 else (None, None)
    stated = stage.timing.get("latency_ms")
    latencies = {**(stated if isinstance(stated, dict) else {}), **stage.latency_ms}
    latencies = {key: x for key, value in latencies.items() if (x := positive(value))}
    return Speed(
        stage.closing_rate or logged or _quotient(stage.timing, "examples"),
        low,
        high,
        latencies or (latency_figures(seconds) if seconds else {}),
    )


def _quotient(timing: Mapping[str, Any], key: str) -> float | None:
    amount, seconds = positive(timing.get(key)), positive(timing.get("seconds"))
    return amount / seconds if amount and seconds else None


def _shares(timing: Mapping[str, Any]) -> tuple[Shares, SlowestRank | None] | None:
    seconds = positive(timing.get("seconds"))
    waits, reduces = (_durations(timing.get(key)) for key in ("input_wait", "all_reduce"))
    pauses = _durations([timing.get("saving"), timing.get("evaluation")])
    if not (seconds and waits and pauses) or len(waits) != len(reduces):
        return None
    whole = seconds + sum(pauses)
    lost = [x / whole for x in (statistics.fmean(waits), statistics.fmean(reduces), *pauses)]
    shares = Shares(max(0.0, 1 - sum(lost)), *lost)
    if len(reduces) == 1:
        return shares, None
    least, *others = sorted(reduces)
    rank = reduces.index(least)
    delay = statistics.median(others) - least
    return shares, SlowestRank(rank, delay / whole, waits[rank] / whole)


def _durations(values: Any) -> list[float]:
    """Returns a logged list of seconds as floats, or an empty list if any of them is invalid."""
    found = [finite(value) for value in values] if isinstance(values, list) else []
    valid = [x for x in found if x is not None and 0 <= x < 1e30]
    return valid if len(valid) == len(found) else []


def _logged_input_wait(attempt: Attempt) -> float | None:
    """Returns the fraction of training time spent waiting for input, or None if it is unknown.

    It is computed from the step records of `attempt`, one launch of a run, after the warm-up. It is
    the fallback for a log that has no TIMING record to say where the time went.
    """
    intervals, batch = _warm_intervals(attempt), _global_batch(attempt)
    waits = _durations([point.input_wait for _, _, point in intervals])
    if not (batch and waits):
        return None
    waited = sum(count * wait for (count, _, _), wait in zip(intervals, waits, strict=True))
    return waited / sum(count * batch / rate for count, rate, _ in intervals)


def _notes(history: History, attempt: Attempt, trained: list[Attempt], train: Speed) -> list[str]:
    notes = []
    if history.superseded:
        notes.append(
            f"{history.superseded} earlier attempt(s) are left out: training restarted from step 0."
        )
    if trained and attempt is not trained[-1]:
        notes.append("The last attempt timed no steps, so the speed is that of an earlier one.")
    if train.throughput and not attempt.train.closing_rate:
        notes.append("The log has no final throughput: the run is still going, or it was killed.")
    diverged = (x.step for x in history.points if x.loss is not None and finite(x.loss) is None)
    if (step := next(diverged, None)) is not None:
        notes.append(f"The loss is not finite at step {step}.")
    return notes
