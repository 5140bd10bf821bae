"""Locks on directories and files. The kernel frees one when its holder ends, however it ends."""

import contextlib
import errno
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from harness.errors import InputError
from harness.storage import files

log = logging.getLogger(__name__)

# horovodrun's ranks outlive a killed launcher by up to 5 seconds.
_WAIT_SECONDS = 6.0


def exclusive(directory: Path, flag: str) -> contextlib.AbstractContextManager[None]:
    """One job at a time in an output directory. A second one is refused."""
    return held(directory / ".lock", flag, _WAIT_SECONDS)


def in_turn(directory: Path, flag: str) -> contextlib.AbstractContextManager[None]:
    """For a cache that several processes may want to fill: each waits for the one before."""
    return held(directory / ".cache-lock", flag)


@contextlib.contextmanager
def held(path: Path, flag: str, timeout: float = -1) -> Iterator[None]:
    files.make_directory(path.parent, flag)
    refusal = (
        f"{flag}: another job is running in {path.parent}. Stop it or choose another directory; "
        "--init_checkpoint can read this one meanwhile."
    )
    with _locked(path, timeout, refusal) as failure:
        if failure and not os.access(path.parent, os.W_OK):
            raise InputError(f"{flag}: {path.parent} is not writable. Choose another directory.")
        if failure:
            log.warning("cannot lock %s (%s); start no second job there.", path.parent, failure)
        yield


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """One writer at a time for a file. It leaves nothing behind."""
    beside = path.with_name(f".{path.name}.lock")
    refusal = f"another job is writing {path}. Wait for it, or choose another name."
    if not path.parent.is_dir():  # The library would create it.
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    with _locked(beside, _WAIT_SECONDS, refusal):
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                beside.unlink()


@contextlib.contextmanager
def _locked(path: Path, timeout: float, refusal: str) -> Iterator[str | None]:
    """Yields the reason if there can be no lock, as on some network file systems."""
    import filelock  # It would add 50 ms to every --help.

    # A lock that is only a file would outlive a killed job, and keep its restart out.
    lock = filelock.FileLock(path, timeout, thread_local=False, fallback_to_soft=False)
    failure = None
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(refusal) from None
    except OSError as error:
        failure = error.strerror or "it failed"
    try:
        yield failure
    finally:
        lock.release()
