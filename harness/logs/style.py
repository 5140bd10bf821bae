"""Defines `LogStyle`, which decides how a model's steps and results appear in the logs."""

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
    """The outputs that a `LogStyle` writes to: DLLogger, TensorBoard and stdout."""

    # {"attempt": N}, for records whose step a resumed run may repeat.
    attempt: Mapping[str, int]
    # Add this to a step before dividing by the steps per epoch.
    step_offset: int

    def describe(self, key: str, metadata: Mapping[str, Any]) -> None:
        """Writes a DLLogger METADATA record, with the unit and format of the metric `key`."""

    def record(self, step: Step, data: Mapping[str, Any], verbosity: int = ...) -> None:
        """Writes a DLLogger LOG record. Final results have the step `()`."""

    def scalars(self, step: int, values: Metrics, subdirectory: str = ...) -> None:
        """Writes scalar summaries for TensorBoard, in a subdirectory of the event directory."""

    def line(self, text: str) -> None:
        """Prints a line to stdout."""


@dataclass(frozen=True)
class Lap:
    """The size and duration of one training step, or of one batch of an evaluation."""

    # Counted from 0 in each launch.
    number: int
    # Summed over all ranks.
    examples: int
    seconds: float
    # Whether the warm-up is over, so that this lap counts towards the throughput.
    is_warm: bool


@dataclass(frozen=True)
class Update:
    """The losses, other logged values and timing of one training step that changed the weights."""

    step: int
    lap: Lap
    # From rank 0's last micro-batch: the model's own scalars, total_loss and learning_rate.
    values: Metrics
    # The model's sums over the whole update and all ranks.
    totals: Metrics
    # At the steps that --display_loss_steps picks: `values`, plus the throughput and the mean loss
    # since the last such step. None at other steps.
    interval: Metrics | None


class LogStyle:
    """Turns a run's events into log records. A model overrides methods to match its original.

    The methods are called on rank 0 only.
    """

    unit = "examples"
    # The first steps and batches, which are left out of the final throughput.
    warm_up_updates = 5
    warm_up_batches = 1
    # The subdirectory for TensorBoard's events of evaluations.
    eval_events = "eval"

    def metadata(self) -> dict[str, dict[str, Any]]:
        """Returns the DLLogger metadata, such as the unit and format, of each metric."""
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
        """Returns the text that stands for `step` in a `DLL` line."""
        return f"Iteration: {step} " if isinstance(step, int) else ""

    def timing_lines(self, stage: str, timing: Timing) -> Sequence[str]:
        """Returns the messages to print at the end of `stage`: "Training" or "Inference"."""
        return ()

    def opened(self, sink: Sink, parameters: Mapping[str, Any]) -> None:
        """Writes the first records of a launch: the metadata, and the run's `parameters`."""
        for key, metadata in self.metadata().items():
            sink.describe(key, metadata)
        sink.record("PARAMETER", parameters, dllogger.VERBOSE)

    def updated(self, sink: Sink, update: Update) -> None:
        """Logs one training step."""
        if update.interval:
            sink.record(update.step, {**update.interval, **sink.attempt})

    def trained(self, sink: Sink, timing: Timing, last_average_loss: float | None) -> None:
        """Logs the throughput and the last loss at the end of training."""
        self._throughput(sink, "throughput_train", "Training", timing)
        if last_average_loss is not None:
            sink.record((), {"total_loss": last_average_loss})

    def validated(self, sink: Sink, step: int, metrics: Metrics) -> None:
        """Logs the metrics of an evaluation made during training."""
        data = {f"eval_{name}": value for name, value in sorted(metrics.items())}
        sink.record(step, {**data, **sink.attempt})

    def evaluated_batch(self, sink: Sink, lap: Lap) -> None:
        """Logs the time of one batch of an evaluation. The default logs nothing."""

    def evaluated(self, sink: Sink, step: int, metrics: Metrics, timing: Timing) -> None:
        """Logs the throughput and the metrics of the final evaluation."""
        self._throughput(sink, "throughput_val", "Inference", timing)
        for name, value in sorted({"global_step": step, **metrics}.items()):
            sink.record((), {name: value})

    def predicted(self, sink: Sink, metrics: Metrics, timing: Timing) -> None:
        """Logs the throughput and any metrics of a finished prediction."""
        self._throughput(sink, "throughput_val", "Inference", timing)
        for name, value in metrics.items():
            sink.record((), {name: value})

    def exported(self, sink: Sink, directory: Path) -> None:
        """Logs the directory of an exported SavedModel."""
        sink.record((), {"export_dir": str(directory)})

    def _throughput(self, sink: Sink, key: str, stage: str, timing: Timing) -> None:
        if timing.throughput is not None:
            sink.record((), {key: timing.throughput})
            for line in self.timing_lines(stage, timing):
                log.info("%s", line)
