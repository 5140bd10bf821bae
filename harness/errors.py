"""The failures that a program reports in one message, without a traceback."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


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
    full = error.errno in DISK_FULL
    remedy = "Free some space and run again." if full else "Check the path and its permissions."
    return HarnessError(f"{error.filename or 'a file'}: {error.strerror or error}. {remedy}")


@contextlib.contextmanager
def raising_os_errors() -> Iterator[None]:
    """TensorFlow reports a failed write in words only. This makes it the `OSError` that it was."""
    try:
        yield
    except (OSError, HarnessError):
        raise
    except Exception as error:
        for number in (*DISK_FULL, errno.EIO, errno.EROFS, errno.EACCES, errno.ESTALE):
            if f"; {os.strerror(number)}" in str(error):
                raise OSError(number, os.strerror(number)) from None
        raise


@contextlib.contextmanager
def explaining_tmpdir() -> Iterator[None]:
    """For writes to a temporary file, whose errors name no path."""
    try:
        yield
    except OSError as error:
        raise HarnessError(
            f"cannot write a temporary file in {tempfile.gettempdir()}: {error.strerror}. Free "
            "some space there, or set TMPDIR to a larger disk, and run again."
        ) from None


def first_line(error: BaseException | str) -> str:
    """A library's error, cut to a clause that fits in a message of ours."""
    text = str(getattr(error, "message", None) or error).strip() or type(error).__name__
    return text.partition("\n")[0][:300].rstrip(". ")
