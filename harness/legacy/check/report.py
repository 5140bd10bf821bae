"""Runs `--check` over the given sources, and prints each problem as `file:line: message`."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.errors import HarnessError, InputError
from harness.legacy.check import availability, following, references, sources
from harness.legacy.check.references import Choice, Reference
from harness.logs.text import plain

Finding = tuple[int, str]


def check(arguments: Sequence[str], tf2: bool) -> None:
    """Prints each import or name that would fail under `harness.legacy`, without running the code.

    Args:
        arguments: Files and directories, or `-m MODULE`. Files that they import are checked too.
        tf2: Whether the code would run with --tf2, which keeps TF2's API.

    Raises:
        HarnessError: If it has found any problem.
    """
    if arguments[0] == "-m":
        arguments = _files_of_module("".join(arguments[1:2]))
    # Each file, with the script that led to it.
    queue = [(path, path) for path in sources.find(arguments)]
    own_modules = _own_modules([path for path, _ in queue])
    seen, counts = {os.path.realpath(path) for path, _ in queue}, []
    for path, script in queue:
        source = _Source(path, script, own_modules, tf2)
        findings = source.findings()
        for line, message in findings:
            print(plain(f"{path}:{line}: {message}"), flush=True)
        counts.append(len(findings))
        for imported in source.imported:
            if (real := os.path.realpath(imported)) not in seen and len(seen) < sources.MAX_FILES:
                seen.add(real)
                queue.append((imported, script))
    if any(counts):
        faulty = sum(map(bool, counts))
        raise HarnessError(f"{sum(counts)} problem(s) in {faulty} of {len(counts)} file(s).")
    print(f"No problems found in {len(counts)} file(s).")


def _files_of_module(name: str) -> list[str]:
    found = name and list(following.files_of(f"{name}.__main__", Path("-m"), Path("-m")))
    if not found:
        raise InputError(
            f"--check: there is no module {name!r} in the current directory or on PYTHONPATH. Pass "
            "the path of its file instead."
        )
    return list(map(str, found))


class _Source:
    """Checks one source file for imports and names that would fail under `harness.legacy`.

    `findings` returns them as (line, message), and collects in `imported` the user's files that
    this one imports.

    Args:
        path: The file to check.
        script: The top-level script whose imports led to it.
        own_modules: The names of the user's own modules, which are not reported as missing.
        tf2: Whether the code would run with --tf2, which keeps TF2's API.
    """

    def __init__(self, path: Path, script: Path, own_modules: set[str], tf2: bool) -> None:
        self._path, self._script, self._own_modules, self._tf2 = path, script, own_modules, tf2
        self.imported: list[Path] = []

    def findings(self) -> list[Finding]:
        try:
            tree = sources.parse(self._path)
        except sources.Unreadable as error:
            return [(error.line, str(error))]
        # Each use of a missing name would repeat the finding at its import.
        lines: dict[str, int] = {}
        for line, message in sorted(set(self._faults(references.find(tree)))):
            lines.setdefault(message, line)
        return [(line, message) for message, line in lines.items()]

    def _faults(self, found: Sequence[Reference | Choice]) -> Iterator[Finding]:
        for each in found:
            if isinstance(each, Choice):
                branches = [list(self._faults(branch)) for branch in each.branches]
                yield from branches[0] if all(branches) else ()
                continue
            files = (
                list(following.files_of(each.name, self._path, self._script))
                if each.is_import
                else []
            )
            self.imported += files
            if not files and (fault := availability.fault(each, self._own_modules, self._tf2)):
                yield each.line, fault


def _own_modules(paths: Sequence[Path]) -> set[str]:
    """Returns the names that may be the user's own modules, which `--check` does not call missing.

    Scripts extend `sys.path` freely, so it counts every directory above one of the source files
    `paths`, and every module or directory beside one.
    """
    names: set[str] = set()
    for directory in {path.absolute().parent for path in paths}:
        names.update(directory.parts)
        names.update(name.partition(".")[0] for name in _sources_and_folders(directory))
    return names


def _sources_and_folders(directory: Path) -> list[str]:
    names = os.listdir(directory) if os.access(directory, os.R_OK) else []
    return [n for n in names if n.endswith((".py", ".so")) or os.path.isdir(directory / n)]
