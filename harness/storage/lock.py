"""File locks that keep two jobs from writing to the same directory or file.

The kernel releases a lock when the process that holds it ends, even if it is killed.
"""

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
    """Returns a context manager that locks an output directory for one job.

    A second job waits 6 seconds, and then gets an `InputError`. The directory is created if needed.
    `flag` is the flag that named it, for error messages.
    """
    return held(directory / ".lock", flag, _WAIT_SECONDS)


def in_turn(directory: Path, flag: str) -> contextlib.AbstractContextManager[None]:
    """Returns a context manager that locks a cache directory, so that processes fill it one by one.

    It waits for as long as another process holds the lock. The directory is created if needed.
    `flag` is the flag to name in error messages.
    """
    return held(directory / ".cache-lock", flag)


@contextlib.contextmanager
def held(path: Path, flag: str, timeout: float = -1) -> Iterator[None]:
    """Holds the lock file `path` during the block, or warns if the file system has no locks.

    Args:
        path: The lock file. Its directory is created if needed.
        flag: The flag that named the directory, for error messages.
        timeout: Seconds to wait for another holder before raising `InputError`. If negative, it
            waits without a limit.
    """
    files.make_directory(path.parent, flag)
    refusal = (
        f"{flag}: another job is running in {path.parent}. Stop that job, or choose another "
        "directory. To read that job's checkpoints while it runs, pass its directory as "
        "--init_checkpoint."
    )
    with _locked(path, timeout, refusal) as failure:
        if failure and not os.access(path.parent, os.W_OK):
            raise InputError(f"{flag}: {path.parent} is not writable. Choose another directory.")
        if failure:
            log.warning(
                "cannot lock %s (%s), so nothing stops a second job from writing there. Take "
                "care to run only one job in that directory.",
                path.parent,
                failure,
            )
        yield


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Locks `path` against other writers during the block, with a temporary lock file beside it.

    If another process holds the lock for more than 6 seconds, it raises `InputError`. On a file
    system without locks, the block runs unlocked.
    """
    beside = path.with_name(f".{path.name}.lock")
    refusal = (
        f"another job is writing {path}. Wait for that job to finish, or write to another path."
    )
    if not path.parent.is_dir():  # filelock would create the missing directory.
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    with _locked(beside, _WAIT_SECONDS, refusal):
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                beside.unlink()


@contextlib.contextmanager
def _locked(path: Path, timeout: float, refusal: str) -> Iterator[str | None]:
    """Holds the lock file `path` during the block, and yields None.

    If locking is not possible, as on some network file systems, the block runs unlocked and gets
    the reason as a string. If another process holds the lock for more than `timeout` seconds, it
    raises `InputError` with the message `refusal`. A negative `timeout` waits forever.
    """
    import filelock  # Imported here, because it would add 50 ms to every --help.

    # A soft lock, which is only a file, would outlive a killed job and block its restart.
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
