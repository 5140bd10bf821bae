"""Traces the steps that --profile_steps names."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.compat import Session, Tensor, tf
from harness.logs import trace
from harness.logs.clock import Clock

log = logging.getLogger(__name__)

_OP_IN_LABEL = re.compile(r" = (\w+)\(")


class ProfilerHook(tf.train.SessionRunHook):
    """Traces the steps of --profile_steps, writes a Chrome trace, and logs the slowest ops.

    Args:
        steps: The steps to trace.
        directory: Where to write the trace.
        clock: The run's clock, which is paused while traces are processed.
        step: The tensor that counts updates. Without it, each `session.run` is a step.
        done: The global step at which this process starts, which is not 0 in a resumed run.
    """

    def __init__(
        self, steps: range, directory: Path, clock: Clock, step: Tensor = (), done: int = 0
    ) -> None:
        self._steps, self._directory, self._clock = steps, directory, clock
        self._step, self._done = step, done
        self._spans: list[trace.Span] = []
        self._is_written = done >= steps[-1]
        if self._is_written:
            log.warning("--profile_steps is ignored: the run is already at step %d.", done)

    def before_run(self, run_context: Any) -> Any:
        is_traced = self._done + 1 in self._steps
        options = tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE) if is_traced else None
        return tf.train.SessionRunArgs(self._step, options=options)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        running = self._done + 1
        self._done = running if isinstance(self._step, tuple) else int(run_values.results)
        if running in self._steps:
            with self._clock.paused():
                self._spans += _spans(run_values.run_metadata.step_stats, running)
                if self._done == self._steps[-1]:
                    self._write()

    def end(self, session: Session) -> None:
        if self._spans:
            self._write()
        elif not self._is_written:
            log.warning(
                "--profile_steps traced nothing, because this launch ended at step %d, before "
                "the first step to profile.",
                self._done,
            )

    def _write(self) -> None:
        spans, self._spans, self._is_written = self._spans, [], True
        path = self._directory / f"trace-{spans[0].step}-{spans[-1].step}.json"
        log.info("%s", "\n".join(trace.costliest(spans)))
        try:
            trace.write(path, spans)
        except OSError as error:  # Raising on the chief alone would cost the job its checkpoint.
            log.warning("cannot write the trace %s: %s.", path, error.strerror)
        else:
            log.info("The trace is in %s. Open it in Perfetto or chrome://tracing.", path)


def _spans(stats: Any, step: int) -> Iterator[trace.Span]:
    for device in stats.dev_stats:
        for node in device.node_stats:
            # A GPU's streams name their kernels "node:Op", and the executor labels its nodes.
            name, _, op = node.node_name.partition(":")
            labelled = _OP_IN_LABEL.search(node.timeline_label)
            op = labelled[1] if labelled else op or name
            start, length = node.all_start_micros, node.all_end_rel_micros
            yield trace.Span(step, device.device, name, op, start, length)
