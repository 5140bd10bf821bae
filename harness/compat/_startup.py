"""Makes TensorFlow's start quicker, and keeps its notices off the user's terminal."""

import contextlib
import gc
import logging
import os
import sys
import warnings
from collections.abc import Iterator


def _user_wants_notices() -> bool:
    return os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "0"


@contextlib.contextmanager
def quiet_import() -> Iterator[None]:
    """TensorFlow's libraries write to descriptor 2 before they read their log level."""
    if _user_wants_notices():
        yield
        return
    sys.stderr.flush()
    original = os.dup(2)
    try:
        with open(os.devnull, "wb") as sink, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            os.dup2(sink.fileno(), 2)
            yield
    finally:
        os.dup2(original, 2)
        os.close(original)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """The import makes a million objects that live for good. Scanning them costs seconds."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


def silence_deprecations() -> None:
    import tensorflow as tf
    from tensorflow.python.util import deprecation, module_wrapper

    deprecation._PRINT_DEPRECATION_WARNINGS = False
    module_wrapper._PER_MODULE_WARNING_LIMIT = 0
    if not _user_wants_notices():
        tf.get_logger().setLevel(logging.ERROR)
