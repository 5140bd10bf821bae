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
    """JSON can spell half a surrogate pair, as where an emoji was cut. UTF-8 cannot."""
    return re.sub("[\ud800-\udfff]", "\ufffd", text)


@dataclass(frozen=True)
class Node:
    """A JSON object that knows its place in the file."""

    content: Mapping[str, Any]
    where: str

    @classmethod
    def read(cls, path: str, flag: str, max_bytes: int) -> "Node":
        return cls(files.read_json_object(path, flag, max_bytes), f"{flag}: {path}")

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.where}: {problem}")

    def get(self, key: str, *kinds: type, optional: bool = False) -> Any:
        value = self.content.get(key)
        if int in kinds and isinstance(value, float) and value.is_integer():
            return int(value)
        if type(value) not in kinds and not (optional and value is None):
            found = "missing" if value is None else repr(value)[:40]
            raise self.error(f"{key!r} is {found}. Give {_KINDS[kinds[0]]}.")
        return encodable(value) if isinstance(value, str) else value

    def children(self, key: str, optional: bool = False) -> list["Node"]:
        values = self.get(key, list, optional=optional) or []
        if not all(isinstance(value, dict) for value in values):
            raise self.error(f"{key!r} must list objects, in braces. Correct it.")
        return [Node(value, f"{self.where}, {key}[{n}]") for n, value in enumerate(values)]
