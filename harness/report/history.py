"""Turns a log's records, under any of the originals' keys, into one account of a run."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from harness import masking
from harness.errors import InputError
from harness.logs.dllogger import LOG_VERSION

# In each of these the first that a record has counts.
_STEP_RATES = ("throughput_train", "imgs_per_sec")
_TRAIN_RATES = ("throughput_train", "train_throughput", "Average_throughput")
_EVAL_RATES = (
    *("throughput_val", "throughput_inf", "eval_throughput"),
    *("infer_throughput", "avg_inference_throughput"),
)
_LOSSES = ("avg_loss_step", "total_loss", "Total loss")
_WEIGHT_DECAYS = ("l2_loss", "L2 loss", "Loss/regularization_loss")
_LEARNING_RATES = ("learning_rate", "Learning rate")
# The rate of a batch of any benchmark or evaluation, after its warm-up.
_BATCH_RATE = "total_ips"
_LATENCY = re.compile(r"eval_(?:latency_(?:avg|p([0-9.]+))|(?:avg|([0-9.]+)%)_latency)")
_NOT_SCORES = {*_EVAL_RATES, "attempt", "global_step", "avg_inference_time", "corrupt_records"}
_MAX_STEP = 2**53


class Point(NamedTuple):
    """A record of training. What it does not hold is None."""

    step: int
    loss: float | None
    learning_rate: float | None
    rate: float | None
    input_wait: float | None
    # The part of `loss` that is weight decay.
    weight_decay: float | None = None


class Scores(NamedTuple):
    """The results of one evaluation."""

    # None if the log does not say.
    step: int | None
    values: dict[str, float]


@dataclass
class Stage:
    """What one start says about the speed of its training, or of its last evaluation."""

    closing_rate: float | None = None
    # Rates that need no warm-up left out.
    warm_rates: list[float] = field(default_factory=list)
    latency_ms: dict[str, float] = field(default_factory=dict)
    timing: Mapping[str, Any] = field(default_factory=dict)


@dataclass
class Start:
    """The records of one process, from its PARAMETER record if it wrote one."""

    parameters: Mapping[str, Any] = field(default_factory=dict)
    points: list[Point] = field(default_factory=list)
    train: Stage = field(default_factory=Stage)
    eval: Stage = field(default_factory=Stage)

    @property
    def first_step(self) -> int | None:
        """The step that it began from."""
        stated = whole_number(self.parameters.get("start_step"))
        return self.points[0].step - 1 if stated is None and self.points else stated

    @property
    def trains(self) -> bool:
        has_trained = self.points or self.train != Stage()
        return bool(self.parameters.get("do_train") or has_trained)

    @property
    def times_training(self) -> bool:
        is_ours = self.parameters.get("benchmark") and self.parameters.get("do_train")
        return bool(is_ours or self.parameters.get("mode") == "training_benchmark")


class History:
    """One run's log, over all its starts. Where starts repeat a step, the later one counts."""

    def __init__(self, path: Path, records: Iterable[Mapping[str, Any]]) -> None:
        self.path = path
        self.starts = [Start()]
        self.points: list[Point] = []
        self.scores: list[Scores] = []
        self.unit: str | None = None
        self.closing_loss: float | None = None
        # Starts that are left out because a later one began again from step 0.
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
            self._timed(data)
        elif step == []:
            self._closing(data)
        # [epoch, step] is a step. [epoch] only repeats one.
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
                f"{self.path} is a log of version {version:g}, and this release reads up to "
                f"{LOG_VERSION}. Upgrade harness."
            )
        self._end_scores()
        if self.starts[-1] == Start():
            self.starts.pop()
        elif self.starts[-1] == Start(self.starts[-1].parameters) and not self._is_ours(parameters):
            # DLLogger's users may give each parameter a record of its own.
            parameters = {**self.starts.pop().parameters, **parameters}
        start = Start(parameters)
        if start.trains and start.first_step is not None:
            self._forget_after(start.first_step)
        if (start.trains and start.first_step == 0) or start.times_training:
            self.superseded += len(self.starts)
            self.starts, self.scores, self.closing_loss = [], [], None
        self.starts.append(start)

    @staticmethod
    def _is_ours(parameters: Mapping[str, Any]) -> bool:
        return "log_version" in parameters

    def _forget_after(self, step: int) -> None:
        while self.points and self.points[-1].step > step:
            self.points.pop()
        while self.scores and (self.scores[-1].step or 0) > step:
            self.scores.pop()

    def _timed(self, data: Mapping[str, Any]) -> None:
        start = self.starts[-1]
        (start.train if data.get("stage") == "train" else start.eval).timing = data

    def _stepped(self, step: int | None, data: Mapping[str, Any]) -> None:
        if step is None:
            return
        self._end_scores()
        start = self.starts[-1]
        if _BATCH_RATE in data:
            self._batch(step, positive(data[_BATCH_RATE]))
        elif not data.keys().isdisjoint((*_LOSSES, *_STEP_RATES, *_LEARNING_RATES)):
            rate, wait = positive(_first(data, _STEP_RATES)), finite(data.get("input_wait"))
            loss, learning_rate = _first(data, _LOSSES), _first(data, _LEARNING_RATES)
            self._add(Point(step, loss, learning_rate, rate, wait, _weight_decay(data)))
            start.train.closing_rate = None
        elif values := _scores(data):
            self.scores.append(Scores(step, values))

    def _batch(self, step: int, rate: float | None) -> None:
        start = self.starts[-1]
        if start.times_training:
            self._add(Point(step, None, None, rate, None))
        elif start.eval.closing_rate:
            start.eval = Stage()
        if rate:
            (start.train if start.times_training else start.eval).warm_rates.append(rate)

    def _add(self, point: Point) -> None:
        own = self.starts[-1].points
        if own and point.step <= own[-1].step:  # Logs without PARAMETER records, joined.
            self.starts.append(Start(self.starts[-1].parameters))
        self._forget_after(point.step - 1)
        self.points.append(point)
        self.starts[-1].points.append(point)

    def _closing(self, data: Mapping[str, Any]) -> None:
        start = self.starts[-1]
        if not data.keys().isdisjoint((*_TRAIN_RATES, "Total processed steps")):
            # The originals write 0 or -1 when they timed nothing.
            if rate := positive(_first(data, _TRAIN_RATES)):
                start.train.closing_rate = rate
                if not start.points:  # A log of rounds, with no record for any step.
                    start.train.warm_rates.append(rate)
        elif not data.keys().isdisjoint(_LOSSES):
            self.closing_loss = _first(data, _LOSSES)
        else:
            self._evaluated(start.eval, data)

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
        values, self._closing_scores = self._closing_scores, {}
        step, start = whole_number(values.pop("global_step", None)), self.starts[-1]
        if not values:
            return
        if step is None:
            step = self._last_step(start)
        if step is not None and self.scores and self.scores[-1].step == step:
            values = {**self.scores.pop().values, **values}
        self.scores.append(Scores(step, values))

    @staticmethod
    def _last_step(start: Start) -> int | None:
        """Where a start's training ended. Its last record may be some steps short of that."""
        if not start.trains:
            return start.first_step
        stated = whole_number(start.train.timing.get("step"))
        return start.points[-1].step if stated is None and start.points else stated


def _weight_decay(data: Mapping[str, Any]) -> float | None:
    whole, bare = finite(data.get("total_loss")), finite(data.get("cross_entropy"))
    stated = finite(_first(data, _WEIGHT_DECAYS))
    return whole - bare if stated is None and whole is not None and bare is not None else stated


def _scores(data: Mapping[str, Any]) -> dict[str, float]:
    """Periodic evaluations put `eval_` before the names that the final one has."""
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
    """The originals write some numbers as text."""
    try:
        return None if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def finite(value: Any) -> float | None:
    found = number(value)
    return found if found is not None and math.isfinite(found) else None


def positive(value: Any) -> float | None:
    """Within bounds that leave sums and quotients finite."""
    found = finite(value)
    return found if found is not None and 1e-30 < found < 1e30 else None


def whole_number(value: Any) -> int | None:
    found = finite(value)
    is_whole = found is not None and found.is_integer() and 0 <= found < _MAX_STEP
    return int(found) if found is not None and is_whole else None
