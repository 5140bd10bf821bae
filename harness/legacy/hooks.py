"""What our opt-in flags add to the training of each of the script's Estimators."""

import contextlib
import functools
import os
import signal
import sys
from pathlib import Path
from typing import Any, NoReturn

from harness.compat import Session, Tensor, change_training_specs, estimator, tf
from harness.legacy.options import Options
from harness.logs import dllogger
from harness.logs.clock import Clock
from harness.training.hooks.stop_requests import StopRequests


def add_to_estimators(options: Options) -> None:
    if not (options.throughput_log or options.checkpoint_on_sigterm):
        return
    requests = StopRequests()
    original_train = estimator.Estimator.train

    @functools.wraps(original_train)
    def train(*arguments: Any, **keywords: Any) -> Any:
        with requests.listening() if options.checkpoint_on_sigterm else contextlib.nullcontext():
            result = original_train(*arguments, **keywords)
        if requests.signal:  # It came after the last step.
            sys.exit(128 + requests.signal)
        return result

    def add_hooks(owner: Any, inputs: list[Tensor], spec: Any) -> Any:
        hooks = list(spec.training_hooks)
        if options.throughput_log:
            path, every = Path(options.throughput_log), options.throughput_every_steps
            hooks.append(_ThroughputHook(inputs, spec.loss, path, every))
        if options.checkpoint_on_sigterm:
            hooks.append(_SignalHook(requests, spec.scaffold, owner.config))
        return spec._replace(training_hooks=hooks)

    estimator.Estimator.train = train
    change_training_specs(add_hooks)


def _horovod() -> Any:
    """Horovod, if the ranks train the current graph together."""
    hvd: Any = sys.modules.get("horovod.tensorflow")
    kinds = {op.type for op in tf.get_default_graph().get_operations()}
    return (
        hvd if kinds & {"HorovodAllreduce", "HorovodGroupedAllreduce", "HorovodAllgather"} else None
    )


class _ThroughputHook(tf.train.SessionRunHook):
    def __init__(self, inputs: list[Any], loss: Tensor, path: Path, every: int) -> None:
        self._inputs, self._loss, self._path, self._every = inputs, loss, path, every

    def begin(self) -> None:
        hvd = _horovod()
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


class _SignalHook(tf.train.SessionRunHook):
    """The ranks vote with each step, so that all leave after the same one."""

    def __init__(self, requests: StopRequests, scaffold: Any, config: Any) -> None:
        self._requests, self._scaffold, self._config = requests, scaffold, config

    def begin(self) -> None:
        hvd = _horovod()
        self._saves = hvd.rank() == 0 if hvd else self._config.is_chief
        self._step = tf.train.get_global_step()
        with tf.device("/cpu:0"):
            self._own = tf.placeholder_with_default(0, [], name="harness_signal")
            self._votes = hvd.allgather(self._own[None]) if hvd else self._own[None]

    def before_run(self, run_context: Any) -> Any:
        return tf.train.SessionRunArgs(self._votes, {self._own: self._requests.signal or 0})

    def after_run(self, run_context: Any, run_values: Any) -> None:
        if number := int(run_values.results.max()):
            self._leave(run_context.session, number)

    def _leave(self, session: Session, number: int) -> NoReturn:
        """Ends the script, which would otherwise go on as if training were complete."""
        if self._saves:
            saver = self._scaffold.saver or session.graph.get_collection(tf.GraphKeys.SAVERS)[0]
            prefix = os.path.join(self._config.model_dir, "model.ckpt")
            saved = saver.save(session, prefix, global_step=self._step)
            with contextlib.suppress(OSError):  # The launcher may be gone, with its pipe.
                print(f"{signal.Signals(number).name}: saved {saved}", file=sys.stderr, flush=True)
        # A launcher kills the other ranks once one has left, so none leaves before the save.
        session.run(self._votes)
        sys.exit(128 + number)
