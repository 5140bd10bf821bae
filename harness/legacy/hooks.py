"""Logs the training speed of each of the script's Estimators, for --throughput_log."""

import contextlib
import sys
from pathlib import Path
from typing import Any

from harness.compat import Session, Tensor, tf
from harness.legacy.tf1 import sessions
from harness.logs import dllogger
from harness.logs.clock import Clock
from harness.nn.dependencies import EXCHANGES
from harness.patching import Patch, When

_THROUGHPUT = Patch(
    When.SCRIPT,
    sessions.CALL_MODEL_FN,
    "With `--throughput_log`, adds a hook that logs the training speed.",
)


def log_throughput(path: Path, every: int) -> None:
    """Makes each Estimator append its speed to the DLLogger file `path`, every `every` steps."""

    def add_hook(owner: Any, inputs: list[Tensor], spec: Any) -> Any:
        hook = _ThroughputHook(inputs, spec.loss, path, every)
        return spec._replace(training_hooks=[*spec.training_hooks, hook])

    sessions.change_training_specs(_THROUGHPUT, add_hook)


def horovod_of_graph() -> Any:
    """Returns the module `horovod.tensorflow` if all ranks train the default graph, or else None.

    They do if Horovod is initialized with several ranks, and the graph has an all-reduce or an
    all-gather over all of them.
    """
    graph, hvd = tf.get_default_graph(), sys.modules.get("horovod.tensorflow")
    if hvd is None or not hvd.is_initialized() or hvd.size() == 1:
        return None
    # TF2 puts the branches of a tf.cond into functions.
    functions = graph.as_graph_def().library.function if tf.control_flow_v2_enabled() else ()
    nodes = [node for function in functions for node in function.node_def]
    nodes += [op.node_def for op in graph.get_operations() if op.type in EXCHANGES]
    is_shared = any(x.op in EXCHANGES and x.attr["process_set_id"].i == 0 for x in nodes)
    return hvd if is_shared else None


class _ThroughputHook(tf.train.SessionRunHook):
    """Logs the loss, steps per second and examples per second of an Estimator's training.

    Under Horovod only rank 0 logs. It reports its own loss, and its examples times the number of
    ranks.

    Args:
        inputs: The flattened features and labels. The first that is not a scalar gives the batch
            size.
        loss: The loss tensor.
        path: The DLLogger file to append to. Each record is also printed.
        every: The number of steps between two records. A summary follows at the end.
    """

    def __init__(self, inputs: list[Any], loss: Tensor, path: Path, every: int) -> None:
        self._inputs, self._loss, self._path, self._every = inputs, loss, path, every

    def begin(self) -> None:
        hvd = horovod_of_graph()
        self._speaks: bool = hvd is None or hvd.rank() == 0
        self._ranks: int = hvd.size() if hvd else 1
        self._step = tf.train.get_global_step()
        batches = (x for x in self._inputs if tf.is_tensor(x) and x.shape.rank != 0)
        first = next(batches, None)
        self._batch = None if first is None else tf.shape(first)[0]

    def after_create_session(self, session: Session, coord: Any) -> None:
        # The first step also builds and optimises the graph.
        self._clock = Clock(warm_up_laps=1)
        self._reported = (0, 0, 0.0)

    def before_run(self, run_context: Any) -> Any:
        if not self._speaks:
            return None
        return tf.train.SessionRunArgs(
            [self._loss] + ([] if self._batch is None else [self._batch])
        )

    def after_run(self, run_context: Any, run_values: Any) -> None:
        if self._speaks:
            loss, *batch = run_values.results
            self._clock.lap(self._ranks * int(batch[0]) if batch else 0)
            if self._clock.laps % self._every == 0:
                step = int(run_context.session.run(self._step))
                self._report((step,), self._reported, total_loss=float(loss))
                self._reported = self._totals()

    def end(self, session: Session) -> None:
        if self._speaks:
            self._report((), (0, 0, 0.0))

    def _totals(self) -> tuple[int, int, float]:
        timing = self._clock.timing
        return max(0, self._clock.laps - 1), timing.examples, timing.seconds

    def _report(self, step: tuple[int, ...], since: tuple[int, int, float], **data: float) -> None:
        steps, examples, seconds = (
            now - then for now, then in zip(self._totals(), since, strict=True)
        )
        if steps:
            data["steps_per_second"] = steps / seconds
        if examples:
            data["throughput_train"] = examples / seconds
        if data:
            with contextlib.closing(dllogger.JsonBackend(self._path)) as file:
                dllogger.Logger([file, dllogger.StdoutBackend(_label)]).log(step, data)


def _label(step: Any) -> str:
    return f"Step {step[0]}" if step else "Summary"
