"""Exceptions that programs print without a traceback, and helpers that word their messages."""

import contextlib
import errno
import os
import re
import tempfile
from collections.abc import Iterator

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_REMEDIES = {
    **dict.fromkeys(DISK_FULL, "Free some space on that disk and run again."),
    **dict.fromkeys((errno.EMFILE, errno.ENFILE), "Raise the limit on open files: 'ulimit -n'."),
}


class HarnessError(Exception):
    """The base class of the errors that a program prints as one message, without a traceback.

    Raise it when a run fails for a known reason, and running it again may succeed.

    Attributes:
        exit_code: The status with which a program exits after it has printed this error.
    """

    exit_code = 1


class InputError(HarnessError):
    """Raised when a flag, a file or the installation is wrong, so that a restart cannot help."""

    exit_code = 2


class Stopped(HarnessError):
    """Raised when a signal ends a run before its last step.

    Args:
        message: What to tell the user.
        signal_number: The signal. The exit code is 128 plus this number.
    """

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number


def explain_os_error(error: OSError) -> HarnessError:
    """Returns a `HarnessError` that gives the file, the cause and a remedy for an `OSError`."""
    remedy = _REMEDIES.get(error.errno or 0, "Check the path and its permissions.")
    return HarnessError(f"{error.filename or 'a file'}: {error.strerror or error}. {remedy}")


def os_error_in(error: BaseException) -> OSError | None:
    """Returns the `OSError` that a TensorFlow error's text describes, or None if there is none.

    TensorFlow reports a failed write, such as on a full disk, as text without an errno.
    """
    for number in (*_REMEDIES, errno.EIO, errno.EROFS, errno.EACCES, errno.ESTALE):
        before, found, _ = str(error).partition(f"; {os.strerror(number)}")
        if found:
            path = re.search(r"(?:^|[\s}])(/[^\n]*)$", before)
            return OSError(number, os.strerror(number), path and path[1])
    return None


@contextlib.contextmanager
def raising_os_errors() -> Iterator[None]:
    """A context manager that re-raises TensorFlow's error about a failed write as an `OSError`.

    The errno, such as that of a full disk, is recovered from the error's text. Other exceptions
    pass unchanged. The `OSError` has no file name, because TensorFlow's is often that of a
    temporary file.
    """
    try:
        yield
    except (OSError, HarnessError):
        raise
    except Exception as error:
        if cause := os_error_in(error):
            raise OSError(cause.errno, cause.strerror) from None
        raise


@contextlib.contextmanager
def explaining_tmpdir() -> Iterator[None]:
    """A context manager for code that writes temporary files, which explains a failure to do so.

    Any `OSError` in the block is re-raised as a `HarnessError` that names the temporary directory
    and gives a remedy, such as setting TMPDIR.
    """
    try:
        yield
    except OSError as error:
        remedy = _REMEDIES.get(error.errno or 0, "Set TMPDIR to a directory that can be written.")
        if error.errno in DISK_FULL:
            remedy = "Free some space there, or set TMPDIR to a larger disk, and run again."
        raise HarnessError(
            f"cannot write a temporary file in {tempfile.gettempdir()}: {error.strerror}. {remedy}"
        ) from None


def op_error_cause(message: str) -> str:
    """Returns the line of a TensorFlow `OpError` message that says why the op failed.

    TensorFlow prints that line between two copies of the Python stack that created the op.
    """
    # An error that several devices report is a numbered list.
    first_of_several = re.search(r"^ +\(0\) [A-Z_]+: +(.+)", message, re.MULTILINE)
    message = first_of_several[1] if first_of_several else message
    lines = message.partition("Original stack trace")[0].splitlines()
    skipped = ("Graph execution", "Detected at", "Node:", " ", "\t")
    kept = [line for line in lines if line and not line.startswith(skipped)] or [message]
    return re.sub(r"\{\{.*?\}\} ?", "", kept[0])[:500].rstrip(". ")


def first_line(error: BaseException | str) -> str:
    """Returns the first line of a library's error, shortened for quoting in our own message."""
    text = str(getattr(error, "message", None) or error).strip() or type(error).__name__
    if text.startswith("Graph execution error"):
        text = op_error_cause(text)
    return text.partition("\n")[0][:300].rstrip(". ")
