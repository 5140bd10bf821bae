"""Finds and parses the Python files for `--check`, within limits on their number and size."""

import ast
import importlib.util
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.errors import InputError

MAX_FILES = 50_000
MAX_DIRECTORY_DEPTH = 64
MAX_FILE_BYTES = 2 << 20
MAX_NESTING = 1000

_SKIPPED = frozenset({"__pycache__", "node_modules", "site-packages"})


class Unreadable(Exception):
    """Raised when a source file cannot be parsed, or is over a limit of `--check`."""

    def __init__(self, reason: str, line: int | None = None) -> None:
        super().__init__(reason)
        self.line = line or 1


def find(arguments: Sequence[str]) -> list[Path]:
    """Returns the files in `arguments`, and the .py files under its directories, each once.

    Raises `InputError` if a path does not exist, or if there are no files or too many.
    """
    found: dict[str, Path] = {}
    for argument in arguments:
        if not os.path.exists(argument):
            raise InputError(
                f"--check: there is no file or directory {argument!r}. Give the sources' paths, "
                "after any flags."
            )
        for path in _walk(Path(argument), 0) if os.path.isdir(argument) else [Path(argument)]:
            found.setdefault(os.path.realpath(path), path)
            if len(found) > MAX_FILES:
                raise InputError(
                    f"--check: {argument} is over the limit of {MAX_FILES:,} Python files. "
                    "Check its subdirectories one at a time."
                )
    if not found:
        raise InputError(
            f"--check: no .py file is in {', '.join(arguments)}. Pass a script, or a directory "
            "that holds Python files."
        )
    return list(found.values())


def _walk(directory: Path, depth: int) -> Iterator[Path]:
    """Yields the .py files in a tree, skipping hidden and linked directories and virtualenvs.

    `depth` counts the levels of recursion so far. Raises `InputError` if that is too many, or if a
    directory cannot be listed.
    """
    if depth > MAX_DIRECTORY_DEPTH:
        raise InputError(
            f"--check: {directory} is over the limit of {MAX_DIRECTORY_DEPTH} levels of "
            "directories. Pass a directory further down to --check."
        )
    try:
        entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(
            f"--check: cannot list {directory}: {error.strerror}. Check its permissions."
        ) from None
    for entry in entries:
        path = directory / entry.name
        if entry.name.startswith(".") or entry.name in _SKIPPED:
            continue
        if not entry.is_dir(follow_symlinks=False):
            yield from [path] if path.suffix.lower() == ".py" else []
        elif not os.path.exists(path / "pyvenv.cfg"):
            yield from _walk(path, depth + 1)


def parse(path: Path) -> ast.Module:
    """Returns a file's syntax tree.

    Raises `Unreadable` if Python 3 cannot read or parse the file, or if it is too large or too
    deeply nested for `--check`.
    """
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(_content(path))
    except SyntaxError as error:
        raise Unreadable(_explain(error), error.lineno) from None
    except ValueError as error:
        raise Unreadable(f"Python cannot read this file: {error}. Save it as UTF-8.") from None
    except (RecursionError, MemoryError):
        raise _too_deep() from None
    level: list[ast.AST] = [tree]
    for _ in range(MAX_NESTING):
        if not (level := [child for node in level for child in ast.iter_child_nodes(node)]):
            return tree
    raise _too_deep()


def _content(path: Path) -> bytes:
    if not os.path.isfile(path):
        raise Unreadable("This is a broken link, or not a regular file. Put the source file there.")
    if path.suffix == ".ipynb":
        raise Unreadable(
            "This file is a notebook. Convert it with 'jupyter nbconvert --to script', and check "
            "the resulting .py file."
        )
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise Unreadable(
            f"This file cannot be read: {error.strerror}. Check its permissions."
        ) from None
    if len(content) > MAX_FILE_BYTES:
        raise Unreadable(
            f"This file is over the limit of {MAX_FILE_BYTES:,} bytes. Split it to check it."
        )
    if b"\0" in content:
        raise Unreadable(
            "This file is UTF-16, or not text, so Python cannot read it. Save it as UTF-8."
        )
    # The parser lets stray bytes pass in a comment, where `python script.py` does not.
    importlib.util.decode_source(content)
    return content


def _too_deep() -> Unreadable:
    return Unreadable(
        f"An expression in this file nests over the limit of {MAX_NESTING} levels. Split it up."
    )


def _explain(error: SyntaxError) -> str:
    reason = error.msg.rstrip(".")
    if any(word in reason for word in ("encoding", "decode", "non-printable")):
        return f"Python cannot read this file: {reason}. Save it as plain UTF-8."
    return f"Python 3 cannot parse this file: {reason}. If it is Python 2, convert it with 2to3."
