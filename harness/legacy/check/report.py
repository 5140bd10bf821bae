"""Prints each finding as `file:line: message`."""

import os
from collections.abc import Sequence
from pathlib import Path

from harness.errors import HarnessError
from harness.legacy.check import references, sources, verdicts
from harness.reporting.text import plain


def check(arguments: Sequence[str], tf2: bool) -> None:
    paths = sources.find(arguments)
    own_modules = _own_modules(paths)
    counts = []
    for path in paths:
        findings = _findings(path, own_modules, tf2)
        for line, message in findings:
            print(plain(f"{path}:{line}: {message}"), flush=True)
        counts.append(len(findings))
    if any(counts):
        faulty = sum(map(bool, counts))
        raise HarnessError(f"{sum(counts)} problem(s) in {faulty} of {len(paths)} file(s).")
    print(f"No problems found in {len(paths)} file(s).")


def _findings(path: Path, own_modules: set[str], tf2: bool) -> list[tuple[int, str]]:
    try:
        tree = sources.parse(path)
    except sources.Unreadable as error:
        return [(error.line, str(error))]
    faults = (
        (found.line, verdicts.fault(found, own_modules, tf2)) for found in references.find(tree)
    )
    return sorted({(line, message) for line, message in faults if message})


def _own_modules(paths: Sequence[Path]) -> set[str]:
    """Scripts extend sys.path freely, so any name in the tree, or beside a script, may be meant."""
    names: set[str] = set()
    for directory in {path.absolute().parent for path in paths}:
        names.update(directory.parts)
        names.update(name.partition(".")[0] for name in _sources_and_folders(directory))
    return names


def _sources_and_folders(directory: Path) -> list[str]:
    names = os.listdir(directory) if os.access(directory, os.R_OK) else []
    return [n for n in names if n.endswith((".py", ".so")) or os.path.isdir(directory / n)]
