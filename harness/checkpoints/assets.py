"""Stores the small files that a model needs besides its weights, such as a vocabulary."""

from collections.abc import Mapping
from pathlib import Path

from harness.storage import atomic, files
from harness.storage.run_files import BEST_NAME, COMPANIONS

MAX_BYTES = 64 << 20
_FOLDER = "assets"


def write(directory: Path, assets: Mapping[str, bytes]) -> None:
    """Writes each of `assets`, a mapping from file name to content, into `directory`/assets."""
    for name, content in assets.items():
        (directory / _FOLDER).mkdir(exist_ok=True)
        with atomic.replacing(directory / _FOLDER / name) as scratch:
            scratch.write_bytes(content)


def find(directory: Path, name: str) -> Path | None:
    """Returns the path of the asset `name` for a checkpoint directory, or None if there is none.

    It looks in the run's `assets` subdirectory, and then in the directory itself, where published
    checkpoints keep such files.
    """
    places = (directory / _FOLDER / name, _run_of(directory) / _FOLDER / name, directory / name)
    return next(filter(Path.is_file, places), None)


def read(directory: Path, wanted: Mapping[str, str | None]) -> dict[str, bytes]:
    """Returns the content of each wanted asset that exists, by name.

    Args:
        directory: The checkpoint directory to look in.
        wanted: For each asset's name, a path to read instead of the directory's file, or None.
    """
    paths = {name: given or find(directory, name) for name, given in wanted.items()}
    return {name: files.read_bytes(path, name, MAX_BYTES) for name, path in paths.items() if path}


def read_all(directory: Path) -> dict[str, bytes]:
    """Returns the content of every file in a run's `assets` subdirectory, by name."""
    names = (path.name for path in (_run_of(directory) / _FOLDER).glob("[!.]*"))
    return read(directory, dict.fromkeys(names))


def companions(directory: Path) -> list[Path]:
    """Returns the config and vocabulary files that lie beside a published checkpoint."""
    return sorted(path for pattern in COMPANIONS for path in directory.glob(pattern))


def _run_of(directory: Path) -> Path:
    """Returns the run's output directory, which for the subdirectory `best` is its parent."""
    return directory.absolute().parent if directory.absolute().name == BEST_NAME else directory


def beside_export(export: Path, name: str) -> Path:
    """Returns the path of an exported model's asset, such as model.pb.vocab.txt."""
    return export.with_name(f"{export.name}.{name}")
