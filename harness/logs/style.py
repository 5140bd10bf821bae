"""`LogStyle`: how a run's events appear in its logs."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from harness.logs import dllogger
from harness.logs.clock import Timing
from harness.logs.dllogger import Step

log = logging.getLogger(__name__)

Metrics = Mapping[str, float]


class Sink(Protocol):
    """The places that a style can write to."""

    # {"attempt": N}, for records whose step a later start may repeat.
    attempt: Mapping[str, int]
    # Added to a step, it gives the place from which epochs are counted.
    step_offset: int

    def describe(self, key: str, metadata: Mapping[str, Any]) -> None: ...

    def record(self, step: Step, data: Mapping[str, Any], verbosity: int = ...) -> None: ...

    def scalars(self, step: int, values: Metrics, subdirectory: str = ...) -> None: ...

    def line(self, text: str) -> None: ...


@dataclass(frozen=True)
class Lap:
    """The time of one update, or of one batch of an evaluation."""

    # Counted from 0 in each start.
    number: int
    # Of all ranks.
    examples: int
    seconds: float
    is_warm: bool


@dataclass(frozen=True)
class Update:
    """What is known of one applied update."""

    step: int
    lap: Lap
    # Of the chief's last micro-batch: the model's own scalars, total_loss and learning_rate.
    values: Metrics
    # The model's sums over the whole update and all ranks.
    totals: Metrics
    # At the steps that --display_loss_steps picks: those values, and figures since the last one.
    interval: Metrics | None


class LogStyle:
    """The default log records. A model overrides methods to match its original's logs.

    Only the chief's methods are called.
    """

    unit = "examples"
    # Left out of the closing figures.
    warm_up_updates = 5
    warm_up_batches = 1
    # The subdirectory for TensorBoard's events of evaluations.
    eval_events = "eval"

    def metadata(self) -> dict[str, dict[str, Any]]:
        loss = {"format": ":.4f", "GOAL": "MINIMIZE", "STAGE": "TRAIN"}
        rate = {"unit": f"{self.unit}/s", "format": ":.3f", "GOAL": "MAXIMIZE", "STAGE": "TRAIN"}
        return {
            "avg_loss_step": loss,
            "total_loss": loss,
            "throughput_train": rate,
            "throughput_val": {**rate, "STAGE": "VAL"},
            "tokens_per_second": {**rate, "unit": "tokens/s", "format": ":.1f"},
            "input_wait": {"unit": "s", **loss},
            "learning_rate": {"format": ":.8g", "STAGE": "TRAIN"},
        }

    def step_label(self, step: Step) -> str:
        return f"Iteration: {step} " if isinstance(step, int) else ""

    def timing_lines(self, stage: str, timing: Timing) -> Sequence[str]:
        """Closing messages, given "Training" or "Inference"."""
        return ()

    def opened(self, sink: Sink, parameters: Mapping[str, Any]) -> None:
        for key, metadata in self.metadata().items():
            sink.describe(key, metadata)
        sink.record("PARAMETER", parameters, dllogger.VERBOSE)

    def updated(self, sink: Sink, update: Update) -> None:
        if update.interval:
            sink.record(update.step, {**update.interval, **sink.attempt})

    def trained(self, sink: Sink, timing: Timing, last_average_loss: float | None) -> None:
        self._throughput(sink, "throughput_train", "Training", timing)
        if last_average_loss is not None:
            sink.record((), {"total_loss": last_average_loss})

    def validated(self, sink: Sink, step: int, metrics: Metrics) -> None:
        data = {f"eval_{name}": value for name, value in sorted(metrics.items())}
        sink.record(step, {**data, **sink.attempt})

    def evaluated_batch(self, sink: Sink, lap: Lap) -> None:
        pass

    def evaluated(self, sink: Sink, step: int, metrics: Metrics, timing: Timing) -> None:
        self._throughput(sink, "throughput_val", "Inference", timing)
        for name, value in sorted({"global_step": step, **metrics}.items()):
            sink.record((), {name: value})

    def predicted(self, sink: Sink, metrics: Metrics, timing: Timing) -> None:
        self._throughput(sink, "throughput_val", "Inference", timing)
        for name, value in metrics.items():
            sink.record((), {name: value})

    def exported(self, sink: Sink, directory: Path) -> None:
        sink.record((), {"export_dir": str(directory)})

    def _throughput(self, sink: Sink, key: str, stage: str, timing: Timing) -> None:
        if timing.throughput is not None:
            sink.record((), {key: timing.throughput})
            for line in self.timing_lines(stage, timing):
                log.info("%s", line)
