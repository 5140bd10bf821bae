"""The failures that a program reports in one message, without a traceback."""

import errno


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
    full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    remedy = "Free some space and run again." if full else "Check the path and its permissions."
    return HarnessError(f"{error.filename or 'a file'}: {error.strerror or error}. {remedy}")
