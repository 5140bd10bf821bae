"""Makes importing TensorFlow quicker, and keeps its notices off the user's terminal."""

import contextlib
import gc
import logging
import os
import sys
import warnings
from collections.abc import Iterator

from harness.errors import InputError
from harness.patching import Patch, When, within

_NO_JAX = Patch(
    When.IMPORT,
    "sys.modules[jax]",
    "Hides JAX until the import is over. TensorFlow would spend time on importing it for a "
    "converter that harness does not use.",
    is_new=True,
)
_DEPRECATIONS = Patch(
    When.IMPORT,
    within(
        "tensorflow.python.util",
        "deprecation._PRINT_DEPRECATION_WARNINGS module_wrapper._PER_MODULE_WARNING_LIMIT",
    ),
    "Turns off the warnings that the TF1 API is deprecated.",
)


def _user_wants_notices() -> bool:
    return os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "0"


@contextlib.contextmanager
def quiet_import() -> Iterator[None]:
    """Discards stderr and Python's warnings inside the block, unless TF_CPP_MIN_LOG_LEVEL is 0.

    TensorFlow's C++ libraries write to file descriptor 2 before they read their log level.
    """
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
    """Pauses the garbage collector in the block, and then calls `gc.freeze` on all live objects.

    Use it around importing TensorFlow, which makes a million permanent objects. Scanning those,
    then and in later collections, would cost seconds.
    """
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
    """Makes `import jax` fail inside the block, unless JAX has been imported already.

    TensorFlow would otherwise spend time on importing JAX, which harness does not use.
    """
    with _NO_JAX.scope():
        _NO_JAX.set(None, keep_existing=True)
        yield


def silence_deprecations() -> None:
    """Turns off TensorFlow's deprecation warnings, and its Python log messages below errors.

    With TF_CPP_MIN_LOG_LEVEL=0, the level of the Python log is left as it is.
    """
    import tensorflow as tf

    _DEPRECATIONS.set(False, 0)
    if not _user_wants_notices():
        tf.get_logger().setLevel(logging.ERROR)


def refuse_unusable_numpy(tensorflow_version: str, numpy_version: str) -> None:
    """Raises `InputError` for TensorFlow 2.22 or later with NumPy 1.

    pip accepts that pair, but TensorFlow crashes when it is fed an array.
    """
    release = tuple(map(int, tensorflow_version.split(".")[:2]))
    if release >= (2, 22) and numpy_version.startswith("1."):
        raise InputError(
            f"TensorFlow {tensorflow_version} crashes on NumPy {numpy_version}. "
            "Run \"pip install 'numpy==2.0.*'\". If you run no TF1 scripts, any NumPy 2 will do."
        )
