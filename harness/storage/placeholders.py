"""Opens a local file, or else the object for which that file only holds the place."""

import io
from pathlib import Path
from typing import Any

from harness.storage.remote import Object
from harness.storage.streaming import RemoteFile

_OBJECT_OF: dict[str, Object] = {}


def register(path: Path, source: Object) -> None:
    _OBJECT_OF[str(path)] = source


def open_binary(
    path: str | Path, buffer_bytes: int = io.DEFAULT_BUFFER_SIZE
) -> "io.BufferedReader[Any]":
    source = _OBJECT_OF.get(str(path))
    return io.BufferedReader(RemoteFile(source) if source else io.FileIO(str(path)), buffer_bytes)
