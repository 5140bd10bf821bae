"""Splits a flagfile into flags, whether written for absl or pasted from a shell script."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from harness.errors import InputError
from harness.storage import files

MAX_BYTES = 1 << 20

_NAME = re.compile(r"--?([A-Za-z_][\w.-]*)(?=$|[\s=])")
_SHELL = re.compile(r"[12&]?>|\|&?\s*tee\b|&&|[&;]$")
# What follows a value: a flag, a comment, a shell's syntax, or a flag with the wrong dashes.
_END_OF_VALUE = re.compile(
    rf"\s+(?=--[A-Za-z_]|#|//|{_SHELL.pattern}|-[A-Za-z_][\w-]*=|-?[\u2010-\u2015\u2212]+-?[A-Za-z_])"
)
_CLOSING_QUOTE = {'"': '"', "'": "'", "\u201c": "\u201d", "\u2018": "\u2019"}


@dataclass(frozen=True)
class RawFlag:
    """One flag as the user wrote it, before it is matched with a defined flag and parsed.

    `name` has no leading dashes, and `value` is None if none was written. `file` and `line` say
    where in a flagfile it stands. `file` is None for the command line.
    """

    name: str
    value: str | None
    file: Path | None = None
    line: int = 0

    @property
    def where(self) -> str:
        """The prefix "FILE, line N: " for messages about this flag, or "" outside a flagfile."""
        return f"{self.file}, line {self.line}: " if self.file else ""


def read(path: Path, what: str) -> list[RawFlag]:
    """Returns the flags in a flagfile, in order, as names and unparsed values.

    Args:
        path: The flagfile. Any --flagfile inside it is returned like other flags, and not read.
        what: What an error calls the file if it cannot be read, such as "--flagfile".
    """
    found: list[RawFlag] = []
    continued = False
    for number, line in enumerate(files.read_lines(path, what, MAX_BYTES), 1):
        line = line.strip()
        if not line or line.startswith(("#", "//")):
            continue
        if continued and found and found[-1].value is None and not _NAME.match(line):
            line = f"--{found.pop().name} {line}"
        continued = line.endswith("\\")
        found.extend(_split(line.removesuffix("\\").rstrip(), RawFlag("", None, path, number)))
    return found


def _split(text: str, place: RawFlag) -> Iterator[RawFlag]:
    while text and not text.startswith(("#", "//")):
        if _SHELL.match(text):
            raise InputError(
                f"{place.where}{text[:60]!r} is for a shell, but no shell reads a flagfile. Remove "
                "that text, or if it is part of a value, put quotes around the value."
            )
        name = _NAME.match(text)
        if name is None:
            raise InputError(
                f"{place.where}{text[:60]!r} is not a flag. Write --name=value with two plain "
                "hyphens, or start the line with # to make it a comment."
            )
        value, text = _take_value(text[name.end() :], place)
        yield replace(place, name=name[1], value=value)


def _take_value(text: str, place: RawFlag) -> tuple[str | None, str]:
    """Returns a flag's value, or None if it has none, and the rest of the flagfile's line.

    Args:
        text: What follows the flag's name on the line. The value may follow an `=` or a space, and
            may be quoted.
        place: Gives the file and line number for the `InputError` about an unclosed quote.
    """
    has_equals = text.lstrip().startswith("=")
    if has_equals:
        text = text.lstrip()[1:]
    bare = text.lstrip()
    if closing := _CLOSING_QUOTE.get(bare[:1]):
        value, closed, rest = bare[1:].partition(closing)
        if not closed:
            raise InputError(
                f"{place.where}the quote is never closed. Add a {closing} at the end of the value."
            )
        return value, re.sub(r"^\\\s+", "", rest.strip())
    # As in absl, an unquoted value may hold spaces.
    value, *remainder = _END_OF_VALUE.split(text, maxsplit=1)
    value = value.strip()
    if remainder:
        value = value.removesuffix("\\").rstrip()
    return (value if value or has_equals else None), "".join(remainder)
