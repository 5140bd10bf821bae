"""Saves checkpoints. All ranks take part in each save, and the chief writes the files."""

import math
import time
from collections.abc import Callable
from typing import Any

from harness.checkpoints.health import Health, HealthMonitor
from harness.checkpoints.manifest import CheckpointState
from harness.checkpoints.rank_states import RankState
from harness.checkpoints.saving import BackgroundSaver
from harness.cluster.base import Cluster
from harness.compat import Session
from harness.errors import HarnessError, InputError
from harness.storage.run_files import DISAGREED_NAME
from harness.training.hooks.replica_check import ReplicaCheck
from harness.training.run_state import RunState


class Checkpointer:
    """Saves checkpoints, and tracks the best metric for --keep_best.

    Args:
        saver: Writes the files. It is None on all ranks but the chief.
        cluster: The ranks, which must all call `save` and `wait` together.
        run: The run, and the checkpoint that it started from.
        rank_states: Given the session, returns each rank's state outside the checkpoint's
            variables, such as that of its iterator.
        loss_may_rise: Whether a large rise of the loss is normal, as for a GAN. Otherwise it marks
            the checkpoint as diverged.
    """

    def __init__(
        self,
        saver: BackgroundSaver | None,
        cluster: Cluster,
        run: RunState,
        rank_states: Callable[[Session], list[RankState]],
        loss_may_rise: bool,
    ) -> None:
        self._rank_states, self._loss_may_rise = rank_states, loss_may_rise
        self._saver, self._cluster, self._run = saver, cluster, run
        self._options = run.plan.options.checkpoints
        self._replicas = ReplicaCheck(cluster)
        self._best = run.start.best
        self._improved = False
        self.saved_step = run.start.step

    def begin(self, session: Session) -> None:
        """Starts the --save_checkpoints_secs timer, and creates `health`, the divergence monitor.

        Call it once the variables are loaded in `session`.
        """
        health, saver = self._run.start.health, self._saver
        norm = saver.begin(session) if saver else 0.0
        self.health = HealthMonitor(
            Health(**health) if health else None, norm, loss_may_rise=self._loss_may_rise
        )
        self._saved_at = time.monotonic()

    def timer_is_due(self) -> bool:
        """Returns whether --save_checkpoints_secs have passed since the last save."""
        return 0 < self._options.save_checkpoints_secs <= time.monotonic() - self._saved_at

    def offer(self, metrics: dict[str, float]) -> bool:
        """Compares an evaluation's --keep_best metric with the best so far, and keeps the better.

        It returns whether there is a new best value whose checkpoint has not been saved yet. The
        caller should then call `save`.
        """
        name = self._options.keep_best
        if name and metrics:
            sign = -1 if "loss" in name or "error" in name else 1
            best = -math.inf if self._best is None else sign * self._best
            if sign * metrics[name] > best:
                self._best, self._improved = metrics[name], True
        return self._improved

    def save(self, session: Session, step: int, positions: dict[str, Any]) -> None:
        """Checks that the ranks' weights are equal, and starts writing the checkpoint of `step`.

        `positions` is this rank's position in its training data.

        Every rank must call it. It raises `HarnessError` if the weights differ. It does nothing if
        that step is already saved, or if the job saves no checkpoints, as in a benchmark.
        """
        if step == self.saved_step or not self._run.plan.owns_output_dir:
            return
        if difference := self._set_aside_if_unequal(session, step, positions):
            raise HarnessError(
                f"{difference} Look for a hook that changes weights, for ranks on different kinds "
                "of processor, or for faulty hardware. Then resume from the last checkpoint."
            )
        name = self._options.keep_best
        best = {name: self._best} if self._improved and name and self._best is not None else {}
        self._start_writing(session, step, positions, best)
        self.saved_step, self._improved = step, False
        self._saved_at = time.monotonic()

    def refuse_drift(self, session: Session, step: int, positions: dict[str, Any]) -> None:
        """Raises `InputError` if the ranks' trainable variables are no longer equal.

        That happens if a `model_fn` with its own train op changes a weight by something other than
        the averaged gradients. Rank 0's weights are first saved in a separate directory. Every rank
        must call it.

        Args:
            session: The training session.
            step: The current global step.
            positions: This rank's position in its training data, for that checkpoint.
        """
        if difference := self._set_aside_if_unequal(session, step, positions):
            raise InputError(
                f"{difference} The model_fn changes that variable by something other than "
                "gradients, so the ranks would drift apart. Pass that change through "
                "hvd.allreduce, or train on one rank."
            )

    def failure(self) -> HarnessError | None:
        """Returns the error of a failed background write, or None."""
        try:
            if self._saver:
                self._saver.check()
        except HarnessError as error:
            return error
        return None

    def wait(self) -> None:
        """Waits on every rank until the chief has finished writing.

        If another rank exited sooner, the launcher would kill the chief in the middle of the write.
        """
        self._cluster.together(lambda: self._saver.wait() if self._saver else None)

    def _set_aside_if_unequal(
        self, session: Session, step: int, positions: dict[str, Any]
    ) -> str | None:
        """Returns None if all ranks' weights are equal, or else a message that says which differ.

        If they differ and the job saves checkpoints, it also saves rank 0's weights in a
        subdirectory, from which the run does not resume. That checkpoint gets `step` and the data
        `positions`. Every rank must call it.
        """
        if not (difference := self._replicas.difference(session)):
            return None
        if not self._run.plan.owns_output_dir:
            return f"{difference} at step {step}."
        self._start_writing(session, step, positions, {}, aside=DISAGREED_NAME)
        self.wait()
        place = self._run.plan.options.output_dir / DISAGREED_NAME
        return f"{difference} at step {step}. Rank 0's weights are set aside in {place}."

    def _start_writing(
        self,
        session: Session,
        step: int,
        positions: dict[str, Any],
        best: dict[str, float],
        aside: str | None = None,
    ) -> None:
        merged = _merged(self._cluster.gather(positions))
        judge, saver = self.health.judge(), self._saver

        def state(norm: float) -> CheckpointState:
            return CheckpointState(self._run.manifest, merged, best, judge(norm))

        ranks = self._rank_states(session)
        self._cluster.together(
            lambda: saver.start(session, step, state, ranks, aside) if saver else None
        )


def _merged(everyones: list[dict[str, Any]]) -> dict[str, Any]:
    """Merges the ranks' positions in the training data into the one dict that a checkpoint stores.

    `everyones` has a dict for each rank, in rank order, that maps a data source's fingerprint to a
    position. Ranks that follow one shared stream have the same position, a list of integers, which
    is kept once. Ranks that each read their own part of the files have cursors, which are
    concatenated.
    """
    merged: dict[str, Any] = {}
    for key, place in (pair for positions in everyones for pair in positions.items()):
        if isinstance(place[0], int):
            merged[key] = place
        elif place[0][0] == len(merged.setdefault(key, [])):  # Balanced ranks share a cursor.
            merged[key] += place
    return merged
