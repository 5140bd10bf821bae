"""Sends a run's metrics and timings to DLLogger, TensorBoard and `eval_results.txt` on rank 0."""

import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from harness.compat import tf
from harness.errors import first_line
from harness.logs import dllogger
from harness.logs.clock import Timing, latency_figures
from harness.logs.console import QuietBackend
from harness.logs.mlflow_backend import MlflowBackend
from harness.logs.options import LogOptions
from harness.logs.style import Lap, LogStyle, Metrics, Update
from harness.logs.wandb_backend import WandbBackend
from harness.storage import atomic

log = logging.getLogger(__name__)

RESULTS_NAME = "eval_results.txt"


class Outputs:
    """Opens and writes a run's logs: the DLLogger file, the console, TensorBoard, MLflow and W&B.

    It implements `Sink`, the interface through which a model's `LogStyle` writes.

    Args:
        options: Where the logs go, and whether to use MLflow or Weights & Biases.
        style: The model's log format, which labels the steps on the console.
        backends: The user's additional DLLogger backends.
        parameters: The run's flags and settings.
    """

    def __init__(
        self,
        options: LogOptions,
        style: LogStyle,
        backends: Sequence[dllogger.Backend],
        parameters: Mapping[str, Any],
    ) -> None:
        self._options = options
        wanted = {WandbBackend: options.wandb_project, MlflowBackend: options.mlflow_experiment}
        self._trackers = [kind(options, parameters) for kind, name in wanted.items() if name]
        self._json = dllogger.JsonBackend(options.dllog_path)
        console = dllogger.StdoutBackend if options.verbose_logging else QuietBackend
        stdout = console(style.step_label)
        self._logger = dllogger.Logger([self._json, stdout, *self._trackers, *backends])
        self._event_writers: dict[Path, Any] = {}
        self.attempt: Mapping[str, int] = {"attempt": parameters["attempt"]}
        self.step_offset: int = parameters.get("step_offset", 0)

    def describe(self, key: str, metadata: Mapping[str, Any]) -> None:
        self._logger.metadata(key, metadata)

    def record(
        self, step: dllogger.Step, data: Mapping[str, Any], verbosity: int = dllogger.DEFAULT
    ) -> None:
        self._logger.log(step, data, verbosity)

    def line(self, text: str) -> None:
        dllogger.print_line(text)

    def scalars(self, step: int, values: Metrics, subdirectory: str = "") -> None:
        points = [tf.Summary.Value(tag=tag, simple_value=x) for tag, x in values.items()]
        self._summarise(step, points, subdirectory)

    def pictures(self, step: int, pictures: Sequence[bytes], subdirectory: str) -> None:
        """Writes `pictures`, which are encoded image files, as TensorBoard summaries at `step`.

        The events go into `subdirectory` of the run's TensorBoard directory.
        """
        images = (tf.Summary.Image(encoded_image_string=picture) for picture in pictures)
        points = [tf.Summary.Value(tag=f"examples/{n}", image=x) for n, x in enumerate(images)]
        self._summarise(step, points, subdirectory)

    def _summarise(self, step: int, points: Sequence[Any], subdirectory: str) -> None:
        summary = tf.Summary(value=points)
        self._add_event(subdirectory, lambda writer: writer.add_summary(summary, step))

    def forget_after(self, step: int) -> None:
        """Writes an event that tells TensorBoard to discard the existing points after `step`.

        A run that resumes from a checkpoint at `step` repeats the later steps, whose curves would
        otherwise overlap.
        """
        start = tf.SessionLog(status=tf.SessionLog.START)
        self._add_event("", lambda writer: writer.add_session_log(start, step + 1))

    def close(self, error: BaseException | None) -> None:
        """Closes every output. `error` is the exception that ended the run, if any."""
        self._logger.flush()
        self._json.close()
        for tracker in self._trackers:
            tracker.close(error)
        for writer in self._event_writers.values():
            with contextlib.suppress(tf.errors.OpError, RuntimeError):
                writer.close()

    def _add_event(self, subdirectory: str, add: Callable[[Any], None]) -> None:
        if not self._options.keeps_results:
            return
        directory = self._options.tensorboard_dir / subdirectory
        try:
            if directory not in self._event_writers:
                with tf.Graph().as_default():
                    writer = tf.summary.FileWriter(str(directory), flush_secs=10)
                self._event_writers[directory] = writer
            add(self._event_writers[directory])
        except (tf.errors.OpError, RuntimeError) as error:
            dllogger.warn_of_lost_records(f"TensorBoard's events in {directory}", first_line(error))


class Reporter:
    """Logs the events of a training run, such as a finished step or evaluation.

    Any rank may call its methods, but they write nothing until `open`, which only rank 0 calls. Use
    it as a context manager, which closes the logs.

    Args:
        style: The model's log format, which turns each event into DLLogger records.
        options: Where the logs go.
        backends: The user's additional DLLogger backends.
    """

    def __init__(
        self, style: LogStyle, options: LogOptions, backends: Sequence[dllogger.Backend]
    ) -> None:
        self._style, self._options, self._backends = style, options, backends
        self._out: Outputs | None = None

    def open(self, parameters: Mapping[str, Any]) -> None:
        """Opens the logs, and records `parameters`: the run's flags, settings and versions."""
        if not self._out:
            self._out = Outputs(self._options, self._style, self._backends, parameters)
            self._style.opened(self._out, {"log_version": dllogger.LOG_VERSION, **parameters})

    def __enter__(self) -> "Reporter":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._out:
            self._out.close(error)

    def training_started(self, step: int) -> None:
        """Tells TensorBoard that training begins or resumes at `step`, to discard later points."""
        if self._out:
            self._out.forget_after(step)

    def updated(self, update: Update) -> None:
        """Logs one training step, whose number, losses and timing are in `update`.

        The model's `LogStyle` chooses the DLLogger records. TensorBoard gets scalars only at the
        steps that --display_loss_steps picks.
        """
        if self._out:
            self._style.updated(self._out, update)
            if data := update.interval:
                self._out.scalars(update.step, {"loss": data["total_loss"], **data})

    def timed(self, stage: str, timing: Timing, figures: Mapping[str, Any]) -> None:
        """Writes a DLLogger record of where the time went, which `harness report` reads.

        The record has the step "TIMING", and is not shown on the console. Call this before
        `trained` or `evaluated`, since scripts that parse NVIDIA's logs expect their records to
        come last.

        Args:
            stage: "train" or "eval".
            timing: Gives the examples and the seconds after the warm-up.
            figures: More fields for the record, such as latencies and the time in all-reduces.
        """
        if self._out:
            whole = {"stage": stage, "examples": timing.examples, "seconds": timing.seconds}
            self._out.record("TIMING", {**whole, **figures}, dllogger.VERBOSE)

    def trained(self, timing: Timing, last_average_loss: float | None) -> None:
        """Logs the throughput and the last loss at the end of training.

        Args:
            timing: The examples that were trained on, and the time that they took.
            last_average_loss: The mean loss over the last logging interval, or None if there is
                none.
        """
        if self._out:
            _explain("Training", timing, f"{self._style.warm_up_updates} step(s)")
            self._style.trained(self._out, timing, last_average_loss)

    def validated(self, step: int, metrics: Metrics) -> None:
        """Logs the `metrics` of an evaluation during training, at `step`, also to TensorBoard."""
        if self._out:
            self._style.validated(self._out, step, metrics)
            self._out.scalars(step, metrics, self._style.eval_events)

    def pictured(self, step: int, pictures: Sequence[bytes]) -> None:
        """Writes `pictures`, encoded images of evaluation examples, to TensorBoard at `step`."""
        if self._out and pictures:
            self._out.pictures(step, pictures, self._style.eval_events)

    def evaluated_batch(self, lap: Lap) -> None:
        """Passes `lap`, the size and duration of one evaluation batch, to the model's `LogStyle`.

        The default style logs nothing for it.
        """
        if self._out:
            self._style.evaluated_batch(self._out, lap)

    def evaluated(self, step: int, metrics: Metrics, timing: Timing) -> None:
        """Reports the final evaluation, and writes its metrics to `eval_results.txt`.

        `step` is the global step of the evaluated weights, and `timing` gives the throughput.
        """
        if self._out:
            self._inferred(timing)
            self._style.evaluated(self._out, step, metrics, timing)
            self._keep(self._out, step, metrics)

    def predicted(self, step: int, metrics: Metrics, timing: Timing) -> None:
        """Reports a finished prediction, and writes any metrics to `eval_results.txt`.

        `step` is the global step of the weights that were used, and `timing` gives the throughput.
        """
        if self._out:
            self._inferred(timing)
            self._style.predicted(self._out, metrics, timing)
            if metrics:
                self._keep(self._out, step, metrics)

    def _inferred(self, timing: Timing) -> None:
        _explain("Inference", timing, f"{self._style.warm_up_batches} batch(es)")
        if timing.latencies:
            latencies = latency_figures(timing.latencies)
            self.timed("eval", timing, {"latency_ms": latencies, "input_wait": [timing.input_wait]})

    def _keep(self, out: Outputs, step: int, metrics: Metrics) -> None:
        out.scalars(step, metrics, self._style.eval_events)
        if self._options.keeps_results:
            results = {"global_step": step, **{key: np.float32(x) for key, x in metrics.items()}}
            lines = [f"{name} = {value!s}\n" for name, value in sorted(results.items())]
            atomic.write_text(self._options.output_dir / RESULTS_NAME, "".join(lines))

    def exported(self, directory: Path) -> None:
        """Logs the `directory` to which a SavedModel has been exported."""
        if self._out:
            self._style.exported(self._out, directory)

    def skipped_records(self, count: int) -> None:
        """Logs `count`, the number of corrupt input records that the run skipped."""
        if self._out:
            self._out.record((), {"corrupt_records": count})


def _explain(stage: str, timing: Timing, warm_up: str) -> None:
    if timing.throughput is None:
        log.info(
            "%s was too short to time, so no overall throughput is reported. Timing begins after "
            "a warm-up of %s.",
            stage,
            warm_up,
        )
    else:
        share = 100 * timing.input_wait / timing.seconds
        log.info("%s waited for data %.2f%% of the time.", stage, share)
