"""Decides whether a name of NumPy, SciPy, scikit-learn or Keras exists, or is restored by us."""

import functools
import importlib
import inspect
import warnings
from typing import Any

from harness.legacy import catalogue, old_keras, old_numpy, old_scipy
from harness.legacy.check import installed

CHECKED = ("numpy", "scipy", "sklearn")


@functools.cache
def fault(name: str, is_module: bool) -> str | None:
    """Returns why a name of NumPy, SciPy or scikit-learn would fail, or else None.

    It imports the library, which is quick and runs none of the script's code.
    """
    package, *parts = name.split(".")
    if name == "numpy" and is_module:
        return old_numpy.promotion_fault(importlib.import_module("numpy").__version__)
    if package == "scipy" and len(parts) == 1 and not fault(f"numpy.{parts[0]}", False):
        return None
    prefixes = catalogue.prefixes(name)
    if old_scipy.NAMES.keys() & prefixes or (
        package == "numpy" and "".join(parts[:1]) in old_numpy.NAMES
    ):
        return None
    moved = next((prefix for prefix in prefixes if prefix in old_scipy.MODULES), None)
    if _exists(old_scipy.MODULES[moved] + name.removeprefix(moved) if moved else name):
        return None
    return f"{name} is gone from today's {package}. Look up its successor in the release notes."


def _exists(name: str) -> bool:
    """Returns whether a dotted name exists, up to its first part that is not a module."""
    package, *parts = name.split(".")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            found: Any = importlib.import_module(package)
            while parts and inspect.ismodule(found):
                part, absent = parts.pop(0), object()
                if (inner := getattr(found, part, absent)) is absent:
                    inner = importlib.import_module(f"{found.__name__}.{part}")
                found = inner
        except ImportError:
            return False
    return True


def in_keras(name: str, is_module: bool) -> str | None:
    """Returns why importing a module of Keras would fail, or else None.

    The names inside a module are not checked, since listing them would import TensorFlow.
    """
    if is_module and installed.exists("tf_keras") and not old_keras.is_module(name):
        return f"{name} is gone from Keras 2. Look for its names in the package above."
    return None
