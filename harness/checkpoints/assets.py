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
    """Returns the content of a checkpoint's asset files, such as its vocabulary, by file name.

    Args:
        directory: The checkpoint directory to look in.
        wanted: Maps each asset's file name to a path to read it from, or to None to look for it in
            `directory`. An asset that is not found in `directory` is left out of the result.

    Raises:
        InputError: If a file cannot be read or is larger than `MAX_BYTES`.
    """
    paths = {name: given or find(directory, name) for name, given in wanted.items()}
    return {name: files.read_bytes(path, name, MAX_BYTES) for name, path in paths.items() if path}


def read_all(directory: Path) -> dict[str, bytes]:
    """Returns the content of every non-hidden file in a run's `assets` subdirectory, by file name.

    `directory` is the run's output directory, or its subdirectory `best`.
    """
    names = (path.name for path in (_run_of(directory) / _FOLDER).glob("[!.]*"))
    return read(directory, dict.fromkeys(names))


def companions(directory: Path) -> list[Path]:
    """Returns the config and vocabulary files in the `directory` of a published checkpoint."""
    return sorted(path for pattern in COMPANIONS for path in directory.glob(pattern))


def _run_of(directory: Path) -> Path:
    """Returns the output directory of the run that a checkpoint directory belongs to.

    That is `directory` itself, or its parent if it is `best`, the subdirectory of --keep_best.
    """
    return directory.absolute().parent if directory.absolute().name == BEST_NAME else directory


def beside_export(export: Path, name: str) -> Path:
    """Returns the path at which the asset file `name` lies beside the exported model `export`.

    For model.pb and "vocab.txt", it is model.pb.vocab.txt. The file need not exist.
    """
    return export.with_name(f"{export.name}.{name}")
