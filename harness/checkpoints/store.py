"""The checkpoint files of a directory: adding one atomically, and removing old ones.

A checkpoint is written into `.saving`. Renaming that to `.saved-<step>` commits it. Its files
then move out, and whoever next opens the directory finishes an interrupted move.
"""

import contextlib
import re
import shutil
import tempfile
from pathlib import Path

from harness import files
from harness.checkpoints.manifest import State, Unreadable

BEST_NAME = "best"

_MEMBER = re.compile(r"model\.ckpt-(\d+)\.(index|meta|json|data-\d+-of-\d+)")
_LISTED = re.compile(rb'model\.ckpt-(\d+)"')
_MAX_LIST_BYTES = 1 << 24


class Store:
    def __init__(self, directory: Path, keep: int = 0) -> None:
        self.directory, self._keep = directory, keep
        self._staging = directory / ".saving"

    def prefix(self, step: int) -> Path:
        return self.directory / f"model.ckpt-{step}"

    def steps(self) -> list[int]:
        """The steps that have any file at all, oldest first."""
        return sorted({step for step, _ in _members(self.directory)})

    def recover(self) -> None:
        """Clears up after a job that was killed while saving."""
        self.discard_staged()
        for committed in self.directory.glob(".saved-*"):
            with contextlib.suppress(Unreadable):  # Verifying the checkpoint will report that.
                self._publish(int(committed.name.removeprefix(".saved-")))

    def stage(self, step: int) -> Path:
        """Returns the prefix to write a new checkpoint to."""
        self._staging.mkdir()
        return self._staging / self.prefix(step).name

    def discard_staged(self) -> None:
        shutil.rmtree(self._staging, ignore_errors=True)

    def commit(self, step: int) -> None:
        for path in [*self._staging.iterdir(), self._staging]:
            files.sync(path)
        self._staging.rename(self.directory / f".saved-{step}")
        self._publish(step)

    def set_aside(self, step: int) -> Path:
        """Moves a damaged checkpoint where it can neither be resumed nor displace a good one."""
        (self.directory / "damaged").mkdir(exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=f"step-{step}-", dir=self.directory / "damaged"))
        for path in self._files(step):
            path.rename(folder / path.name)
        return folder

    def link_into(self, step: int, directory: Path) -> None:
        for source in self._files(step):
            files.link(source, directory / source.name)

    def name_best(self, name: str, step: int) -> bool:
        """Gives a second prefix to the checkpoint in `best`, or else to that of `step`.

        Returns False, and does nothing, if another program's checkpoint has that prefix.
        """
        index, state = (self.directory / f"{name}.{suffix}" for suffix in ("index", "json"))
        if index.exists() and not state.exists():
            return False
        best = Store(self.directory / BEST_NAME)
        sources = best._files(best.steps()[-1]) if best.steps() else self._files(step)
        for source in sources:
            files.link(source, self.directory / f"{name}{source.suffix}")
        return True

    def _publish(self, step: int) -> None:
        committed = self.directory / f".saved-{step}"
        for path in _index_last([path for _, path in _members(committed)]):
            path.replace(self.directory / path.name)
        files.sync(self.directory)
        state = State.read(self.prefix(step))
        if state and state.best:
            Store(self.directory / BEST_NAME)._replace_all_with(step, self._files(step))
        self._rotate(step)
        shutil.rmtree(committed)

    def _replace_all_with(self, step: int, sources: list[Path]) -> None:
        self.directory.mkdir(exist_ok=True)
        for source in sources:
            files.link(source, self.directory / source.name)
        for other in set(self.steps()) - {step}:
            self._remove(other)
        self._write_list([step])

    def _rotate(self, newest: int) -> None:
        # Like Estimator, leave alone checkpoints that a user has put here by hand.
        listed = {*self._read_list(), newest}
        ours = {step for step, path in _members(self.directory) if path.suffix == ".json"}
        steps = [step for step in self.steps() if step in listed or step in ours]
        if not steps:  # A copy of the directory may have caught a save with none of its files.
            return
        kept = steps[-self._keep :]
        for step in steps[: -len(kept)]:
            self._remove(step)
        self._write_list(kept)

    def _remove(self, step: int) -> None:
        # The state goes last, so that an interrupted removal is taken up again.
        for path in sorted(self._files(step), key=lambda path: path.suffix == ".json"):
            path.unlink()

    def _files(self, step: int) -> list[Path]:
        return _index_last([path for found, path in _members(self.directory) if found == step])

    def _read_list(self) -> set[int]:
        with contextlib.suppress(OSError), (self.directory / "checkpoint").open("rb") as file:
            return set(map(int, _LISTED.findall(file.read(_MAX_LIST_BYTES))))
        return set()

    def _write_list(self, steps: list[int]) -> None:
        """TensorFlow's `checkpoint` file, for other tools. Resuming does not depend on it."""
        lines = [f'model_checkpoint_path: "model.ckpt-{steps[-1]}"\n']
        lines += [f'all_model_checkpoint_paths: "model.ckpt-{step}"\n' for step in steps]
        files.write_text(self.directory / "checkpoint", "".join(lines))


def step_of(name: str) -> int | None:
    """Of a numbered checkpoint's file."""
    return int(match[1]) if (match := _MEMBER.fullmatch(name)) else None


def prefix_of(path: Path) -> Path:
    """The prefix, given it or any file of the checkpoint."""
    return Path(re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", str(path)))


def _members(directory: Path) -> list[tuple[int, Path]]:
    paths = directory.iterdir() if directory.is_dir() else ()
    return [(int(match[1]), path) for path in paths if (match := _MEMBER.fullmatch(path.name))]


def _index_last(paths: list[Path]) -> list[Path]:
    """Other tools take an index file to mean that the rest is there."""
    return sorted(paths, key=lambda path: path.suffix == ".index")
