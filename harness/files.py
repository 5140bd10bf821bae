"""Reads text as people save it, and writes files that appear whole or not at all."""

import codecs
import contextlib
import hashlib
import io
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.storage import placeholders, remote

MAX_JSON_BYTES = 1 << 20
MAX_JSON_DEPTH = 32
MAX_LINE_CHARACTERS = 1 << 24

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_SNIFF_BYTES = 1 << 16


def read_lines(
    path: str | Path, what: str, max_bytes: int | None = None, max_line: int | None = None
) -> Iterator[str]:
    """Yields the lines of a text file without their endings. `what` names it in errors."""
    with _explaining(path, what):
        yield from _decoded_lines(path, what, max_bytes, max_line or MAX_LINE_CHARACTERS)


def read_bytes(path: str | Path, what: str, max_bytes: int) -> bytes:
    with _explaining(path, what), placeholders.open_binary(path) as file:
        content = file.read(max_bytes + 1)
    if len(content) > max_bytes:
        raise _too_large(path, what, max_bytes)
    return content


def _too_large(path: str | Path, what: str, max_bytes: int) -> InputError:
    return InputError(
        f"{what}: {path} is over the limit of {max_bytes:,} bytes. Check that it is the right file."
    )


@contextlib.contextmanager
def _explaining(path: str | Path, what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{what}: cannot read {path}: {error.strerror}. Check the path and its permissions."
        ) from None


def _decoded_lines(
    path: str | Path, what: str, max_bytes: int | None, max_line: int
) -> Iterator[str]:
    with placeholders.open_binary(path, _SNIFF_BYTES) as raw:
        head = raw.peek(_SNIFF_BYTES)
        encoding = next((name for mark, name in _BYTE_ORDER_MARKS if head.startswith(mark)), None)
        if encoding is None and head[:64].count(0) > len(head[:64]) // 4:
            raise InputError(
                f"{what}: {path} is binary, or UTF-16 with no byte-order mark. Give UTF-8 text."
            )
        # A lone carriage return ends a line only in files that have no line feeds.
        newline = "\r" if b"\r" in head and b"\n" not in head else "\n"
        errors = "strict" if encoding else "surrogateescape"
        text = io.TextIOWrapper(raw, encoding or "utf-8", errors, newline)
        number = size = 0
        try:
            while line := text.readline(max_line + 1):
                number += 1
                size += len(line) if line.isascii() else len(line.encode())
                if max_bytes is not None and size > max_bytes:
                    raise _too_large(path, what, max_bytes)
                if len(line) > max_line:
                    raise InputError(
                        f"{what}: {path}, line {number} is over the limit of "
                        f"{max_line:,} characters. Split it."
                    )
                # Joined files carry byte-order marks at the start of later lines too.
                yield line.rstrip("\r\n").removeprefix("\ufeff")
        except UnicodeError:
            raise InputError(
                f"{what}: {path}, line {max(number, 1)} is not valid {encoding or 'UTF-8'} text. "
                "Save the file as UTF-8, for example with iconv."
            ) from None


def read_json_object(
    path: str | Path, what: str, max_bytes: int = MAX_JSON_BYTES
) -> dict[str, Any]:
    text = "\n".join(read_lines(path, what, max_bytes, max_line=max_bytes + 1))
    return parse_json_object(text, f"{what}: {path}")


def parse_json_object(text: str, where: str) -> dict[str, Any]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        merged = dict(pairs)
        for key, value in pairs:
            if value is not merged[key] and value != merged[key]:
                raise InputError(f"{where} gives {key!r} two values. Keep one.")
        return merged

    too_deep = InputError(f"{where} nests deeper than {MAX_JSON_DEPTH} levels. Flatten it.")
    try:
        content = json.loads(text, object_pairs_hook=unique)
    except ValueError as error:
        raise InputError(f"{where} is not valid JSON ({error}). Correct it.") from None
    except RecursionError:
        raise too_deep from None
    if _nests_deeper(content, MAX_JSON_DEPTH):
        raise too_deep
    if not isinstance(content, dict):
        raise InputError(f"{where} must hold one JSON object, in braces.")
    return content


def _nests_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_nests_deeper(child, levels - 1) for child in children)


@contextlib.contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yields a scratch path, whose file or directory replaces `path` if the block succeeds."""
    scratch, displaced = (path.with_name(f".{path.name}.{end}") for end in ("partial", "displaced"))
    _remove(scratch)
    try:
        yield scratch
        for member in (*scratch.rglob("*"), scratch) if durable else ():
            sync(member)
        if scratch.is_dir() and path.exists():  # A rename cannot replace a directory.
            _remove(displaced)
            path.rename(displaced)
        scratch.replace(path)
        _remove(displaced)
    except OSError as error:
        if error.filename in (None, str(scratch)):
            error.filename = str(path)
        raise
    finally:
        _remove(scratch)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def link(source: Path, path: Path) -> None:
    """Gives a file a second name, or a copy where the file system has no links."""
    with replacing(path) as scratch:
        try:
            os.link(source, scratch)
        except OSError:
            shutil.copyfile(source, scratch)


def digest(path: str | Path, what: str) -> str:
    total = hashlib.sha256()
    with _explaining(path, what), placeholders.open_binary(path) as file:
        while chunk := file.read(1 << 20):
            total.update(chunk)
    return total.hexdigest()


def visible_files(directory: Path) -> Iterator[Path]:
    """All below it, without the hidden ones."""
    for parent, folders, names in os.walk(directory):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))


def cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "harness"


def sync(path: Path) -> None:
    """Forces a file, or the entries of a directory, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some network file systems cannot sync a directory.
            raise
    finally:
        os.close(descriptor)


def require_local_directory(path: Path, what: str) -> None:
    """Checks early, and without creating it, that a directory can be made at `path`."""
    if path.parts and path.parts[0].endswith(":"):
        raise InputError(f"{what}: {path} {remote.UNKNOWN_SCHEME}")
    nearest = next(place for place in (path, *path.absolute().parents) if os.path.exists(place))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"{what}: {nearest} is not a writable directory. Choose another path.")


def make_directory(path: Path, what: str) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"{what}: cannot create the directory {path}: {error.strerror}. Choose another path."
        ) from None
