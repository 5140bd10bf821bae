"""Finds the Python object that a flag names as MODULE:NAME."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from harness.errors import InputError


def load(name: str, flag: str) -> Any:
    module, _, path = name.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), *path.split("."))):
        raise InputError(f"{flag}: {name!r} is not of the form MODULE:NAME. Correct it.")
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
    function: Callable[..., Any] = load(name, flag)
    if not callable(function):
        raise InputError(f"{flag}: {name} is not a function. Name one.")
    return function


def _missing(name: str, flag: str, error: Exception) -> InputError:
    return InputError(f"{flag}: cannot load {name}: {error}. Check the name and PYTHONPATH.")
