"""Adds checkpoints to a directory atomically, and removes old ones.

A checkpoint is written into the subdirectory `.saving`. Renaming that to `.saved-<step>` commits
it. Its files are then moved up, and `CheckpointDir.recover` finishes a move that was interrupted.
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
    """A directory of model.ckpt-N checkpoints, to which new ones are added atomically.

    To save one, write it to the prefix that `stage` returns, and then call `commit`. Committing
    deletes old checkpoints, except the newest `keep` and the newest one that was saved before
    training diverged. If `keep` is 0, all are kept.
    """

    def __init__(self, path: Path, keep: int = 0) -> None:
        self.path, self._keep = path, keep
        self._staging = path / ".saving"

    def prefix(self, step: int) -> Path:
        """Returns the path prefix of the checkpoint of `step`."""
        return self.path / f"model.ckpt-{step}"

    def steps(self) -> list[int]:
        """Returns the steps that have any checkpoint file, complete or not, in ascending order."""
        return sorted({step for step, _ in _members(self.path)})

    def recover(self) -> None:
        """Cleans up after a job that was killed while saving.

        A checkpoint that was fully written is moved into place, and a partly written one is
        deleted.
        """
        self.discard_staged()
        for committed in self.path.glob(".saved-*"):
            with contextlib.suppress(Unreadable):  # Verifying the checkpoint will report that.
                self._publish(int(committed.name.removeprefix(".saved-")))

    def stage(self, step: int) -> Path:
        """Creates an empty staging directory, and returns the prefix in it for `step`'s checkpoint.

        Write the checkpoint's files to that prefix, and then call `commit`.
        """
        self.discard_staged()
        self._staging.mkdir(parents=True)
        return self._staging / self.prefix(step).name

    def discard_staged(self) -> None:
        """Deletes the staging directory, with any checkpoint in it that was not committed."""
        shutil.rmtree(self._staging, ignore_errors=True)

    def commit(self, step: int) -> None:
        """Syncs the staged checkpoint to the disk, moves it into place, and removes old ones."""
        for path in [*self._staging.iterdir(), self._staging]:
            atomic.sync(path)
        self._staging.rename(self.path / f".saved-{step}")
        self._publish(step)

    def newest_sound(self, steps: Sequence[int]) -> int | None:
        """Returns the last of the ascending `steps` at which training had not diverged, or None.

        It goes by the mark in each checkpoint's .json file, and does not check for damage.
        """
        states = ((step, Path(f"{self.prefix(step)}.json")) for step in reversed(steps))
        return next((step for step, state in states if not is_diverged(state)), None)

    def set_aside(self, step: int, reason: str = "damaged") -> Path:
        """Moves a checkpoint to a new folder in the subdirectory `reason`, and returns the folder.

        There it is not resumed from, and does not count toward the checkpoints that are kept.
        """
        (self.path / reason).mkdir(exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=f"step-{step}-", dir=self.path / reason))
        for path in self._files(step):
            path.rename(folder / path.name)
        return folder

    def link_into(self, step: int, directory: Path) -> None:
        """Hard-links or copies the files of the checkpoint of `step` into `directory`."""
        for source in self._files(step):
            atomic.link(source, directory / source.name)

    def name_best(self, name: str, step: int) -> bool:
        """Gives the best checkpoint a second prefix in this directory, by hard links or copies.

        Args:
            name: The new prefix. The files are called NAME.index, NAME.meta and so on.
            step: The step of the checkpoint to use if the subdirectory `best` holds none.

        Returns:
            True, or False if nothing was linked because another program's checkpoint has that
            prefix.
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
        """Deletes all but the newest `keep` checkpoints, and rewrites the `checkpoint` file.

        It also spares the newest checkpoint that is not marked as diverged, and any that was copied
        here by hand without a .json file. `newest` is the step that has just been saved.
        """
        # Like Estimator, leave alone checkpoints that a user has put here by hand.
        listed = {*self._read_list(), newest}
        ours = {step for step, path in _members(self.path) if path.suffix == ".json"}
        steps = [step for step in self.steps() if step in listed or step in ours]
        if not steps:  # A copy that was made during a save may have none of its files.
            return
        sound = self.newest_sound(steps)
        kept = [step for step in steps if step in steps[-self._keep :] or step == sound]
        for step in sorted(set(steps) - set(kept)):
            self._remove(step)
        self._write_list(kept)

    def _remove(self, step: int) -> None:
        # The .json file goes last, so that the next rotation finishes an interrupted removal.
        for path in sorted(self._files(step), key=lambda path: path.suffix == ".json"):
            path.unlink()

    def _files(self, step: int) -> list[Path]:
        return _index_last([path for found, path in _members(self.path) if found == step])

    def _read_list(self) -> set[int]:
        with contextlib.suppress(OSError), (self.path / "checkpoint").open("rb") as file:
            return set(map(int, _LISTED.findall(file.read(_MAX_LIST_BYTES))))
        return set()

    def _write_list(self, steps: list[int]) -> None:
        """Writes TensorFlow's `checkpoint` file, for other tools. Resuming does not read it."""
        lines = [f'model_checkpoint_path: "model.ckpt-{steps[-1]}"\n']
        lines += [f'all_model_checkpoint_paths: "model.ckpt-{step}"\n' for step in steps]
        atomic.write_text(self.path / "checkpoint", "".join(lines))


def _members(directory: Path) -> list[tuple[int, Path]]:
    paths = directory.iterdir() if directory.is_dir() else ()
    return [(step, path) for path in paths if (step := step_of(path.name)) is not None]


def _index_last(paths: list[Path]) -> list[Path]:
    """Returns a checkpoint's `paths` with the .index file last, which is the order to move them in.

    Other tools take an .index file to mean that the checkpoint is complete.
    """
    return sorted(paths, key=lambda path: path.suffix == ".index")
