"""Watches a directory in which another job saves checkpoints, to evaluate each new one."""

import dataclasses
import logging
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from harness.checkpoints import loading
from harness.checkpoints.directory import CheckpointDir
from harness.checkpoints.manifest import Unreadable
from harness.cluster.base import Cluster
from harness.errors import HarnessError
from harness.spec import Watch
from harness.storage import files
from harness.training.options import RunOptions
from harness.training.resume import CheckpointFinder
from harness.training.run_plan import RunPlan

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0


def checkpoint_finders(plan: RunPlan, cluster: Cluster) -> Iterator[CheckpointFinder]:
    """Yields a `CheckpointFinder` for each checkpoint that the job is to run from.

    An ordinary job gets one. A job that watches a directory gets one for each new checkpoint there.
    """
    options, watch = plan.options, plan.job.evaluation.watch
    if watch and options.logs.keeps_results:
        cluster.from_chief(lambda: files.make_directory(options.output_dir, options.output_flag))
    if watch is None or watch.interval_secs is None:
        yield CheckpointFinder(plan, watch)
        return
    follower = _Follower(watch, watch.interval_secs, options)
    try:
        while follower.step < options.num_train_steps:
            found = _Poll(*cluster.from_chief(follower.poll))
            if found.timed_out:
                log.warning(
                    "no new checkpoint has appeared for %g seconds, so evaluation ends.",
                    watch.timeout_secs,
                )
                return
            if found.prefix:
                follower.step = found.step
                yield CheckpointFinder(plan, dataclasses.replace(watch, place=found.prefix))
                follower.release()
    finally:
        follower.release()


class _Poll(NamedTuple):
    step: int = -1
    prefix: str | None = None
    timed_out: bool = False


class _Follower:
    """Polls a watched directory, and keeps the checkpoint under evaluation from being deleted."""

    def __init__(self, watch: Watch, interval: float, options: RunOptions) -> None:
        self._watch, self._interval, self._options = watch, interval, options
        self._store = CheckpointDir(Path(watch.place).expanduser())
        self._held: tempfile.TemporaryDirectory[str] | None = None
        self._idle_since = self._not_before = time.monotonic()
        self._is_announced = False
        # For each step that failed verification, the sizes and modification times of its files.
        self._rejected: dict[int, list[tuple[int, int]]] = {}
        self.step = -1

    def poll(self) -> _Poll:
        """Returns the newest intact checkpoint that is new, or else sleeps briefly."""
        now = time.monotonic()
        if now >= self._not_before:
            steps = [step for step in self._store.steps() if step > self.step]
            for step in reversed(steps):
                if prefix := self._hold(step):
                    self._not_before, self._is_announced = now + self._interval, False
                    return _Poll(step, str(prefix))
            if 0 < self._watch.timeout_secs <= now - self._idle_since:
                if self.step < 0:
                    raise HarnessError(
                        f"{self._watch.flag}: no intact checkpoint appeared in {self._store.path} "
                        f"within {self._watch.timeout_secs:g} seconds. Check the path, or raise "
                        "the timeout."
                    )
                return _Poll(timed_out=True)
        if not self._is_announced:
            log.info("Waiting for a new checkpoint in %s.", self._store.path)
            self._is_announced = True
        time.sleep(_POLL_SECONDS)
        return _Poll()

    def release(self) -> None:
        if self._held:
            self._held.cleanup()
        self._held, self._idle_since = None, time.monotonic()

    def _hold(self, step: int) -> Path | None:
        """Links a checkpoint's files into a temporary directory, and returns its prefix if intact.

        The training job may then delete its own files while they are evaluated.
        """
        if not Path(f"{self._store.prefix(step)}.index").exists():
            return None
        held = tempfile.TemporaryDirectory(prefix=".evaluating-", dir=self._options.output_dir)
        try:
            self._store.link_into(step, Path(held.name))
            prefix = self._verified(step, Path(held.name))
        except FileNotFoundError:  # The training job has already deleted it.
            prefix = None
        if prefix:
            self._held = held
        else:
            held.cleanup()
        return prefix

    def _verified(self, step: int, directory: Path) -> Path | None:
        """Returns the checkpoint's prefix, or None if it is damaged.

        It may only be half written, so it is verified again once its files change.
        """
        state = [(x.st_size, x.st_mtime_ns) for x in map(Path.stat, sorted(directory.iterdir()))]
        if self._rejected.get(step) == state:
            return None
        try:
            return loading.verify(CheckpointDir(directory).prefix(step)).prefix
        except Unreadable as error:
            if step not in self._rejected:
                cause = str(error).replace(str(directory), str(self._store.path))
                log.warning(
                    "the checkpoint of step %d is skipped until its files change: %s", step, cause
                )
            self._rejected[step] = state
            return None
