"""Placeholders: local names for objects that are streamed, and not downloaded.

A placeholder is a symbolic link to the object's URL. So code that opens one with plain `open()`
gets an error, and not wrong data.
"""

import io
import os
from pathlib import Path
from typing import Any

from harness.storage.remote import Object
from harness.storage.spooling import SpooledFile
from harness.storage.streaming import USUAL_MAX_REQUEST, StreamedFile

# The least that is fetched at a time. It bounds what looking at a record's header costs.
SMALL_READ_BYTES = 2 << 10

_OBJECT_OF: dict[str, Object] = {}


def register(path: Path, source: Object) -> None:
    _OBJECT_OF[str(path)] = source


def is_remote(path: str | Path) -> bool:
    return str(path) in _OBJECT_OF


def is_file(path: str | Path) -> bool:
    return is_remote(path) or os.path.isfile(path)


def size_of(path: str | Path) -> int:
    return _OBJECT_OF[str(path)].size if is_remote(path) else os.path.getsize(path)


def open_binary(
    path: str | Path, max_request: int = USUAL_MAX_REQUEST, stop: int | None = None
) -> "io.BufferedReader[Any]":
    """Opens a file or a placeholder, to be read in order. The rest is as in `StreamedFile`."""
    if source := _OBJECT_OF.get(str(path)):
        return io.BufferedReader(StreamedFile(source, max_request, stop), SMALL_READ_BYTES)
    return io.BufferedReader(io.FileIO(str(path)))


def open_scattered(path: str | Path) -> "io.BufferedReader[Any]":
    """Opens a file or a placeholder, to be read at many places and more than once."""
    return (
        io.BufferedReader(SpooledFile(_OBJECT_OF[str(path)]))
        if is_remote(path)
        else open_binary(path)
    )
