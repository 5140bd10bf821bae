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
    """Records that `path` is a placeholder for the object `source`."""
    _OBJECT_OF[str(path)] = source


def is_remote(path: str | Path) -> bool:
    """Returns whether `path` is a placeholder for an object in S3 or GCS."""
    return str(path) in _OBJECT_OF


def is_file(path: str | Path) -> bool:
    """Returns whether `path` is a local file or a placeholder for an object in S3 or GCS."""
    return is_remote(path) or os.path.isfile(path)


def size_of(path: str | Path) -> int:
    """Returns the size in bytes of a local file, or of the object behind a placeholder."""
    return _OBJECT_OF[str(path)].size if is_remote(path) else os.path.getsize(path)


def open_binary(
    path: str | Path, max_request: int = USUAL_MAX_REQUEST, stop: int | None = None
) -> "io.BufferedReader[Any]":
    """Opens a local file, or the object behind a placeholder, for sequential reading.

    Args:
        path: The file or placeholder.
        max_request: For an object, the most bytes to fetch in one request.
        stop: For an object, the offset beyond which nothing is fetched in advance.
    """
    if source := _OBJECT_OF.get(str(path)):
        return io.BufferedReader(StreamedFile(source, max_request, stop), SMALL_READ_BYTES)
    return io.BufferedReader(io.FileIO(str(path)))


def open_scattered(path: str | Path) -> "io.BufferedReader[Any]":
    """Opens a local file, or the object behind a placeholder, for repeated random access."""
    return (
        io.BufferedReader(SpooledFile(_OBJECT_OF[str(path)]))
        if is_remote(path)
        else open_binary(path)
    )
