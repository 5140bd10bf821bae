"""Caches the TFRecords converted from a user's files, until the files or the settings change."""

import json
import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from harness.data.formats import tfrecord
from harness.storage import atomic, files, lock

log = logging.getLogger(__name__)


def cached(
    directory: Path, flag: str, name: str, inputs: Any, make: Callable[[], Iterable[bytes]]
) -> Path:
    """Returns the path of a cached TFRecord file, writing it first if it does not exist.

    Ranks that share a disk write the file only once.

    Args:
        directory: The cache directory.
        flag: The flag that named the directory, for error messages.
        name: The start of the file's name, such as "train".
        inputs: A JSON value with everything that the records depend on. Its hash is part of the
            file's name, so no job overwrites records that another is reading.
        make: Returns the serialized records. It is called only if they are not cached.
    """
    key = files.short_hash(json.dumps(inputs, sort_keys=True).encode())
    path = directory / f"{name}-{key}.tf_record"
    with lock.in_turn(directory, flag):
        if path.is_file() and path.stat().st_size:
            log.info("Using the %s features in %s.", name, path)
            return path
        log.info("Making the %s features.", name)
        with atomic.replacing(path) as scratch, scratch.open("wb") as file:
            file.writelines(map(tfrecord.frame, make()))
    return path


def show(made: Path, path: Path) -> None:
    """Makes `path` a hard link to, or a copy of, the cached TFRecord file `made`.

    A cached file has a hash in its name, whereas other tools expect a fixed one, such as
    train.tf_record. Any other file at `path` is replaced.
    """
    with lock.in_turn(path.parent, "--output_dir"):
        if not (path.exists() and path.samefile(made)):
            atomic.link(made, path)
