"""Collects a DLLogger file's records into a run's loss curve, evaluations and timings.

It understands the keys that harness logs, and those of NVIDIA's BERT, ResNet, SSD and Mask R-CNN.
"""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from harness import masking
from harness.errors import InputError
from harness.logs.dllogger import LOG_VERSION

# Each tuple lists the keys under which programs log one quantity. The first that a record has is
# used.
_STEP_RATES = ("throughput_train", "imgs_per_sec")
_TRAIN_RATES = ("throughput_train", "train_throughput", "Average_throughput")
_EVAL_RATES = (
    *("throughput_val", "throughput_inf", "eval_throughput"),
    *("infer_throughput", "avg_inference_throughput"),
)
_LOSSES = ("avg_loss_step", "total_loss", "Total loss")
_WEIGHT_DECAYS = ("l2_loss", "L2 loss", "Loss/regularization_loss")
_LEARNING_RATES = ("learning_rate", "Learning rate")
# The throughput of one batch of a benchmark or an evaluation, logged only after the warm-up.
_BATCH_RATE = "total_ips"
_LATENCY = re.compile(r"eval_(?:latency_(?:avg|p([0-9.]+))|(?:avg|([0-9.]+)%)_latency)")
_NOT_SCORES = {*_EVAL_RATES, "attempt", "global_step", "avg_inference_time", "corrupt_records"}
_MAX_STEP = 2**53


class Point(NamedTuple):
    """The values that were logged for one training step. A value that was not logged is None.

    `rate` is the throughput in examples per second, and `input_wait` is the seconds per step spent
    waiting for data.
    """

    step: int
    loss: float | None
    learning_rate: float | None
    rate: float | None
    input_wait: float | None
    # The part of `loss` that is weight decay.
    weight_decay: float | None = None


class Scores(NamedTuple):
    """The metrics of one evaluation, and the training step at which it ran."""

    # None if the log does not say.
    step: int | None
    values: dict[str, float]


@dataclass
class Stage:
    """The speed measurements that one launch of a run logged for training, or its last evaluation.

    Attributes:
        closing_rate: The overall throughput that was logged at the end, if any.
        warm_rates: Logged throughputs that already exclude the warm-up.
        latency_ms: Logged latencies by statistic, such as "mean" and "p90".
        timing: The data of the log's TIMING record, if any, which says where the time went.
    """

    closing_rate: float | None = None
    warm_rates: list[float] = field(default_factory=list)
    latency_ms: dict[str, float] = field(default_factory=dict)
    timing: Mapping[str, Any] = field(default_factory=dict)


@dataclass
class Attempt:
    """The log records of one launch of a run. A run that was resumed has several attempts.

    An attempt begins at a PARAMETER record, which holds its flags, if the program wrote one.
    """

    parameters: Mapping[str, Any] = field(default_factory=dict)
    points: list[Point] = field(default_factory=list)
    train: Stage = field(default_factory=Stage)
    eval: Stage = field(default_factory=Stage)

    @property
    def first_step(self) -> int | None:
        """The global step at which this launch of the run began, or None if that is not logged."""
        stated = whole_number(self.parameters.get("start_step"))
        return self.points[0].step - 1 if stated is None and self.points else stated

    @property
    def trains(self) -> bool:
        """Whether this launch of the run trained or was asked to, as opposed to only evaluating."""
        has_trained = self.points or self.train != Stage()
        return bool(self.parameters.get("do_train") or has_trained)

    @property
    def times_training(self) -> bool:
        """Whether this launch of the run was a training benchmark, made only to measure speed."""
        is_ours = self.parameters.get("benchmark") and self.parameters.get("do_train")
        return bool(is_ours or self.parameters.get("mode") == "training_benchmark")


class History:
    """The training curve and evaluation results of one run, read from its DLLogger records.

    A run that was resumed has several attempts (launches), which are joined. If a later attempt
    repeats a step, its record replaces the earlier one.

    Args:
        path: The log file, for messages and for finding profiler traces beside it.
        records: The file's DLLogger records, in order.
    """

    def __init__(self, path: Path, records: Iterable[Mapping[str, Any]]) -> None:
        self.path = path
        self.attempts = [Attempt()]
        self.points: list[Point] = []
        self.scores: list[Scores] = []
        self.unit: str | None = None
        self.closing_loss: float | None = None
        # The number of attempts that are left out because a later one restarted from step 0.
        self.superseded = 0
        self._closing_scores: dict[str, float] = {}
        for record in records:
            self._read(record)
        self._end_scores()

    def _read(self, record: Mapping[str, Any]) -> None:
        step, data = record.get("step"), record.get("data")
        if record["type"] == "METADATA":
            self._describe(record.get("metric"), record.get("metadata"))
        elif not isinstance(data, dict):
            return
        elif step == "PARAMETER":
            self._begin(masking.masked(data))  # Another program may have logged secrets.
        elif step == "TIMING":
            attempt = self.attempts[-1]
            (attempt.train if data.get("stage") == "train" else attempt.eval).timing = data
        elif step == []:
            self._closing(data)
        # [epoch, step] names a step. A record for [epoch] alone only repeats one, and is ignored.
        elif isinstance(step, list) and len(step) > 1:
            self._stepped(whole_number(step[-1]), data)
        else:
            self._stepped(whole_number(step), data)

    def _describe(self, metric: Any, metadata: Any) -> None:
        unit = metadata.get("unit") if isinstance(metadata, dict) else None
        if metric in (*_TRAIN_RATES, *_EVAL_RATES) and isinstance(unit, str):
            self.unit = unit.removesuffix("/s")

    def _begin(self, parameters: Mapping[str, Any]) -> None:
        version = number(parameters.get("log_version"))
        if version and version > LOG_VERSION:
            raise InputError(
                f"{self.path} has log format version {version:g}, but this release of harness "
                f"reads only up to version {LOG_VERSION}. Upgrade harness."
            )
        self._end_scores()
        is_ours = "log_version" in parameters
        if self.attempts[-1] == Attempt():
            self.attempts.pop()
        elif self.attempts[-1] == Attempt(self.attempts[-1].parameters) and not is_ours:
            # DLLogger's users may give each parameter a record of its own.
            parameters = {**self.attempts.pop().parameters, **parameters}
        attempt = Attempt(parameters)
        if attempt.trains and attempt.first_step is not None:
            self._forget_after(attempt.first_step)
        if (attempt.trains and attempt.first_step == 0) or attempt.times_training:
            self.superseded += len(self.attempts)
            self.attempts, self.scores, self.closing_loss = [], [], None
        self.attempts.append(attempt)

    def _forget_after(self, step: int) -> None:
        while self.points and self.points[-1].step > step:
            self.points.pop()
        while self.scores and (self.scores[-1].step or 0) > step:
            self.scores.pop()

    def _stepped(self, step: int | None, data: Mapping[str, Any]) -> None:
        if step is None:
            return
        self._end_scores()
        attempt = self.attempts[-1]
        if _BATCH_RATE in data:
            self._batch(step, positive(data[_BATCH_RATE]))
        elif not data.keys().isdisjoint((*_LOSSES, *_STEP_RATES, *_LEARNING_RATES)):
            rate, wait = positive(_first(data, _STEP_RATES)), finite(data.get("input_wait"))
            loss, learning_rate = _first(data, _LOSSES), _first(data, _LEARNING_RATES)
            self._add(Point(step, loss, learning_rate, rate, wait, _weight_decay(data)))
            attempt.train.closing_rate = None
        elif values := _scores(data):
            self.scores.append(Scores(step, values))

    def _batch(self, step: int, rate: float | None) -> None:
        attempt = self.attempts[-1]
        if attempt.times_training:
            self._add(Point(step, None, None, rate, None))
        elif attempt.eval.closing_rate:
            attempt.eval = Stage()
        if rate:
            (attempt.train if attempt.times_training else attempt.eval).warm_rates.append(rate)

    def _add(self, point: Point) -> None:
        own = self.attempts[-1].points
        # The step went back, so this is a new attempt that wrote no PARAMETER record.
        if own and point.step <= own[-1].step:
            self.attempts.append(Attempt(self.attempts[-1].parameters))
        self._forget_after(point.step - 1)
        self.points.append(point)
        self.attempts[-1].points.append(point)

    def _closing(self, data: Mapping[str, Any]) -> None:
        attempt = self.attempts[-1]
        if not data.keys().isdisjoint((*_TRAIN_RATES, "Total processed steps")):
            # NVIDIA's scripts write 0 or -1 when they timed nothing.
            if rate := positive(_first(data, _TRAIN_RATES)):
                attempt.train.closing_rate = rate
                # The log has one throughput for each round of training, and none for single steps.
                if not attempt.points:
                    attempt.train.warm_rates.append(rate)
        elif not data.keys().isdisjoint(_LOSSES):
            self.closing_loss = _first(data, _LOSSES)
        else:
            self._evaluated(attempt.eval, data)

    def _evaluated(self, stage: Stage, data: Mapping[str, Any]) -> None:
        stage.closing_rate = positive(_first(data, _EVAL_RATES)) or stage.closing_rate
        for key, value in data.items():
            if (level := _LATENCY.fullmatch(key)) and (latency := positive(value)):
                percentile = level[1] or level[2]
                stage.latency_ms[f"p{percentile}" if percentile else "mean"] = latency
        values = _scores(data)
        if (step := whole_number(data.get("global_step"))) is not None:
            values["global_step"] = step
        # An evaluation may have a record for each result, so a repeated key begins the next.
        if not self._closing_scores.keys().isdisjoint(values):
            self._end_scores()
        self._closing_scores.update(values)

    def _end_scores(self) -> None:
        """Appends the pending evaluation metrics to `scores` as one evaluation, and clears them.

        A final evaluation may log each metric in a record of its own, so the metrics are collected
        until that evaluation is over. They are merged with the last entry of `scores` if it has the
        same step. If none are pending, nothing happens.
        """
        values, self._closing_scores = self._closing_scores, {}
        step, attempt = whole_number(values.pop("global_step", None)), self.attempts[-1]
        if not values:
            return
        if step is None:
            step = self._last_step(attempt)
        if step is not None and self.scores and self.scores[-1].step == step:
            values = {**self.scores.pop().values, **values}
        self.scores.append(Scores(step, values))

    @staticmethod
    def _last_step(attempt: Attempt) -> int | None:
        """Returns the global step at which `attempt`, one launch of a run, ended, if it is known.

        That may be after the last step whose loss was logged. For a launch that only evaluated, it
        is the step that it started from.
        """
        if not attempt.trains:
            return attempt.first_step
        stated = whole_number(attempt.train.timing.get("step"))
        return attempt.points[-1].step if stated is None and attempt.points else stated


def _weight_decay(data: Mapping[str, Any]) -> float | None:
    """Returns the part of a training step's loss that is weight decay, or None if it is unknown.

    `data` holds the values of one log record. The result is its L2 loss, or else its total loss
    minus its cross entropy.
    """
    whole, bare = finite(data.get("total_loss")), finite(data.get("cross_entropy"))
    stated = finite(_first(data, _WEIGHT_DECAYS))
    return whole - bare if stated is None and whole is not None and bare is not None else stated


def _scores(data: Mapping[str, Any]) -> dict[str, float]:
    """Returns the evaluation metrics among a log record's values, without any `eval_` prefix.

    Every number in `data` counts, except throughputs, latencies and counters such as the step.
    Periodic evaluations log the prefix and the final one does not, and both belong on one curve.
    """
    return {
        re.sub("^(eval_)+", "", key): score
        for key, value in data.items()
        if key not in _NOT_SCORES
        and not _LATENCY.fullmatch(key)
        and (score := number(value)) is not None
    }


def _first(data: Mapping[str, Any], keys: Iterable[str]) -> float | None:
    return next((number(data[key]) for key in keys if key in data), None)


def number(value: Any) -> float | None:
    """Converts a logged value to a float, or returns None if it is not a number.

    Strings are parsed too, since NVIDIA's scripts log some numbers as text.
    """
    try:
        return None if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def finite(value: Any) -> float | None:
    """Converts a logged value to a float, or returns None if it is not a finite number."""
    found = number(value)
    return found if found is not None and math.isfinite(found) else None


def positive(value: Any) -> float | None:
    """Converts a logged value to a float, or returns None unless it is between 1e-30 and 1e30.

    These bounds keep sums and quotients of such values finite.
    """
    found = finite(value)
    return found if found is not None and 1e-30 < found < 1e30 else None


def whole_number(value: Any) -> int | None:
    """Converts a logged value to an int, or returns None unless it is a non-negative integer."""
    found = finite(value)
    is_whole = found is not None and found.is_integer() and 0 <= found < _MAX_STEP
    return int(found) if found is not None and is_whole else None
