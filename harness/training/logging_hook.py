"""Logs losses and throughput while training."""

from dataclasses import dataclass
from typing import Any

from harness.compat import Session, tf
from harness.data.pipeline import Feed
from harness.reporting.clock import Clock
from harness.reporting.progress import Progress
from harness.reporting.reporter import Reporter
from harness.training.train_op import Outcome


@dataclass
class _Interval:
    """Sums since the last record."""

    updates: int = 0
    seconds: float = 0.0
    tokens: float = 0.0
    input_wait: float = 0.0
    loss: float = 0.0
    micro_batches: int = 0


@dataclass(frozen=True)
class LogSettings:
    every: int
    global_batch: int
    loss_scaling: bool


class LoggingHook(tf.train.SessionRunHook):
    def __init__(
        self,
        outcome: Outcome,
        feed: Feed,
        settings: LogSettings,
        clock: Clock,
        reporter: Reporter,
        progress: Progress,
    ) -> None:
        self._fetches = tf.train.SessionRunArgs((outcome, feed.wait_seconds))
        self._settings, self._clock = settings, clock
        self._reporter, self._progress = reporter, progress
        self._interval = _Interval()
        self._losses: list[float] = []
        self._last_average: float | None = None

    def after_create_session(self, session: Session, coord: Any) -> None:
        self._clock.start()

    def before_run(self, run_context: Any) -> Any:
        return self._fetches

    def after_run(self, run_context: Any, run_values: Any) -> None:
        outcome, waited = run_values.results
        interval = self._interval
        interval.input_wait += float(waited)
        self._losses.append(float(outcome.loss))
        if not (outcome.applied or outcome.skipped):
            return
        # An overflow costs a whole update's work, so it counts for speed but not for loss.
        interval.seconds += self._clock.lap(self._settings.global_batch)
        interval.updates += 1
        interval.tokens += float(outcome.tokens)
        losses, self._losses = self._losses, []
        if outcome.applied:
            interval.loss += sum(losses)
            interval.micro_batches += len(losses)
            step = int(outcome.step)
            self._progress.update(step)
            if step == 1 or step % self._settings.every == 0:
                self._log(step, outcome)

    def end(self, session: Session) -> None:
        warm_up = f"its first {self._clock.warm_up_laps} updates are"
        self._reporter.throughput("throughput_train", "Training", self._clock.timing, warm_up)
        if self._last_average is not None:
            self._reporter.summary("total_loss", self._last_average)

    def _log(self, step: int, outcome: Outcome) -> None:
        interval, self._interval = self._interval, _Interval()
        self._last_average = interval.loss / interval.micro_batches
        data = {
            "throughput_train": interval.updates * self._settings.global_batch / interval.seconds,
            **{name: float(value) for name, value in outcome.logged.items()},
            "total_loss": float(outcome.loss),
            "avg_loss_step": self._last_average,
            "learning_rate": float(str(outcome.learning_rate)),  # float32's shortest digits
        }
        if self._settings.loss_scaling:
            data["loss_scaler"] = int(outcome.loss_scale)
        if interval.tokens:
            data["tokens_per_second"] = interval.tokens / interval.seconds
        data["input_wait"] = interval.input_wait / interval.updates
        self._reporter.update(step, data)
