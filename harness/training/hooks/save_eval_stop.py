"""Decides, with all ranks together, when to evaluate, save and stop."""

import math
import signal
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from harness.cluster.base import describe_failure, first_failure
from harness.compat import Session, tf
from harness.errors import HarnessError, InputError, Stopped
from harness.logs.clock import Clock
from harness.training.hooks.checkpointer import Checkpointer
from harness.training.hooks.scalars import Scalars
from harness.training.hooks.stop_requests import StopRequests
from harness.training.inputs import RankInput
from harness.training.run_state import RunState
from harness.training.train_op import BaseTrainOp, Outcome
from harness.training.workers import Worker

# The ranks sync about this often, but after at most this many micro-batches.
SECONDS_BETWEEN_SYNCS = 0.25
MAX_STEPS_BETWEEN_SYNCS = 8
# Overflows in a row at a loss scale that cannot fall, after which waiting will not help.
MAX_HOPELESS_OVERFLOWS = 10


class _Status(NamedTuple):
    """What one rank tells the others when they all-gather to decide whether to save or stop.

    Attributes:
        signal: The number of the stop signal that the rank has received, or None.
        hook_asks_to_stop: Whether a user's hook has called `request_stop`.
        failure: The rank's error in reading data or writing a checkpoint, as JSON, or None.
        timer_is_due: Whether --save_checkpoints_secs have passed since the last save.
        steps_to_next_sync: After how many micro-batches the rank wants the next all-gather.
    """

    signal: int | None
    hook_asks_to_stop: bool
    failure: list[Any] | None
    timer_is_due: bool
    steps_to_next_sync: int


class SaveEvalStopHook(tf.train.SessionRunHook):
    """The hook that saves, evaluates and stops, at the same step on every rank.

    Signals, failures and timers are local to a rank, so every few steps the ranks sync: they
    all-gather them. If training ended early, `error` is set, for the trainer to raise after the
    last save.

    Args:
        train_op: The train op, whose outcome is fetched with each run.
        data: The training input, whose position goes into checkpoints.
        checkpointer: Saves the checkpoints.
        evaluate: Returns the metrics, given the session, the step and whether it is the last.
        state: The run, and where this launch starts and stops.
        worker: This rank.
        requests: The signals and hooks that have asked this rank to stop.
        clock: The run's clock, which is paused for saving and evaluation.
        sync_every_step: Whether the ranks sync after each micro-batch.
    """

    def __init__(
        self,
        train_op: BaseTrainOp,
        data: RankInput,
        checkpointer: Checkpointer,
        evaluate: Callable[[Session, int, bool], dict[str, float]],
        *,
        state: RunState,
        worker: Worker,
        requests: StopRequests,
        clock: Clock,
        sync_every_step: bool,
    ) -> None:
        device = worker.compute_options.device
        self._scalars = Scalars(train_op.outcome._replace(totals={}, logged={}), device)
        self._fetches = tf.train.SessionRunArgs((self._scalars.fetches, data.feed.position))
        self._data, self._checkpointer, self._evaluate = data, checkpointer, evaluate
        self._options, self._cluster, self._requests = state.plan.options, worker.cluster, requests
        self._clock, self._loss_scaling = clock, worker.compute_options.loss_scaling
        self._max_gap = 1 if sync_every_step else MAX_STEPS_BETWEEN_SYNCS
        self._stop_step, self._offset = state.stop_step, state.start.offset
        self._steps_to_sync = 1
        # A GPU would idle during a sync, so there the all-gather overlaps the next micro-batch.
        # That delays a stop by one micro-batch, which on a CPU could exceed a scheduler's grace
        # period.
        self._syncs_early = worker.compute_options.device == "gpu" and not sync_every_step
        self._pending: Callable[[], list[Any]] | None = None
        self._step_seconds: float | None = None
        self._train_op = train_op
        self._hopeless_overflows = self._runs = 0
        self._positions: dict[str, Any] = {}
        self._has_session = self.requested_stop = False
        self.step = checkpointer.saved_step
        self.error: HarnessError | None = None

    def after_create_session(self, session: Session, coord: Any) -> None:
        if self._has_session:
            # Estimator's own recovery would restart this rank alone, from stale weights.
            raise HarnessError(
                "TensorFlow aborted the training session. Run the same command again to resume "
                "from the last checkpoint."
            )
        self._has_session = True
        self._data.start(session)
        self._checkpointer.begin(session)

    def before_run(self, run_context: Any) -> Any:
        self._cluster.note_progress(f"computing step {self.step + 1}", self._step_seconds is None)
        if self._syncs_early and self._steps_to_sync == 1:
            self._pending = self._cluster.gather_later(self._status())
        self._began = time.monotonic()
        return self._fetches

    def after_run(self, run_context: Any, run_values: Any) -> None:
        outcome, position = self._scalars.unpack(run_values.results[0]), run_values.results[1]
        options, self._step_seconds = self._options, time.monotonic() - self._began
        pending, self._pending = self._pending, None
        self.step = step = int(outcome.step)
        self._watch_skips(outcome)
        if outcome.applied:
            self._checkpointer.health.add(float(outcome.loss))
        if outcome.applied or (outcome.skipped and not self.error):
            # A stop in the middle of an update discards it, and the next launch repeats it.
            self._positions = self._data.saved_position(position.tolist())
        self._runs += 1
        # Check after runs 1, 2, 4, 8 and so on, since a warm-up may change no weight at first. Each
        # save checks too.
        if self._train_op.may_drift and self._runs.bit_count() == 1:
            self._checkpointer.refuse_drift(run_context.session, step, self._positions)

        def due(every: int) -> bool:
            return bool(outcome.applied and every and (place % every == 0 or finished))

        place = step + self._offset
        finished = place >= options.num_train_steps
        stop = step >= self._stop_step or self.error is not None
        save = due(options.checkpoints.save_checkpoints_steps)
        # If a skipped update is made again, a stop before that would lose it.
        self._steps_to_sync -= not (outcome.skipped and self._train_op.repeats_skipped_updates)
        if self._steps_to_sync == 0 and not stop:
            stop, timer_is_due = self._sync(pending)
            save |= timer_is_due
        if due(options.eval_every_steps) and not self.error:
            with self._clock.paused("evaluation"):
                save |= self._evaluate_for_best(run_context.session, finished)
        if save:
            with self._clock.paused("saving"):
                self._checkpointer.save(run_context.session, step, self._positions)
        self.requested_stop = stop or self.error is not None
        if self.requested_stop:
            run_context.request_stop()

    def end(self, session: Session) -> None:
        self._checkpointer.save(session, self.step, self._positions)
        self._checkpointer.wait()
        if self._options.infers and not self.error:
            self._sync()  # A signal during the last step or save still cancels the evaluation.

    def _evaluate_for_best(self, session: Session, is_last: bool) -> bool:
        try:
            return self._checkpointer.offer(self._evaluate(session, self.step, is_last))
        except HarnessError as error:  # Every rank gets it, and the weights are worth saving.
            self.error = error
            return False

    def _watch_skips(self, outcome: Outcome) -> None:
        if outcome.applied:
            self._hopeless_overflows = 0
        elif outcome.skipped:
            self.error = first_failure(self._cluster.gather(describe_failure(self._data.failure)))
            is_static = self._loss_scaling == "static"
            if self.error or (outcome.loss_scale > 1 and not is_static):
                return
            self._hopeless_overflows += 1
            if not self._loss_scaling or self._hopeless_overflows >= MAX_HOPELESS_OVERFLOWS:
                self._checkpointer.health.add(float(outcome.loss))
                self.error = InputError(
                    f"the gradient of step {self.step + 1} is not finite (the loss is "
                    f"{outcome.loss}), so training stopped before applying it. Lower the learning "
                    f"rate{' or --static_loss_scale' * is_static}, lengthen the warm-up or train "
                    "in float32."
                )

    def _status(self) -> _Status:
        """Returns this rank's stop requests, failure and save timer, for the ranks to all-gather.

        It also proposes after how many micro-batches they should next do so.
        """
        fitting = int(SECONDS_BETWEEN_SYNCS / (self._step_seconds or math.inf))
        return _Status(
            self._requests.signal,
            self._requests.by_hook,
            describe_failure(self._data.failure or self._checkpointer.failure()),
            self._checkpointer.timer_is_due(),
            min(max(fitting, 1), self._max_gap),
        )

    def _sync(self, pending: Callable[[], list[Any]] | None = None) -> tuple[bool, bool]:
        """All-gathers the ranks' stop requests, failures and save timers, so that all decide alike.

        It sets `error` if any rank has failed or received a signal, and schedules the next call.

        Args:
            pending: A function that finishes an all-gather which has already begun, or None to make
                a new one.

        Returns:
            Whether to stop, and whether the chief's timer asks for a checkpoint.
        """
        gathered = pending() if pending else self._cluster.gather(self._status())
        statuses = [_Status(*status) for status in gathered]
        self._steps_to_sync = min(status.steps_to_next_sync for status in statuses)
        self.error = first_failure([status.failure for status in statuses]) or self._stopped(
            statuses
        )
        stop = self.error is not None or any(status.hook_asks_to_stop for status in statuses)
        return stop, statuses[0].timer_is_due

    def _stopped(self, statuses: list[_Status]) -> Stopped | None:
        for rank, status in enumerate(statuses):
            if status.signal:
                saved = "which is saved" if self.step else "before the first update"
                saved = "of a benchmark" if self._options.benchmark else saved
                return Stopped(
                    f"sending {signal.Signals(status.signal).name} to rank {rank} stopped training "
                    f"at step {self.step}, {saved}. Run the same command again to continue.",
                    status.signal,
                )
        return None
