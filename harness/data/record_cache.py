"""Records made from a user's files, kept until those files or the settings change."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from harness.data.formats import tfrecord
from harness.storage import atomic, lock

log = logging.getLogger(__name__)


def cached(
    directory: Path, flag: str, name: str, inputs: Any, make: Callable[[], Iterable[bytes]]
) -> Path:
    """`inputs` is a JSON value that the records are a function of.

    It is part of the file's name, so that no job changes the records that another is reading.
    Ranks with a disk in common make the file once, and the others each make their own.
    """
    key = hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:16]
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
    """Gives cached records the plain name that other tools expect."""
    with lock.in_turn(path.parent, "--output_dir"):
        if not (path.exists() and path.samefile(made)):
            atomic.link(made, path)
