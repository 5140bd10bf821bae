"""Decides, for `--check`, whether a name of NumPy, SciPy, scikit-learn or Keras is usable.

It is if the installed library has it, or if `harness.legacy` restores it.
"""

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
    """Returns why a dotted name of NumPy, SciPy or scikit-learn would fail, or else None.

    A name that `harness.legacy` restores does not fail. This imports the library, which is quick
    and runs none of the script's code.

    Args:
        name: The full dotted name that a script uses.
        is_module: Whether the script imports it as a module. For `numpy` itself, the result then
            says whether the installed version is too new to promote types as NumPy 1 did.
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
    """Returns why importing the Keras module `name` would fail, or else None.

    If `is_module` is false, `name` is something inside a module, and the result is always None.
    Listing such names would import TensorFlow.
    """
    if is_module and installed.exists("tf_keras") and not old_keras.is_module(name):
        return f"{name} is gone from Keras 2. Look for its names in the package above."
    return None
