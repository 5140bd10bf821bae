"""Small files that a model needs besides its weights, kept with its checkpoints and exports."""

from collections.abc import Mapping
from pathlib import Path

from harness.storage import atomic, files
from harness.storage.run_files import BEST_NAME, COMPANIONS

MAX_BYTES = 64 << 20
_FOLDER = "assets"


def write(directory: Path, assets: Mapping[str, bytes]) -> None:
    for name, content in assets.items():
        (directory / _FOLDER).mkdir(exist_ok=True)
        with atomic.replacing(directory / _FOLDER / name) as scratch:
            scratch.write_bytes(content)


def find(directory: Path, name: str) -> Path | None:
    """Published checkpoints have such files right beside them."""
    places = (directory / _FOLDER / name, _run_of(directory) / _FOLDER / name, directory / name)
    return next(filter(Path.is_file, places), None)


def read(directory: Path, wanted: Mapping[str, str | None]) -> dict[str, bytes]:
    """Those that exist. `wanted` may give a file to read in place of the directory's."""
    paths = {name: given or find(directory, name) for name, given in wanted.items()}
    return {name: files.read_bytes(path, name, MAX_BYTES) for name, path in paths.items() if path}


def read_all(directory: Path) -> dict[str, bytes]:
    names = (path.name for path in (_run_of(directory) / _FOLDER).glob("[!.]*"))
    return read(directory, dict.fromkeys(names))


def companions(directory: Path) -> list[Path]:
    """The configs and vocabularies that come with a published checkpoint."""
    return sorted(path for pattern in COMPANIONS for path in directory.glob(pattern))


def _run_of(directory: Path) -> Path:
    return directory.absolute().parent if directory.absolute().name == BEST_NAME else directory


def beside_export(export: Path, name: str) -> Path:
    return export.with_name(f"{export.name}.{name}")
