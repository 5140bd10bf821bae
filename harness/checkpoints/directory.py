"""The checkpoint files of a directory: adding one atomically, and removing old ones.

A checkpoint is written into `.saving`. Renaming that to `.saved-<step>` commits it. Its files
then move out, and whoever next opens the directory finishes an interrupted move.
"""

import contextlib
import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from harness.checkpoints.manifest import CheckpointState, Unreadable
from harness.storage import atomic
from harness.storage.run_files import BEST_NAME, is_diverged, step_of

_LISTED = re.compile(rb'model\.ckpt-(\d+)"')
_MAX_LIST_BYTES = 1 << 24


class CheckpointDir:
    """A directory of numbered checkpoints, of which the newest `keep` are kept."""

    def __init__(self, path: Path, keep: int = 0) -> None:
        self.path, self._keep = path, keep
        self._staging = path / ".saving"

    def prefix(self, step: int) -> Path:
        return self.path / f"model.ckpt-{step}"

    def steps(self) -> list[int]:
        """The steps that have any file at all, oldest first."""
        return sorted({step for step, _ in _members(self.path)})

    def recover(self) -> None:
        """Clears up after a job that was killed while saving."""
        self.discard_staged()
        for committed in self.path.glob(".saved-*"):
            with contextlib.suppress(Unreadable):  # Verifying the checkpoint will report that.
                self._publish(int(committed.name.removeprefix(".saved-")))

    def stage(self, step: int) -> Path:
        """Returns the prefix to write a new checkpoint to."""
        self.discard_staged()
        self._staging.mkdir(parents=True)
        return self._staging / self.prefix(step).name

    def discard_staged(self) -> None:
        shutil.rmtree(self._staging, ignore_errors=True)

    def commit(self, step: int) -> None:
        for path in [*self._staging.iterdir(), self._staging]:
            atomic.sync(path)
        self._staging.rename(self.path / f".saved-{step}")
        self._publish(step)

    def newest_sound(self, steps: Sequence[int]) -> int | None:
        """The last of these steps from before the run diverged, if it did."""
        states = ((step, Path(f"{self.prefix(step)}.json")) for step in reversed(steps))
        return next((step for step, state in states if not is_diverged(state)), None)

    def set_aside(self, step: int, reason: str = "damaged") -> Path:
        """Moves a checkpoint where it can neither be resumed nor displace a good one."""
        (self.path / reason).mkdir(exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=f"step-{step}-", dir=self.path / reason))
        for path in self._files(step):
            path.rename(folder / path.name)
        return folder

    def link_into(self, step: int, directory: Path) -> None:
        for source in self._files(step):
            atomic.link(source, directory / source.name)

    def name_best(self, name: str, step: int) -> bool:
        """Gives a second prefix to the checkpoint in `best`, or else to that of `step`.

        Returns False, and does nothing, if another program's checkpoint has that prefix.
        """
        index, state = (self.path / f"{name}.{suffix}" for suffix in ("index", "json"))
        if index.exists() and not state.exists():
            return False
        best = CheckpointDir(self.path / BEST_NAME)
        sources = best._files(best.steps()[-1]) if best.steps() else self._files(step)
        for source in sources:
            atomic.link(source, self.path / f"{name}{source.suffix}")
        return True

    def _publish(self, step: int) -> None:
        committed = self.path / f".saved-{step}"
        for path in _index_last([path for _, path in _members(committed)]):
            path.replace(self.path / path.name)
        atomic.sync(self.path)
        state = CheckpointState.read(self.prefix(step))
        if state and state.best:
            CheckpointDir(self.path / BEST_NAME)._replace_all_with(step, self._files(step))
        self._rotate(step)
        shutil.rmtree(committed)

    def _replace_all_with(self, step: int, sources: list[Path]) -> None:
        self.path.mkdir(exist_ok=True)
        for source in sources:
            atomic.link(source, self.path / source.name)
        for other in set(self.steps()) - {step}:
            self._remove(other)
        self._write_list([step])

    def _rotate(self, newest: int) -> None:
        # Like Estimator, leave alone checkpoints that a user has put here by hand.
        listed = {*self._read_list(), newest}
        ours = {step for step, path in _members(self.path) if path.suffix == ".json"}
        steps = [step for step in self.steps() if step in listed or step in ours]
        if not steps:  # A copy of the directory may have caught a save with none of its files.
            return
        sound = self.newest_sound(steps)
        kept = [step for step in steps if step in steps[-self._keep :] or step == sound]
        for step in sorted(set(steps) - set(kept)):
            self._remove(step)
        self._write_list(kept)

    def _remove(self, step: int) -> None:
        # The state goes last, so that an interrupted removal is taken up again.
        for path in sorted(self._files(step), key=lambda path: path.suffix == ".json"):
            path.unlink()

    def _files(self, step: int) -> list[Path]:
        return _index_last([path for found, path in _members(self.path) if found == step])

    def _read_list(self) -> set[int]:
        with contextlib.suppress(OSError), (self.path / "checkpoint").open("rb") as file:
            return set(map(int, _LISTED.findall(file.read(_MAX_LIST_BYTES))))
        return set()

    def _write_list(self, steps: list[int]) -> None:
        """TensorFlow's `checkpoint` file, for other tools. Resuming does not depend on it."""
        lines = [f'model_checkpoint_path: "model.ckpt-{steps[-1]}"\n']
        lines += [f'all_model_checkpoint_paths: "model.ckpt-{step}"\n' for step in steps]
        atomic.write_text(self.path / "checkpoint", "".join(lines))


def _members(directory: Path) -> list[tuple[int, Path]]:
    paths = directory.iterdir() if directory.is_dir() else ()
    return [(step, path) for path in paths if (step := step_of(path.name)) is not None]


def _index_last(paths: list[Path]) -> list[Path]:
    """Other tools take an index file to mean that the rest is there."""
    return sorted(paths, key=lambda path: path.suffix == ".index")
