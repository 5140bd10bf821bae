"""Finds out what the installed packages contain by reading their files, without importing them."""

import functools
import importlib.util
import os
import re
import sys
from pathlib import Path


@functools.cache
def exists(package: str) -> bool:
    """Returns whether a top-level package or module is installed."""
    if package == "distutils":  # Looking for setuptools' copy would import it.
        return package in sys.stdlib_module_names or exists("setuptools")
    return package in sys.modules or importlib.util.find_spec(package) is not None


def lacks(name: str) -> int | None:
    """Returns None if a dotted name is installed, or else how many parts follow the missing one.

    For `a.b.c.d` it returns 2 if `a` has no `b`, and 0 if only `d` is missing. It reads files and
    imports nothing, so it accepts whatever follows the first part that is not a package.
    """
    package, *parts = name.split(".")
    spec = importlib.util.find_spec(package)
    if not (spec and spec.origin):
        return len(parts)
    directory = Path(spec.origin).parent
    while parts:
        part = parts.pop(0)
        if not os.path.isdir(directory / part):
            return None if part.startswith("__") or part in _members(directory) else len(parts)
        directory /= part
    return None


@functools.cache
def _members(directory: Path) -> set[str]:
    """Returns a package's modules, and the names that its `__init__` imports or assigns."""
    start = directory / "__init__.py"
    text = start.read_text("utf-8") if start.is_file() else ""
    found = re.findall(r"^from \S+ import (?:\w+ as )?(\w+)|^(\w+) =", text, re.MULTILINE)
    modules = (path.name.partition(".")[0] for path in directory.iterdir())
    return {*modules, *(imported or assigned for imported, assigned in found)}
