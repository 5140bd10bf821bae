"""The JSON file beside an export (docs/reference/formats.md)."""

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
    return export.with_name(f"{export.name}.json")


def describes_an_export(path: Path) -> bool:
    try:
        return "sha256" in files.read_json_object(path, "")
    except InputError:
        return False


def asset_files(
    export: Path, described: Mapping[str, Any], usual: Iterable[str]
) -> dict[str, Path]:
    """The files, such as a vocabulary, that belong to an export, by their names.

    A file that the manifest does not list is left over from an earlier export of the same name.
    The first release's manifests have no list, so there each of the `usual` files counts.
    """
    found = (name for name in usual if beside_export(export, name).exists())
    return {name: beside_export(export, name) for name in described.get("assets", found)}


def members(export: Path) -> list[Path]:
    return sorted(filter(Path.is_file, export.rglob("*"))) if export.is_dir() else [export]


def digest(export: Path) -> str:
    total = hashlib.sha256()
    for path in members(export):
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                total.update(chunk)
    return total.hexdigest()


@contextlib.contextmanager
def replacing(export: Path, assets: Mapping[str, bytes]) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yields a scratch path for the export, and its manifest to fill. All appear, or none."""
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
    """Checks that it is of this export, which also vouches for that file's content."""
    path = path_of(export)
    _finish_killed_freeze(export)
    for needed in (export, path):
        if not needed.exists():
            raise InputError(f"{flag}: {needed} is missing. Give what harness.freeze wrote.")
    content = files.read_json_object(path, flag)
    if isinstance(version := content.get("version"), int) and version > VERSION:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to {VERSION}. "
            "Upgrade harness."
        )
    sides = [content.get(side) for side in ("inputs", "outputs")]
    ends = [end for side in sides for end in (side if isinstance(side, list) and side else [None])]
    kinds = {"name": str, "key": str, "dtype": str, "shape": list}
    is_whole = all(
        isinstance(end, dict) and isinstance(end.get(key), kind)
        for end in ends
        for key, kind in kinds.items()
    )
    if not is_whole or content.get("format") not in list(FORMATS):
        raise InputError(
            f"{flag}: {path} is not the manifest of an export. Freeze the model again."
        )
    if content.get("sha256") != digest(export):
        raise InputError(
            f"{flag}: {export} is damaged, or is not the file that {path} describes. Copy both "
            "again, or freeze the model again."
        )
    return content


def _finish_killed_freeze(export: Path) -> None:
    """A freeze that was killed among its renames has left all that is needed, under other names."""
    pending = atomic.scratch_of(path_of(export))
    if not pending.exists():
        return
    with contextlib.suppress(OSError, InputError), lock.writing(path_of(export)):
        atomic.recover(export)
        if files.read_json_object(pending, "").get("sha256") == digest(export):
            pending.replace(path_of(export))
