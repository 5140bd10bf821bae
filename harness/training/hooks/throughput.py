"""`ThroughputHook`, which logs losses and throughput while training."""

import math
from dataclasses import dataclass
from typing import Any

from harness.compat import Session, tf
from harness.data.pipeline import Feed
from harness.logs.clock import Clock
from harness.logs.progress import Progress
from harness.logs.style import Lap, Update
from harness.training.hooks.scalars import Scalars
from harness.training.hooks.time_breakdown import TimeBreakdown
from harness.training.run_state import RunState
from harness.training.train_op import BaseTrainOp, Cost, Outcome
from harness.training.workers import Worker


@dataclass
class _Interval:
    """Running totals over the weight updates since the last line of the training log.

    The next line's throughput, mean loss and input wait are computed from them.
    """

    updates: int = 0
    examples: int = 0
    seconds: float = 0.0
    tokens: float = 0.0
    input_wait: float = 0.0
    loss: float = 0.0
    micro_batches: int = 0


class ThroughputHook(tf.train.SessionRunHook):
    """Times each weight update, and reports the throughput and losses to DLLogger and TensorBoard.

    Args:
        train_op: Holds the tensors with each step's loss, outcome and cost.
        feed: The input's tensors, which tell how long a step waited for data.
        state: The run, which says how often to log, and the global batch size.
        worker: This rank, whose reporter writes the logs.
        clock: Times the updates.
        progress: The console's progress display.
    """

    def __init__(
        self,
        train_op: BaseTrainOp,
        feed: Feed,
        state: RunState,
        worker: Worker,
        clock: Clock,
        progress: Progress,
    ) -> None:
        options, compute = state.plan.options, worker.compute_options
        self._scalars = Scalars(
            (train_op.outcome, train_op.cost, feed.wait_seconds), compute.device
        )
        self._fetches = tf.train.SessionRunArgs(self._scalars.fetches)
        self._clock, self._reporter, self._progress = clock, worker.reporter, progress
        self._every, self._loss_scaling = options.debug.display_loss_steps, compute.loss_scaling
        self._global_batch = state.manifest.settings.get("global_batch", 0)
        self._breakdown = TimeBreakdown(clock, worker, options.benchmark, train_op.gradient_bytes)
        self._interval = _Interval()
        self._losses: list[float] = []
        self._costs: list[Cost] = []
        self._waited = 0.0
        self._last_average: float | None = None

    def after_create_session(self, session: Session, coord: Any) -> None:
        self._clock.start()

    def before_run(self, run_context: Any) -> Any:
        return self._fetches

    def after_run(self, run_context: Any, run_values: Any) -> None:
        outcome, cost, waited = self._scalars.unpack(run_values.results)
        self._costs.append(cost)
        self._waited += float(waited)
        self._losses.append(float(outcome.loss))
        if not (outcome.applied or outcome.skipped):
            return
        interval, clock = self._interval, self._clock
        examples = int(outcome.totals.get("examples", self._global_batch))
        # An overflow costs a whole update's work, so it counts for speed but not for loss.
        lap = Lap(clock.laps, examples, clock.lap(examples, self._waited), clock.is_warm)
        interval.seconds += lap.seconds
        interval.input_wait += self._waited
        interval.updates += 1
        interval.examples += examples
        interval.tokens += float(outcome.totals.get("tokens", 0))
        self._breakdown.add(int(outcome.step), lap, self._costs)
        losses, self._losses, self._costs, self._waited = self._losses, [], [], 0.0
        if outcome.applied:
            interval.loss += sum(losses)
            interval.micro_batches += len(losses)
            self._last_average = interval.loss / interval.micro_batches
            self._report(outcome, lap)
        self._breakdown.record_if_due()

    def end(self, session: Session) -> None:
        self._breakdown.record()
        self._reporter.trained(self._clock.timing, self._last_average)

    def _report(self, outcome: Outcome, lap: Lap) -> None:
        step = int(outcome.step)
        self._progress.update(step)
        values = {name: float(value) for name, value in outcome.logged.items()}
        values["total_loss"] = float(outcome.loss)
        if not math.isnan(outcome.learning_rate):  # A model's own train op does not tell it.
            values["learning_rate"] = float(str(outcome.learning_rate))  # float32's shortest digits
        totals = {name: float(value) for name, value in outcome.totals.items()}
        is_due = step == 1 or step % self._every == 0
        interval = self._end_interval(values, outcome) if is_due else None
        self._reporter.updated(Update(step, lap, values, totals, interval))

    def _end_interval(self, values: dict[str, float], outcome: Outcome) -> dict[str, float]:
        interval, self._interval = self._interval, _Interval()
        data = {
            "throughput_train": interval.examples / interval.seconds,
            **values,
            "avg_loss_step": interval.loss / interval.micro_batches,
        }
        if "learning_rate" in data:
            data["learning_rate"] = data.pop("learning_rate")  # NVIDIA's lines have it here.
        if self._loss_scaling:
            data["loss_scaler"] = int(outcome.loss_scale)
        if interval.tokens:
            data["tokens_per_second"] = interval.tokens / interval.seconds
        data["input_wait"] = interval.input_wait / interval.updates
        return data
