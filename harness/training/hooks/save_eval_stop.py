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

# Ranks vote about this often, but after at most this many micro-batches.
SECONDS_BETWEEN_VOTES = 0.25
MAX_STEPS_BETWEEN_VOTES = 8
# Overflows in a row at a loss scale that cannot fall, after which waiting will not help.
MAX_HOPELESS_OVERFLOWS = 10


class _Vote(NamedTuple):
    signal: int | None
    hook_asks_to_stop: bool
    failure: list[Any] | None
    timer_is_due: bool
    steps_to_next_vote: int


class SaveEvalStopHook(tf.train.SessionRunHook):
    """The hook that saves, evaluates and stops, at the same step on every rank.

    Signals, failures and timers are local to a rank, so the ranks exchange them in a vote every few
    steps. `error` is set if training ended early, for the trainer to raise after the last save.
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
        vote_every_step: bool,
    ) -> None:
        device = worker.compute_options.device
        self._scalars = Scalars(train_op.outcome._replace(totals={}, logged={}), device)
        self._fetches = tf.train.SessionRunArgs((self._scalars.fetches, data.feed.position))
        self._data, self._checkpointer, self._evaluate = data, checkpointer, evaluate
        self._options, self._cluster, self._requests = state.plan.options, worker.cluster, requests
        self._clock, self._loss_scaling = clock, worker.compute_options.loss_scaling
        self._max_gap = 1 if vote_every_step else MAX_STEPS_BETWEEN_VOTES
        self._stop_step, self._offset = state.stop_step, state.start.offset
        self._steps_to_vote = 1
        # A GPU would idle through a vote, so its ballots travel while the micro-batch runs. That
        # delays a stop by one micro-batch, which on a CPU could outlast a scheduler's patience.
        self._votes_early = worker.compute_options.device == "gpu" and not vote_every_step
        self._ballots: Callable[[], list[Any]] | None = None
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
            raise HarnessError("TensorFlow aborted the session. Run the same command again.")
        self._has_session = True
        self._data.start(session)
        self._checkpointer.begin(session)

    def before_run(self, run_context: Any) -> Any:
        self._cluster.note_progress(f"computing step {self.step + 1}", self._step_seconds is None)
        if self._votes_early and self._steps_to_vote == 1:
            self._ballots = self._cluster.gather_later(self._ballot())
        self._began = time.monotonic()
        return self._fetches

    def after_run(self, run_context: Any, run_values: Any) -> None:
        outcome, position = self._scalars.unpack(run_values.results[0]), run_values.results[1]
        options, self._step_seconds = self._options, time.monotonic() - self._began
        ballots, self._ballots = self._ballots, None
        self.step = step = int(outcome.step)
        self._watch_skips(outcome)
        if outcome.applied:
            self._checkpointer.health.add(float(outcome.loss))
        if outcome.applied or (outcome.skipped and not self.error):
            # A stop in the middle of an update drops it, and the next start makes it again.
            self._positions = self._data.saved_position(position.tolist())
        self._runs += 1
        # At each doubling, since a warm-up may move nothing at first. Each save checks too.
        if self._train_op.may_drift and self._runs.bit_count() == 1:
            self._checkpointer.refuse_drift(run_context.session, step, self._positions)

        def due(every: int) -> bool:
            return bool(outcome.applied and every and (place % every == 0 or finished))

        place = step + self._offset
        finished = place >= options.num_train_steps
        stop = step >= self._stop_step or self.error is not None
        save = due(options.checkpoints.save_checkpoints_steps)
        # If a skipped update is made again, a stop before that would lose it.
        self._steps_to_vote -= not (outcome.skipped and self._train_op.repeats_skipped_updates)
        if self._steps_to_vote == 0 and not stop:
            stop, timer_is_due = self._vote(ballots)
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
            self._vote()  # A signal during the last step or save still cancels the evaluation.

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

    def _ballot(self) -> _Vote:
        fitting = int(SECONDS_BETWEEN_VOTES / (self._step_seconds or math.inf))
        return _Vote(
            self._requests.signal,
            self._requests.by_hook,
            describe_failure(self._data.failure or self._checkpointer.failure()),
            self._checkpointer.timer_is_due(),
            min(max(fitting, 1), self._max_gap),
        )

    def _vote(self, ballots: Callable[[], list[Any]] | None = None) -> tuple[bool, bool]:
        """Whether to stop, and whether the chief's timer asks for a checkpoint."""
        cast = ballots() if ballots else self._cluster.gather(self._ballot())
        votes = [_Vote(*vote) for vote in cast]
        self._steps_to_vote = min(vote.steps_to_next_vote for vote in votes)
        self.error = first_failure([vote.failure for vote in votes]) or self._stopped(votes)
        stop = self.error is not None or any(vote.hook_asks_to_stop for vote in votes)
        return stop, votes[0].timer_is_due

    def _stopped(self, votes: list[_Vote]) -> Stopped | None:
        for rank, vote in enumerate(votes):
            if vote.signal:
                saved = "which is saved" if self.step else "before the first update"
                saved = "of a benchmark" if self._options.benchmark else saved
                return Stopped(
                    f"{signal.Signals(vote.signal).name} to rank {rank} stopped training at step "
                    f"{self.step}, {saved}. Run the same command again to continue.",
                    vote.signal,
                )
        return None
