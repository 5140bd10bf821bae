"""Finds the user's own source files that a script imports, so that `--check` reads them too."""

import os
from collections.abc import Iterator
from pathlib import Path

from harness.legacy.check import installed


def files_of(name: str, importer: Path, script: Path) -> Iterator[Path]:
    """Yields the source files that importing `name` would run, other than installed packages.

    Args:
        name: The module's dotted name. That of a relative import begins with dots.
        importer: The file that has the import statement.
        script: The top-level script whose imports led to `importer`. Its directory is searched
            first for an absolute import.
    """
    parts = name.lstrip(".").split(".") if name.strip(".") else []
    if level := len(name) - len(name.lstrip(".")):
        roots = list(importer.absolute().parents)[level - 1 : level]
    else:
        roots = [
            script.parent,
            Path(),
            *map(Path, os.environ.get("PYTHONPATH", "").split(os.pathsep)),
        ]
        # Scripts extend sys.path, most often by the directories above them.
        if not installed.exists(parts[0]):
            roots += [importer.parent, *list(script.absolute().parents)[1:4]]
    for root in roots if parts and parts[0] != "harness" else ():
        places = [root.joinpath(*parts[:count]) for count in range(1, len(parts) + 1)]
        candidates = (x for place in places for x in (place / "__init__.py", Path(f"{place}.py")))
        if found := list(filter(os.path.isfile, candidates)):
            yield from map(Path, map(os.path.relpath, found) if not script.is_absolute() else found)
            return
