"""Reads text and JSON files within size limits, and checks and creates directories.

The `what` argument of these functions names the file in error messages. It is usually the flag that
the path came from.
"""

import contextlib
import hashlib
import io
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.storage import placeholders, remote

MAX_JSON_BYTES = 1 << 20
MAX_JSON_DEPTH = 32
MAX_LINE_CHARACTERS = 1 << 24


def read_lines(
    path: str | Path,
    what: str,
    max_bytes: int | None = None,
    max_line: int | None = None,
    lenient: bool = False,
) -> Iterator[str]:
    """Yields the lines of a UTF-8, UTF-16 or UTF-32 text file, without their line endings.

    Args:
        path: A local file, or the placeholder of an object in a store.
        what: Names the file in error messages, such as "--train_file".
        max_bytes: The largest allowed size of the file, or None for no limit.
        max_line: The most characters allowed in a line. The default is `MAX_LINE_CHARACTERS`.
        lenient: Whether to replace undecodable bytes and to yield an overlong line in parts,
            instead of raising an `InputError`.
    """
    max_line = max_line or MAX_LINE_CHARACTERS
    number = size = 0
    with reading(what, path), placeholders.open_binary(path) as raw:
        if max_bytes is not None and placeholders.size_of(path) > max_bytes:
            raise _too_large(path, what, max_bytes)
        # Bad bytes are escaped here, so that encoding each line finds the line that has them.
        errors = "replace" if lenient else "surrogateescape"
        text = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), errors)
        try:
            while line := text.readline(max_line + 1):
                number += 1
                size += len(line) if line.isascii() else len(line.encode())
                if max_bytes is not None and size > max_bytes:
                    raise _too_large(path, what, max_bytes)
                if len(line) > max_line and not lenient:
                    raise InputError(
                        f"{what}: {path}, line {number} is over the limit of {max_line:,} "
                        "characters. Split that line into shorter ones."
                    )
                # Concatenated files have byte-order marks at the start of later lines too.
                yield line.removesuffix("\n").removeprefix("\ufeff")
        except UnicodeError:
            raise InputError(
                f"{what}: {path}, line {max(number, 1)} is not valid text: the file is binary, or "
                "in an encoding other than Unicode. Save it as UTF-8, for example with iconv."
            ) from None


def read_bytes(path: str | Path, what: str, max_bytes: int) -> bytes:
    """Returns the content of a file. Raises `InputError` if it is unreadable or over `max_bytes`.

    `what` names the file in error messages, and is usually the flag that gave the path.
    """
    with reading(what, path), placeholders.open_binary(path) as file:
        content = file.read(max_bytes + 1)
    if len(content) > max_bytes:
        raise _too_large(path, what, max_bytes)
    return content


def _too_large(path: str | Path, what: str, max_bytes: int) -> InputError:
    return InputError(
        f"{what}: {path} is over the limit of {max_bytes:,} bytes. Check that it is the right file."
    )


@contextlib.contextmanager
def reading(what: str, path: str | Path | None = None) -> Iterator[None]:
    """Turns an `OSError` in the block into an `InputError` that names the unreadable file.

    That file is `path`, or by default the one that the `OSError` names. The message begins with
    `what`, which is usually the flag that gave the path.
    """
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{what}: cannot read {path or error.filename}: {error.strerror}. Check the path and "
            "its permissions."
        ) from None


def read_json_object(
    path: str | Path, what: str, max_bytes: int = MAX_JSON_BYTES
) -> dict[str, Any]:
    """Returns the JSON object in a file, as a dict.

    It raises `InputError` if the file is unreadable, is over `max_bytes`, or holds anything else.
    The message begins with `what`, which is usually the flag that gave the path.
    """
    text = "\n".join(read_lines(path, what, max_bytes, max_line=max_bytes + 1))
    return parse_json_object(text, f"{what}: {path}")


def parse_json_object(text: str, where: str) -> dict[str, Any]:
    """Parses `text` as one JSON object. `where` names its source in error messages.

    Raises:
        InputError: If the text is not a JSON object, nests too deeply, or gives one key two
            different values.
    """

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        merged = dict(pairs)
        for key, value in pairs:
            if value is not merged[key] and value != merged[key]:
                raise InputError(
                    f"{where} gives {key!r} two values. Remove one of the two entries."
                )
        return merged

    too_deep = InputError(
        f"{where} nests deeper than {MAX_JSON_DEPTH} levels of JSON lists and objects. Check that "
        "it is the right file, or reduce the nesting."
    )
    try:
        content = json.loads(text, object_pairs_hook=unique)
    except ValueError as error:
        raise InputError(
            f"{where} is not valid JSON ({error}). Correct the syntax at that position."
        ) from None
    except RecursionError:
        raise too_deep from None
    if _nests_deeper(content, MAX_JSON_DEPTH):
        raise too_deep
    if not isinstance(content, dict):
        raise InputError(
            f"{where} must hold one JSON object, but holds a list or a single value. Write it as "
            "key-value pairs in braces."
        )
    return content


def _nests_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_nests_deeper(child, levels - 1) for child in children)


def digest(path: str | Path, what: str) -> str:
    """Returns the SHA-256 hash of a file's content, in hexadecimal.

    If the file is unreadable, it raises an `InputError` that begins with `what`, such as a flag.
    """
    total = hashlib.sha256()
    with reading(what, path), placeholders.open_binary(path) as file:
        while chunk := file.read(1 << 20):
            total.update(chunk)
    return total.hexdigest()


def short_hash(content: bytes) -> str:
    """Returns the first 16 hexadecimal digits of the SHA-256 hash of `content`.

    Cache directories are named by it, and checkpoints store it, so it must never change.
    """
    return hashlib.sha256(content).hexdigest()[:16]


def visible_files(directory: Path) -> Iterator[Path]:
    """Yields all files under a directory, except hidden files and those in hidden directories."""
    for parent, folders, names in os.walk(directory):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))


def cache_directory() -> Path:
    """Returns the directory in which harness caches downloads and imported models."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "harness"


def require_local_directory(path: Path, what: str) -> None:
    """Raises `InputError` unless `path` is a writable local directory, or could be created as one.

    It creates nothing. `what` is the flag that gave the path, for the error message.
    """
    if path.parts and path.parts[0].endswith(":"):
        raise InputError(f"{what}: {path} {remote.UNKNOWN_SCHEME}")
    nearest = next(place for place in (path, *path.absolute().parents) if os.path.exists(place))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"{what}: {nearest} is not a writable directory. Choose another path.")


def make_directory(path: Path, what: str) -> None:
    """Creates a directory and its parents if needed. Raises `InputError` if that fails.

    `what` is the flag that gave the path, for the error message.
    """
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"{what}: cannot create the directory {path}: {error.strerror}. Choose another path."
        ) from None
