"""Reads an old script's source to tell whether a `try` has a fallback for a missing TF1 name.

If it has, harness must raise the error that the fallback expects. Otherwise it can supply a
placeholder that fails only when it is used.
"""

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
    """Describes the line of a script that is importing or looking up a name right now.

    The import hooks use it to choose between an error and a placeholder for a removed TF1 name.

    Attributes:
        is_guarded: Whether the line is inside a `try` that has a fallback for a missing name.
        is_attribute: Whether the name is written as `package.name`, and not passed to `hasattr` or
            imported.
        is_base_class: Whether the line lists the base classes of a `class` statement.
    """

    is_guarded: bool
    is_attribute: bool
    is_base_class: bool


def fallbacks(block: ast.Try) -> list[ast.ExceptHandler]:
    """Returns the `except` clauses of a `try` that let the code go on if a name is missing.

    Such a clause catches `ImportError` or `AttributeError`, and does not end by raising or exiting.
    A bare `except` or `except Exception` counts too, unless the `try` holds a loop or a `with`,
    since it is then there to report errors.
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
    """Returns a `Site` for the script's line that is now importing or looking up a name.

    That is the nearest line on the call stack outside the import system and `harness.legacy`. The
    `Site` says whether the line is in a `try` with a fallback, reads an attribute, or names a base
    class.
    """
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_MACHINERY):
        frame = frame.f_back
    guarded, bases = _marked_lines(frame.f_code.co_filename)
    operation = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    return Site(frame.f_lineno in guarded, operation.startswith("LOAD_"), frame.f_lineno in bases)


@functools.cache
def _marked_lines(path: str) -> tuple[set[int], set[int]]:
    """Parses a Python file, and returns two sets of its line numbers.

    The first has the lines in the body of a `try` with a fallback for a missing import or
    attribute. The second has the lines that name a class's bases. Both are empty if the file cannot
    be parsed.
    """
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
