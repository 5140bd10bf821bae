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
    # Add this to a step before dividing by the steps per epoch. It is not 0 if the run was resumed
    # with another number of steps per epoch.
    step_offset: int

    def describe(self, key: str, metadata: Mapping[str, Any]) -> None:
        """Writes a DLLogger METADATA record: `metadata` has the unit and format of metric `key`."""

    def record(self, step: Step, data: Mapping[str, Any], verbosity: int = ...) -> None:
        """Writes a DLLogger record with the values in `data`, for a training `step`.

        Final results have the step `()`. A `verbosity` of `dllogger.VERBOSE` keeps the record off
        the console.
        """

    def scalars(self, step: int, values: Metrics, subdirectory: str = ...) -> None:
        """Writes `values` as TensorBoard scalars at `step`, in `subdirectory` of its directory."""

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
    """Turns a run's events, such as a finished step or evaluation, into log records.

    This class writes the default format. A model subclasses it to reproduce the logs of the script
    that the model was ported from, such as NVIDIA's. The methods are called on rank 0 only, and
    write to their `sink` argument.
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
        """Returns the label of a record's `step` on the console, such as "Iteration: 5 ".

        By default, a step that is not an integer, such as the `()` of final results, gets "".
        """
        return f"Iteration: {step} " if isinstance(step, int) else ""

    def timing_lines(self, stage: str, timing: Timing) -> Sequence[str]:
        """Returns extra lines about speed, to print at the end of "Training" or "Inference".

        `stage` is one of those two words, and `timing` has its examples and seconds. The default
        returns no lines, and a model's subclass may override it.
        """
        return ()

    def opened(self, sink: Sink, parameters: Mapping[str, Any]) -> None:
        """Writes the first log records when a run starts or resumes, to the log outputs `sink`.

        They are each metric's unit and format, and then `parameters`: the run's flags and settings.
        """
        for key, metadata in self.metadata().items():
            sink.describe(key, metadata)
        sink.record("PARAMETER", parameters, dllogger.VERBOSE)

    def updated(self, sink: Sink, update: Update) -> None:
        """Writes the losses and throughput of the training step `update` to the log outputs `sink`.

        It is called after every step that changes the weights. The default writes a record only at
        the steps that --display_loss_steps picks.
        """
        if update.interval:
            sink.record(update.step, {**update.interval, **sink.attempt})

    def trained(self, sink: Sink, timing: Timing, last_average_loss: float | None) -> None:
        """Logs the throughput and the last loss at the end of training.

        Args:
            sink: The log outputs to write to.
            timing: The examples that were trained on, and the time that they took.
            last_average_loss: The mean loss over the last logging interval, or None if there is
                none.
        """
        self._throughput(sink, "throughput_train", "Training", timing)
        if last_average_loss is not None:
            sink.record((), {"total_loss": last_average_loss})

    def validated(self, sink: Sink, step: int, metrics: Metrics) -> None:
        """Writes the `metrics` of an evaluation during training to the log outputs `sink`.

        They go into one record for the training `step`, with `eval_` before each name.
        """
        data = {f"eval_{name}": value for name, value in sorted(metrics.items())}
        sink.record(step, {**data, **sink.attempt})

    def evaluated_batch(self, sink: Sink, lap: Lap) -> None:
        """Lets a subclass log `lap`, the size and duration of one evaluation batch, to `sink`.

        It is called after each batch. The default logs nothing.
        """

    def evaluated(self, sink: Sink, step: int, metrics: Metrics, timing: Timing) -> None:
        """Writes the throughput and `metrics` of the final evaluation to the log outputs `sink`.

        `step` is the global step of the evaluated weights, and `timing` gives the throughput.
        """
        self._throughput(sink, "throughput_val", "Inference", timing)
        for name, value in sorted({"global_step": step, **metrics}.items()):
            sink.record((), {name: value})

    def predicted(self, sink: Sink, metrics: Metrics, timing: Timing) -> None:
        """Writes a finished prediction's throughput (from `timing`) and any `metrics` to `sink`."""
        self._throughput(sink, "throughput_val", "Inference", timing)
        for name, value in metrics.items():
            sink.record((), {name: value})

    def exported(self, sink: Sink, directory: Path) -> None:
        """Writes the `directory` of an exported SavedModel to the log outputs `sink`."""
        sink.record((), {"export_dir": str(directory)})

    def _throughput(self, sink: Sink, key: str, stage: str, timing: Timing) -> None:
        if timing.throughput is not None:
            sink.record((), {key: timing.throughput})
            for line in self.timing_lines(stage, timing):
                log.info("%s", line)
