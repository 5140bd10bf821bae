"""Saving as a step that all ranks take together."""

import math
import time

from harness.checkpoints.manifest import Manifest, State
from harness.checkpoints.saving import BackgroundSaver
from harness.cli.run_flags import RunOptions
from harness.cluster.base import Cluster
from harness.compat import Session
from harness.errors import HarnessError
from harness.training.agreement import Agreement
from harness.training.start import Start


class Checkpointer:
    """Only the chief has a `saver`."""

    def __init__(
        self,
        saver: BackgroundSaver | None,
        cluster: Cluster,
        options: RunOptions,
        start: Start,
        manifest: Manifest,
    ) -> None:
        self._saver, self._cluster, self._options = saver, cluster, options
        self._manifest = manifest
        self._agreement = Agreement(cluster)
        self._best = start.best
        self._improved = False
        self.saved_step = start.step
        self.restart_timer()

    def restart_timer(self) -> None:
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

    def save(self, session: Session, step: int, positions: dict[str, list[int]]) -> None:
        """`positions` is this rank's place in its own data."""
        if step == self.saved_step or self._options.benchmark:
            return
        self._require_agreement(session, step)
        all_positions = self._cluster.gather(positions)
        name = self._options.keep_best
        best = {name: self._best} if self._improved and name and self._best is not None else {}
        merged = {key: place for ranks in all_positions for key, place in ranks.items()}
        state, saver = State(self._manifest, merged, best), self._saver
        self._cluster.together(lambda: saver.start(session, step, state) if saver else None)
        self.saved_step, self._improved = step, False
        self.restart_timer()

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

    def _require_agreement(self, session: Session, step: int) -> None:
        if difference := self._agreement.difference(session):
            self.wait()
            raise HarnessError(
                f"{difference} at step {step}, so nothing was saved. Look for a hook that changes "
                "weights, for unlike processors or for faulty hardware, and resume from the last "
                "checkpoint."
            )
