"""One job at a time in an output directory. The kernel frees the lock when its holder ends."""

import contextlib
import fcntl
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path

from harness import files
from harness.errors import InputError

log = logging.getLogger(__name__)

# horovodrun's ranks outlive a killed launcher by up to 5 seconds.
_PATIENCE_SECONDS = 6.0


@contextlib.contextmanager
def exclusive(directory: Path, flag: str) -> Iterator[None]:
    files.make_directory(directory, flag)
    descriptor = os.open(directory / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
    try:
        _acquire(descriptor, directory, flag)
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def in_turn(directory: Path, flag: str) -> Iterator[None]:
    """For a cache that several processes may want to fill: each waits for the one before."""
    files.make_directory(directory, flag)
    with open(directory / ".cache-lock", "a") as file:
        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _acquire(descriptor: int, directory: Path, flag: str) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise InputError(
                    f"{flag}: another job is running in {directory}. Stop it or choose "
                    "another directory; --init_checkpoint can read this one meanwhile."
                ) from None
            time.sleep(0.1)
        except OSError as error:
            log.warning(
                "cannot lock %s (%s); start no second job there.", directory, error.strerror
            )
            return None
