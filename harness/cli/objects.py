"""Finds the Python object that a flag names as MODULE:NAME."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from harness.errors import InputError


def load(name: str, flag: str) -> Any:
    """Imports and returns the Python object that a flag's value names.

    Args:
        name: The flag's value, as MODULE:NAME, such as "project.job:fn".
        flag: The flag, such as "--model". It is used only in error messages.

    Raises:
        InputError: If `name` is malformed, or the module or the object does not exist.
    """
    module, _, path = name.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), *path.split("."))):
        raise InputError(
            f"{flag}: {name!r} is not of the form MODULE:NAME. For the object `fn` in the file "
            "project/job.py, write project.job:fn."
        )
    try:
        imported = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise _missing(name, flag, error) from None
    try:
        return functools.reduce(getattr, path.split("."), imported)
    except AttributeError as error:
        raise _missing(name, flag, error) from None


def load_function(name: str, flag: str) -> Callable[..., Any]:
    """Imports and returns the function that a flag's value names.

    Args:
        name: The flag's value, as MODULE:NAME, such as "project.job:fn".
        flag: The flag, such as "--input_fn". It is used only in error messages.

    Raises:
        InputError: If `name` is malformed, does not exist, or is not callable.
    """
    function: Callable[..., Any] = load(name, flag)
    if not callable(function):
        raise InputError(
            f"{flag}: {name} is not a function, but of type {type(function).__name__}. Pass the "
            "MODULE:NAME of a function."
        )
    return function


def _missing(name: str, flag: str, error: Exception) -> InputError:
    return InputError(
        f"{flag}: cannot load {name}: {error}. Check the spelling, and that the module is in the "
        "working directory or on PYTHONPATH."
    )
