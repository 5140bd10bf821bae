"""The failures that a program reports in one message, without a traceback."""

import contextlib
import errno
import os
import re
import tempfile
from collections.abc import Iterator

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_REMEDIES = {
    **dict.fromkeys(DISK_FULL, "Free some space and run again."),
    **dict.fromkeys((errno.EMFILE, errno.ENFILE), "Open fewer at once, or raise 'ulimit -n'."),
}


class HarnessError(Exception):
    """A run failed for a known reason. Starting it again may succeed."""

    exit_code = 1


class InputError(HarnessError):
    """A flag, a file or the installation is wrong. Starting again cannot help."""

    exit_code = 2


class Stopped(HarnessError):
    """A signal ended the run before its last step."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number


def explain_os_error(error: OSError) -> HarnessError:
    remedy = _REMEDIES.get(error.errno or 0, "Check the path and its permissions.")
    return HarnessError(f"{error.filename or 'a file'}: {error.strerror or error}. {remedy}")


def os_error_in(error: BaseException) -> OSError | None:
    """TensorFlow reports a failed write in words only. This is the `OSError` behind it."""
    for number in (*_REMEDIES, errno.EIO, errno.EROFS, errno.EACCES, errno.ESTALE):
        before, found, _ = str(error).partition(f"; {os.strerror(number)}")
        if found:
            path = re.search(r"(?:^|[\s}])(/[^\n]*)$", before)
            return OSError(number, os.strerror(number), path and path[1])
    return None


@contextlib.contextmanager
def raising_os_errors() -> Iterator[None]:
    """Turns a library's error into its `os_error_in`. The caller knows the file's proper name."""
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
    """For writes to a temporary file, whose errors name no path."""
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
    """TensorFlow puts the cause of an op's failure between two copies of the stack that made it."""
    # An error that several devices report is a numbered list.
    first_of_several = re.search(r"^ +\(0\) [A-Z_]+: +(.+)", message, re.MULTILINE)
    message = first_of_several[1] if first_of_several else message
    lines = message.partition("Original stack trace")[0].splitlines()
    skipped = ("Graph execution", "Detected at", "Node:", " ", "\t")
    kept = [line for line in lines if line and not line.startswith(skipped)] or [message]
    return re.sub(r"\{\{.*?\}\} ?", "", kept[0])[:500].rstrip(". ")


def first_line(error: BaseException | str) -> str:
    """A library's error, cut to a clause that fits in a message of ours."""
    text = str(getattr(error, "message", None) or error).strip() or type(error).__name__
    if text.startswith("Graph execution error"):
        text = op_error_cause(text)
    return text.partition("\n")[0][:300].rstrip(". ")
