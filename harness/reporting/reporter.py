"""Sends a run's figures to DLLogger, TensorBoard and `eval_results.txt`, from the chief alone."""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from harness import files
from harness.bundle import Job
from harness.cli.run_flags import RunOptions
from harness.compat import tf
from harness.errors import HarnessError
from harness.reporting import dllogger
from harness.reporting.clock import Timing

log = logging.getLogger(__name__)

LOG_VERSION = 1
RESULTS_NAME = "eval_results.txt"


def _shared_metadata(unit: str) -> dict[str, dict[str, Any]]:
    loss = {"format": ":.4f", "GOAL": "MINIMIZE", "STAGE": "TRAIN"}
    rate = {"unit": f"{unit}/s", "format": ":.3f", "GOAL": "MAXIMIZE", "STAGE": "TRAIN"}
    return {
        "avg_loss_step": loss,
        "total_loss": loss,
        "throughput_train": rate,
        "throughput_val": {**rate, "STAGE": "VAL"},
        "tokens_per_second": {**rate, "unit": "tokens/s", "format": ":.1f"},
        "input_wait": {"unit": "s", **loss},
        "learning_rate": {"format": ":.8g", "STAGE": "TRAIN"},
    }


class Reporter:
    """Writes nothing until `open`, which only the chief calls."""

    def __init__(self, job: Job, options: RunOptions, backends: Sequence[dllogger.Backend]) -> None:
        self._job, self._options, self._extra_backends = job, options, backends
        self._json: dllogger.JsonBackend | None = None
        self._logger = dllogger.Logger([])
        self._event_writers: dict[Path, Any] = {}
        self._attempt: dict[str, int] = {}

    def open(self, parameters: Mapping[str, Any]) -> None:
        if self._json:
            return
        self._json = dllogger.JsonBackend(self._options.dllog_path)
        self._logger = dllogger.Logger(
            [self._json, dllogger.StdoutBackend(), *self._extra_backends]
        )
        self._attempt = {"attempt": parameters["attempt"]}
        metadata = {**self._job.log_metadata}
        for key, shared in _shared_metadata(self._job.unit).items():
            metadata.setdefault(key, shared)
        for key, value in metadata.items():
            self._logger.metadata(key, value)
        self._logger.log("PARAMETER", {"log_version": LOG_VERSION, **parameters}, dllogger.VERBOSE)

    def close(self) -> None:
        self._logger.flush()
        if self._json:
            self._json.close()
        for writer in self._event_writers.values():
            with contextlib.suppress(tf.errors.OpError):
                writer.close()

    def training_started(self, step: int) -> None:
        if self._json:
            # TensorBoard drops the points that an earlier start wrote after this step.
            with self._events(self._options.output_dir) as writer:
                writer.add_session_log(tf.SessionLog(status=tf.SessionLog.START), step + 1)

    def update(self, step: int, data: Mapping[str, float]) -> None:
        self._logger.log(step, {**data, **self._attempt})
        self._scalars(self._options.output_dir, step, {"loss": data["total_loss"], **data})

    def summary(self, key: str, value: float) -> None:
        self._logger.log((), {key: value})

    def throughput(self, key: str, stage: str, timing: Timing, warm_up: str) -> None:
        if timing.throughput is None:
            log.info(
                "%s was too short to time: %s warm-up, so %s is left out.", stage, warm_up, key
            )
            return
        self.summary(key, timing.throughput)
        for line in self._job.timing_lines(stage, timing):
            log.info("%s", line)

    def periodic_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        data = {f"eval_{name}": value for name, value in sorted(metrics.items())}
        self._logger.log(step, {**data, **self._attempt})
        self._scalars(self._options.output_dir / "eval", step, metrics)

    def final_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        if not self._json:
            return
        results = {"global_step": step, **metrics}
        lines = []
        for name, value in sorted(results.items()):
            self.summary(name, value)
            lines.append(f"{name} = {value if isinstance(value, int) else np.float32(value)!s}\n")
        files.write_text(self._options.output_dir / RESULTS_NAME, "".join(lines))
        self._scalars(self._options.output_dir / "eval", step, metrics)

    def _scalars(self, directory: Path, step: int, values: Mapping[str, float]) -> None:
        if self._json:
            points = [tf.Summary.Value(tag=tag, simple_value=x) for tag, x in values.items()]
            with self._events(directory) as writer:
                writer.add_summary(tf.Summary(value=points), step)

    @contextlib.contextmanager
    def _events(self, directory: Path) -> Iterator[Any]:
        try:
            if directory not in self._event_writers:
                with tf.Graph().as_default():
                    writer = tf.summary.FileWriter(str(directory), flush_secs=10)
                self._event_writers[directory] = writer
            yield self._event_writers[directory]
        except tf.errors.OpError as error:
            raise HarnessError(
                f"cannot write TensorBoard events in {directory}: {error.message}. "
                "Free some space and run again."
            ) from None
