"""Turns an exception in a user's code into a message that gives its file and line."""

import contextlib
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterator

from harness import masking
from harness.cli.flagset import Flags
from harness.errors import HarnessError, InputError, op_error_cause

_FRAMES_SHOWN = 4
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = re.compile(r"[/\\](?:site|dist)-packages[/\\]([^/\\.]+)")
# A restart may get past these.
_TRANSIENT = ("AbortedError", "DeadlineExceededError", "UnavailableError")

_users_packages: set[str] = set()


def count_as_users(module: str) -> None:
    """Marks the package of `module` as the user's code, even if it is in site-packages.

    `explained` then reports an exception there as the user's mistake, with its file and line.
    """
    _users_packages.add(module.partition(".")[0])


@contextlib.contextmanager
def explained(flags: Flags) -> Iterator[None]:
    """Re-raises an exception from the user's code in the block as an error with its file and line.

    The new error is an `InputError`, or a `HarnessError` if a restart may help, and so is printed
    without a traceback. TensorFlow's `OpError`s are converted too. Any other exception with no
    frame in the user's code is a bug in the harness, and passes unchanged. `flags` supplies --model
    for the message, and --verbose_logging, which prints the full traceback.
    """
    try:
        yield
    except HarnessError:
        raise
    except Exception as error:
        # The model's module is imported before that flag is defined.
        can_say_more = "verbose_logging" in flags
        if can_say_more and flags.verbose_logging:
            print(masking.masked_message(traceback.format_exc()), end="", file=sys.stderr)
        if "model" in flags and (message := _describe(error, can_say_more)):
            may_pass = isinstance(error, OSError) or type(error).__name__ in _TRANSIENT
            kind = HarnessError if may_pass else InputError
            raise kind(f"--model={flags.model}: {message}") from None
        raise


def _describe(error: Exception, can_say_more: bool) -> str | None:
    tensorflow = sys.modules.get("tensorflow")
    if tensorflow and isinstance(error, tensorflow.errors.OpError):
        return (
            f"the model's graph failed with {type(error).__name__}: "
            f"{op_error_cause(error.message)}."
        )
    if isinstance(error, SyntaxError):
        return f"{error.filename}:{error.lineno}: {error.msg}. Correct that syntax error."
    frames = [x for x in traceback.extract_tb(error.__traceback__) if _is_users(x.filename)]
    if not frames:
        return None
    places = (f"\n  {x.filename}:{x.lineno}: {x.line}" for x in frames[-_FRAMES_SHOWN:])
    is_old_api = isinstance(error, AttributeError | ImportError) and "tensorflow" in str(error)
    more = "; --verbose_logging prints the full traceback" * can_say_more
    remedy = "For TF1 code, add --tf1." if is_old_api else f"Correct the code{more}."
    return f"the model's code raised {type(error).__name__}: {error}{''.join(places)}\n{remedy}"


def _is_users(path: str) -> bool:
    if installed := _INSTALLED.search(path):
        return installed[1] in _users_packages
    # Compiled extensions give relative paths.
    return os.path.isabs(path) and not path.startswith((_STANDARD, _OURS))
