"""Reads and writes the JSON manifest that lies beside an export (docs/reference/formats.md)."""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from harness.checkpoints.assets import beside_export
from harness.errors import InputError
from harness.export.formats import FORMATS
from harness.storage import atomic, files, lock

VERSION = 1


def path_of(export: Path) -> Path:
    """Returns the path of an export's manifest: the export's own name followed by `.json`."""
    return export.with_name(f"{export.name}.json")


def describes_an_export(path: Path) -> bool:
    """Returns whether `path` is an export's manifest, and not missing or some other file."""
    try:
        return "sha256" in files.read_json_object(path, "")
    except InputError:
        return False


def asset_files(
    export: Path, described: Mapping[str, Any], usual: Iterable[str]
) -> dict[str, Path]:
    """Returns the paths of the files that belong to an export, such as a vocabulary, by name.

    Files that the manifest does not list are ignored, as leftovers of an earlier export.

    Args:
        export: The export's path.
        described: Its manifest.
        usual: The names to look for if the manifest is an early one that has no list of assets.
    """
    found = (name for name in usual if beside_export(export, name).exists())
    return {name: beside_export(export, name) for name in described.get("assets", found)}


def members(export: Path) -> list[Path]:
    """Returns the files that make up an export: the file itself, or all files of a directory."""
    return sorted(filter(Path.is_file, export.rglob("*"))) if export.is_dir() else [export]


def digest(export: Path) -> str:
    """Returns the SHA-256 of the contents of an export's files, in hexadecimal."""
    total = hashlib.sha256()
    for path in members(export):
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                total.update(chunk)
    return total.hexdigest()


@contextlib.contextmanager
def replacing(export: Path, assets: Mapping[str, bytes]) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Writes an export, its assets and its manifest, which appear only if the block succeeds.

    Yields a temporary path to write the export to, and the manifest's dictionary to fill in.
    Afterwards it adds the size and the SHA-256 to the manifest, and moves all files into place.

    Args:
        export: The export's final path. An earlier export there is replaced.
        assets: The content of each file to write beside the export, such as a vocabulary, by name.
    """
    files.make_directory(export.parent, "--output_file")
    content: dict[str, Any] = {"version": VERSION, "assets": sorted(assets)}
    beside = [beside_export(export, name) for name in assets]
    with atomic.replacing_all([export, *beside, path_of(export)]) as (scratch, *others, described):
        yield scratch, content
        for path, asset in zip(others, assets.values(), strict=True):
            path.write_bytes(asset)
        size = sum(path.stat().st_size for path in members(scratch))
        content.update(size_bytes=size, sha256=digest(scratch))
        described.write_text(json.dumps(content, indent=2) + "\n")


def read(export: Path, flag: str) -> dict[str, Any]:
    """Returns an export's manifest, after checking the export against the manifest's SHA-256.

    `export` is the path of the export itself, and `flag` names it in error messages. Raises
    `InputError` if either file is missing or invalid, or they do not match. If `harness.freeze` was
    killed while moving the files into place, this first completes that move.
    """
    path = path_of(export)
    _finish_killed_freeze(export)
    for needed in (export, path):
        if not needed.exists():
            raise InputError(
                f"{flag}: {needed} is missing. Pass the --output_file that harness.freeze wrote, "
                "and keep its .json manifest in the same directory."
            )
    content = files.read_json_object(path, flag)
    if isinstance(version := content.get("version"), int) and version > VERSION:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to {VERSION}. "
            "Upgrade harness."
        )
    lists = [content.get(x) for x in ("inputs", "outputs")]
    entries = [entry for x in lists for entry in (x if isinstance(x, list) and x else [None])]
    kinds = {"name": str, "key": str, "dtype": str, "shape": list}
    is_whole = all(
        isinstance(entry, dict) and isinstance(entry.get(key), kind)
        for entry in entries
        for key, kind in kinds.items()
    )
    if not is_whole or content.get("format") not in list(FORMATS):
        raise InputError(
            f"{flag}: {path} is not the manifest of an export: it lacks a valid format, inputs or "
            "outputs. Run harness.freeze again to write a new export and manifest."
        )
    if content.get("sha256") != digest(export):
        raise InputError(
            f"{flag}: {export} is damaged, or is not the file that the manifest {path} describes: "
            "its SHA-256 differs. Copy both again, or freeze the model again."
        )
    return content


def _finish_killed_freeze(export: Path) -> None:
    """Repairs an export if `harness.freeze` was killed while moving its files into place.

    If a temporary manifest was left behind, and its SHA-256 matches the file at `export`, it
    becomes the export's manifest. Errors are ignored.
    """
    pending = atomic.scratch_of(path_of(export))
    if not pending.exists():
        return
    with contextlib.suppress(OSError, InputError), lock.writing(path_of(export)):
        atomic.recover(export)
        if files.read_json_object(pending, "").get("sha256") == digest(export):
            pending.replace(path_of(export))
