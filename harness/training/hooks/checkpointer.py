"""Saves a checkpoint, as a step that all ranks take together."""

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

    Only the chief has a `saver`.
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
        """Call it once the variables are loaded."""
        health, saver = self._run.start.health, self._saver
        norm = saver.begin(session) if saver else 0.0
        self.health = HealthMonitor(
            Health(**health) if health else None, norm, loss_may_rise=self._loss_may_rise
        )
        self._saved_at = time.monotonic()

    def timer_is_due(self) -> bool:
        return 0 < self._options.save_checkpoints_secs <= time.monotonic() - self._saved_at

    def offer(self, metrics: dict[str, float]) -> bool:
        """Whether these metrics are the best yet, which the next `save` then records."""
        name = self._options.keep_best
        if name and metrics:
            sign = -1 if "loss" in name or "error" in name else 1
            best = -math.inf if self._best is None else sign * self._best
            if sign * metrics[name] > best:
                self._best, self._improved = metrics[name], True
        return self._improved

    def save(self, session: Session, step: int, positions: dict[str, Any]) -> None:
        """`positions` is this rank's place in its own data."""
        if step == self.saved_step or not self._run.plan.owns_output_dir:
            return
        if difference := self._set_aside_if_unequal(session, step, positions):
            raise HarnessError(
                f"{difference} Look for a hook that changes weights, for unlike processors or for "
                "faulty hardware, and resume from the last checkpoint."
            )
        name = self._options.keep_best
        best = {name: self._best} if self._improved and name and self._best is not None else {}
        self._start_writing(session, step, positions, best)
        self.saved_step, self._improved = step, False
        self._saved_at = time.monotonic()

    def refuse_drift(self, session: Session, step: int, positions: dict[str, Any]) -> None:
        """Ends the job if a plain `model_fn` has left the ranks with different weights."""
        if difference := self._set_aside_if_unequal(session, step, positions):
            raise InputError(
                f"{difference} The model_fn changes it by something other than gradients, so the "
                "ranks would drift apart. Pass that change through hvd.allreduce, or train on one "
                "rank."
            )

    def failure(self) -> HarnessError | None:
        """The failure of a background write, if one has ended in that."""
        try:
            if self._saver:
                self._saver.check()
        except HarnessError as error:
            return error
        return None

    def wait(self) -> None:
        """No rank may exit sooner: its launcher would then kill the one that is writing."""
        self._cluster.together(lambda: self._saver.wait() if self._saver else None)

    def _set_aside_if_unequal(
        self, session: Session, step: int, positions: dict[str, Any]
    ) -> str | None:
        """If the ranks' weights differ, it keeps rank 0's, and returns sentences that say so."""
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
    """Ranks on one stream have one position. In the sharded order, each has a cursor to add."""
    merged: dict[str, Any] = {}
    for key, place in (pair for positions in everyones for pair in positions.items()):
        if isinstance(place[0], int):
            merged[key] = place
        elif place[0][0] == len(merged.setdefault(key, [])):  # Balanced ranks share a cursor.
            merged[key] += place
    return merged
