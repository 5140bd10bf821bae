"""Makes TensorFlow's start quicker, and keeps its notices off the user's terminal."""

import contextlib
import gc
import logging
import os
import sys
import warnings
from collections.abc import Iterator

from harness.errors import InputError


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


@contextlib.contextmanager
def jax_hidden() -> Iterator[None]:
    """TensorFlow would import JAX, if installed, for a converter that we do not use."""
    is_hidden = sys.modules.setdefault("jax", None) is None  # type: ignore[arg-type]
    try:
        yield
    finally:
        if is_hidden:
            del sys.modules["jax"]


def silence_deprecations() -> None:
    import tensorflow as tf
    from tensorflow.python.util import deprecation, module_wrapper

    deprecation._PRINT_DEPRECATION_WARNINGS = False
    module_wrapper._PER_MODULE_WARNING_LIMIT = 0
    if not _user_wants_notices():
        tf.get_logger().setLevel(logging.ERROR)


def refuse_unusable_numpy(tensorflow_version: str, numpy_version: str) -> None:
    """From 2.22, TensorFlow's package accepts NumPy 1, but crashes when it is fed an array."""
    release = tuple(map(int, tensorflow_version.split(".")[:2]))
    if release >= (2, 22) and numpy_version.startswith("1."):
        raise InputError(
            f"TensorFlow {tensorflow_version} crashes on NumPy {numpy_version}. "
            "Run \"pip install 'numpy==2.0.*'\", or for new code any NumPy 2."
        )
