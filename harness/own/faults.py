"""Turns an exception in a user's code into a message that gives its file and line."""

import contextlib
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterator

from harness.cli.flagset import Flags
from harness.errors import HarnessError, InputError

_FRAMES_SHOWN = 4
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_LIBRARY = re.compile(r"[/\\](tensorflow\w*|(tf_)?keras|horovod|absl|numpy)[/\\]|^<")


@contextlib.contextmanager
def explained(flags: Flags) -> Iterator[None]:
    """An exception with no frame of the user's is a defect of ours, and keeps its traceback."""
    try:
        yield
    except HarnessError:
        raise
    except Exception as error:
        if "verbose_logging" in flags and flags.verbose_logging:
            traceback.print_exc()
        if message := describe(error):
            kind = HarnessError if isinstance(error, OSError) else InputError
            raise kind(f"--model={flags.model}: {message}") from None
        raise


def describe(error: Exception) -> str | None:
    tensorflow = sys.modules.get("tensorflow")
    if tensorflow and isinstance(error, tensorflow.errors.OpError):
        return f"its graph failed with {type(error).__name__}: {_reason(error.message)}"
    if isinstance(error, SyntaxError):
        return f"{error.filename}:{error.lineno}: {error.msg}. Correct it."
    frames = [x for x in traceback.extract_tb(error.__traceback__) if _is_users(x.filename)]
    if not frames:
        return None
    places = (f"\n  {x.filename}:{x.lineno}: {x.line}" for x in frames[-_FRAMES_SHOWN:])
    is_old_api = isinstance(error, AttributeError | ImportError) and "tensorflow" in str(error)
    remedy = (
        "For TF1 code, add --tf1." if is_old_api else "Correct it; --verbose_logging says more."
    )
    return f"its code raised {type(error).__name__}: {error}{''.join(places)}\n{remedy}"


def _is_users(path: str) -> bool:
    is_standard = path.startswith(_STANDARD) and "-packages" not in path
    return not (is_standard or path.startswith(_OURS) or _LIBRARY.search(path))


def _reason(message: str) -> str:
    """TensorFlow puts the cause between two copies of the stack that made the op."""
    lines = message.partition("Original stack trace")[0].splitlines()
    skipped = ("Graph execution", "Detected at", "Node:", " ", "\t")
    kept = [line for line in lines if line and not line.startswith(skipped)] or [message]
    return re.sub(r"\{\{.*?\}\} ?", "", kept[0])[:500]
