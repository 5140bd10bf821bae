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
    """Yields a `CheckpointFinder` for each checkpoint that the job in `plan` is to run from.

    An ordinary job gets one. A job that watches another job's directory waits, and gets one for
    each new checkpoint there, until the last training step or a timeout. Every rank must iterate.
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
    """Polls another job's checkpoint directory for new checkpoints to evaluate.

    It links each one's files into a temporary directory until `release`, so that the training job
    may delete its own.

    Args:
        watch: The directory, and how long to wait for a new checkpoint.
        interval: The least number of seconds between two checkpoints that `poll` returns.
        options: The flags of this job, whose --output_dir holds the temporary directory.
    """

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
        """Returns a `_Poll` with the newest intact checkpoint whose step is above `self.step`.

        If there is none, or the interval has not passed, it sleeps for a second and returns a
        `_Poll` with no prefix. After the timeout it returns one with `timed_out` set, or raises
        `HarnessError` if no checkpoint ever appeared.
        """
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
        """Links the files of the checkpoint of `step` into a temporary directory, until `release`.

        The training job may then delete its own files while they are evaluated. It returns the
        linked checkpoint's prefix, or None if the checkpoint is missing or damaged.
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
        """Returns the prefix of the checkpoint of `step` in `directory`, or None if it is damaged.

        A damaged one may only be half written, so a later call verifies it again if its files
        change.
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
