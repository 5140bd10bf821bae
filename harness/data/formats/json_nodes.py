"""Reads nested JSON, with errors that name the place of a missing or mistyped value."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from harness.errors import InputError
from harness.storage import files

_KINDS = {
    list: "a list",
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
}


def encodable(text: str) -> str:
    """Returns `text` with each lone surrogate replaced by U+FFFD, so that UTF-8 can encode it.

    JSON can hold half of a surrogate pair, as when a text was cut in the middle of an emoji.
    """
    return re.sub("[\ud800-\udfff]", "\ufffd", text)


@dataclass(frozen=True)
class Node:
    """A JSON object with a description of its place in the file, `where`, for error messages."""

    content: Mapping[str, Any]
    where: str

    @classmethod
    def read(cls, path: str, flag: str, max_bytes: int) -> "Node":
        """Reads the JSON file `path`, and returns its top-level object as a `Node`.

        It raises `InputError` if the file is invalid or larger than `max_bytes`. `flag` is the flag
        that named the file, for error messages.
        """
        return cls(files.read_json_object(path, flag, max_bytes), f"{flag}: {path}")

    def error(self, problem: str) -> InputError:
        """Returns an `InputError` that reports `problem` at this object's place in the file."""
        return InputError(f"{self.where}: {problem}")

    def get(self, key: str, *kinds: type, optional: bool = False) -> Any:
        """Returns the value of `key`. Raises `InputError` unless its type is one of `kinds`.

        A missing or null value raises too, unless `optional` is set, which returns None for it.
        """
        value = self.content.get(key)
        if int in kinds and isinstance(value, float) and value.is_integer():
            return int(value)
        if type(value) not in kinds and not (optional and value is None):
            found = "missing" if value is None else repr(value)[:40]
            raise self.error(
                f"{key!r} is {found}, but must be {_KINDS[kinds[0]]}. Correct the file."
            )
        return encodable(value) if isinstance(value, str) else value

    def children(self, key: str, optional: bool = False) -> list["Node"]:
        """Returns the objects in the list under `key`. With `optional`, the list may be absent."""
        values = self.get(key, list, optional=optional) or []
        if not all(isinstance(value, dict) for value in values):
            raise self.error(
                f"{key!r} must list objects, in braces, but holds other values. Correct the file."
            )
        return [Node(value, f"{self.where}, {key}[{n}]") for n, value in enumerate(values)]
