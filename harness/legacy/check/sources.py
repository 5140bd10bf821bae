"""Finds and parses Python files, within limits."""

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
    """A source file cannot be parsed, or is over a limit."""

    def __init__(self, reason: str, line: int | None = None) -> None:
        super().__init__(reason)
        self.line = line or 1


def find(arguments: Sequence[str]) -> list[Path]:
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
                    f"--check: {argument} is over the limit of {MAX_FILES:,} files. Give a part."
                )
    if not found:
        raise InputError(f"--check: no .py file is in {', '.join(arguments)}. Give another path.")
    return list(found.values())


def _walk(directory: Path, depth: int) -> Iterator[Path]:
    """Leaves out hidden directories, virtual environments and links to directories."""
    if depth > MAX_DIRECTORY_DEPTH:
        raise InputError(
            f"--check: {directory} is over the limit of {MAX_DIRECTORY_DEPTH} levels of "
            "directories. Give a path further down."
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
    """Python's own parser decodes the bytes, so this accepts exactly what Python would run."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(_content(path))
    except SyntaxError as error:
        raise Unreadable(_explain(error), error.lineno) from None
    except ValueError as error:
        raise Unreadable(f"Python cannot read it: {error}. Save it as UTF-8.") from None
    except (RecursionError, MemoryError):
        raise _too_deep() from None
    level: list[ast.AST] = [tree]
    for _ in range(MAX_NESTING):
        if not (level := [child for node in level for child in ast.iter_child_nodes(node)]):
            return tree
    raise _too_deep()


def _content(path: Path) -> bytes:
    if not os.path.isfile(path):
        raise Unreadable("It is a broken link, or not a regular file. Replace it with the source.")
    if path.suffix == ".ipynb":
        raise Unreadable(
            "It is a notebook. Check what 'jupyter nbconvert --to script' makes of it."
        )
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise Unreadable(f"It cannot be read: {error.strerror}. Check its permissions.") from None
    if len(content) > MAX_FILE_BYTES:
        raise Unreadable(f"It is over the limit of {MAX_FILE_BYTES:,} bytes. Split it to check it.")
    if b"\0" in content:
        raise Unreadable("Python cannot read it: it is UTF-16, or not text. Save it as UTF-8.")
    # The parser lets stray bytes pass in a comment, where `python script.py` does not.
    importlib.util.decode_source(content)
    return content


def _too_deep() -> Unreadable:
    return Unreadable(f"It nests over the limit of {MAX_NESTING} levels. Split the expression.")


def _explain(error: SyntaxError) -> str:
    reason = error.msg.rstrip(".")
    if any(word in reason for word in ("encoding", "decode", "non-printable")):
        return f"Python cannot read it: {reason}. Save it as plain UTF-8."
    return f"Python 3 cannot parse it: {reason}. If it is Python 2, convert it with 2to3."
