"""Reads a script's source to tell whether it has a fallback for a name that is missing."""

import ast
import dis
import functools
import linecache
import sys
import warnings
from typing import NamedTuple

_MISSING = {"AttributeError", "ImportError", "ModuleNotFoundError"}
_BROAD = {"BaseException", "Exception"}
_EXITS = {"exit", "quit", "_exit", "fatal"}
_MACHINERY = ("importlib", "_frozen_importlib", "pkgutil", "harness.legacy")


class Site(NamedTuple):
    """Describes the line of a script that is importing or looking up a name right now."""

    # Whether it is inside a `try` that has a fallback.
    is_guarded: bool
    # Whether the name is written as `package.name`, and not passed to `hasattr` or imported.
    is_attribute: bool
    is_base_class: bool


def fallbacks(block: ast.Try) -> list[ast.ExceptHandler]:
    """Returns the `except` clauses of a `try` that let the code go on if a name is missing.

    `except Exception` around a loop or a `with` does not count, since it is there to report errors.
    """
    inside = (node for statement in block.body for node in ast.walk(statement))
    is_long = any(isinstance(node, ast.For | ast.While | ast.With) for node in inside)
    found = []
    for handler in block.handlers:
        nodes = ast.walk(handler.type) if handler.type else [ast.Name("Exception")]
        caught = {node.id for node in nodes if isinstance(node, ast.Name)}
        if (caught & _MISSING or (caught & _BROAD and not is_long)) and not _ends(handler):
            found.append(handler)
    return found


def _ends(handler: ast.ExceptHandler) -> bool:
    last = handler.body[-1]
    called = getattr(getattr(last, "value", None), "func", None)
    return (
        isinstance(last, ast.Raise) or getattr(called, "attr", getattr(called, "id", "")) in _EXITS
    )


def site() -> Site:
    """Describes the nearest line on the call stack outside the import system and this package."""
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_MACHINERY):
        frame = frame.f_back
    guarded, bases = _marked_lines(frame.f_code.co_filename)
    operation = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    return Site(frame.f_lineno in guarded, operation.startswith("LOAD_"), frame.f_lineno in bases)


@functools.cache
def _marked_lines(path: str) -> tuple[set[int], set[int]]:
    """Returns a file's line numbers inside a `try` with a fallback, and those of base classes."""
    guarded: set[int] = set()
    bases: set[int] = set()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse("".join(linecache.getlines(path)))
    except (SyntaxError, ValueError):  # The file has changed since it was imported.
        return guarded, bases
    for node in ast.walk(tree):  # Outer nodes come first.
        if isinstance(node, ast.Try) and fallbacks(node):
            guarded.update(range(node.lineno, (node.body[-1].end_lineno or 0) + 1))
        elif isinstance(node, ast.FunctionDef):
            guarded.difference_update(range(node.body[0].lineno, (node.end_lineno or 0) + 1))
        elif isinstance(node, ast.ClassDef):
            bases.update(base.lineno for base in node.bases)
    return guarded, bases
