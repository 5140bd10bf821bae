"""Opens placeholders, which are local paths for S3 or GCS objects that are streamed on demand.

A placeholder is a dangling symbolic link to the object's URL, so code that opens one with plain
`open()` gets an error instead of wrong data. The functions here accept ordinary files too.
"""

import io
import os
from pathlib import Path
from typing import Any

from harness.storage.remote import Object
from harness.storage.spooling import SpooledFile
from harness.storage.streaming import USUAL_MAX_REQUEST, StreamedFile

# The smallest request to a store. It is what reading one record's header costs.
SMALL_READ_BYTES = 2 << 10

_OBJECT_OF: dict[str, Object] = {}


def register(path: Path, source: Object) -> None:
    """Records that the local `path` stands for the S3 or GCS object `source`, in this process.

    This module's functions then stream the object when they are given `path`. No file is created.
    """
    _OBJECT_OF[str(path)] = source


def is_remote(path: str | Path) -> bool:
    """Returns whether the local `path` was registered to stand for an object in S3 or GCS.

    For a URL itself, it returns False.
    """
    return str(path) in _OBJECT_OF


def is_file(path: str | Path) -> bool:
    """Returns whether `path` is a local file, or a registered stand-in for an S3 or GCS object."""
    return is_remote(path) or os.path.isfile(path)


def size_of(path: str | Path) -> int:
    """Returns the byte size of a local file, or of the S3 or GCS object that `path` stands for."""
    return _OBJECT_OF[str(path)].size if is_remote(path) else os.path.getsize(path)


def open_binary(
    path: str | Path, max_request: int = USUAL_MAX_REQUEST, stop: int | None = None
) -> "io.BufferedReader[Any]":
    """Opens a local file, or the S3 or GCS object that `path` stands for, for sequential reading.

    Args:
        path: The file or placeholder.
        max_request: For an object, the most bytes to fetch in one request.
        stop: For an object, the offset beyond which nothing is fetched in advance.
    """
    if source := _OBJECT_OF.get(str(path)):
        return io.BufferedReader(StreamedFile(source, max_request, stop), SMALL_READ_BYTES)
    return io.BufferedReader(io.FileIO(str(path)))


def open_scattered(path: str | Path) -> "io.BufferedReader[Any]":
    """Opens a local file, or the S3 or GCS object that `path` stands for, for random access.

    Each part of an object is fetched only once, and is then kept in a temporary file.
    """
    return (
        io.BufferedReader(SpooledFile(_OBJECT_OF[str(path)]))
        if is_remote(path)
        else open_binary(path)
    )
