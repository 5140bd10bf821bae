"""Files of texts and labels: a GLUE task's, or a user's own."""

import collections
import logging
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from harness.data.formats import example
from harness.data.formats.table_slips import Row
from harness.data.formats.tables import Table
from harness.errors import InputError
from harness.models.bert.classify.glue import Layout
from harness.models.bert.text import Text

log = logging.getLogger(__name__)

MAX_LABELS = 10000
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_FLOAT32_MAX = 3e38
# What data frames and databases write for a missing value.
_NO_VALUE = {"nan", "na", "n/a", "null", "<na>", "-", "?"}
# With this many rows a class, a class of one row is likely a slip.
_ROWS_A_CLASS = 10


@dataclass(frozen=True)
class Columns:
    """The column names of a user's own file: the texts, and then any label."""

    names: tuple[str, ...]
    is_labelled: bool

    def rows(self, table: Table, labels: Sequence[str]) -> Iterator[Row]:
        for row in table.select(self.names):
            if self.is_labelled and not "".join(row.cells[:-1]).strip():
                raise table.error(row.line, f"{self.names[0]!r} is empty. Fill or remove the row.")
            yield row


@dataclass(frozen=True)
class LabelledFile:
    """A table of texts and labels, from which records are made."""

    table: Table
    layout: Layout | Columns

    def labels(self) -> list[str]:
        """The classes that occur, sorted."""
        first_seen: dict[str, tuple[str, int]] = {}
        counts: collections.Counter[str] = collections.Counter()
        for line, cells in self._rows(()):
            if not (label := unicodedata.normalize("NFC", cells[-1].strip())):
                raise self.table.error(line, "the label is empty. Fill or remove the row.")
            known, at = first_seen.setdefault(_plain(label), (label, line))
            counts[_plain(label)] += 1
            if known != label and not _NUMBER.fullmatch(label):
                raise self.table.error(
                    line, f"the label {label!r} is spelt {known!r} on line {at}. Use one spelling."
                )
            if len(first_seen) > MAX_LABELS or (_NUMBER.fullmatch(label) and float(label) % 1):
                raise self.table.error(
                    line,
                    f"the label {label[:40]!r} is a fraction, or there are over {MAX_LABELS:,} "
                    "classes. Add --regression, list --labels, or correct --label_column.",
                )
        if len(first_seen) < 2:
            raise InputError(
                f"{self.table.flag}: {self.table.path} has only one class. Add examples of another."
            )
        is_large = counts.total() >= _ROWS_A_CLASS * len(counts)
        if odd := [x for x, count in counts.items() if x in _NO_VALUE or (count == 1 and is_large)]:
            label, line = first_seen[odd[0]]
            place = self.table.error(line, f"the label {label[:40]!r}")
            log.warning(
                "%s becomes a class, with %d row(s). Remove those if it is a slip.",
                place,
                counts[odd[0]],
            )
        if all(map(_NUMBER.fullmatch, first_seen)):
            return sorted(first_seen, key=float)
        return sorted(label for label, _ in first_seen.values())

    def examples(self, labels: Sequence[str]) -> Iterator[tuple[Sequence[str], Any]]:
        """The texts and the target: a class's number, a score, or None if there is no label."""
        numbers = {_plain(label): number for number, label in enumerate(labels)}
        for line, cells in self._rows(labels):
            if not self.layout.is_labelled:
                yield cells, None
                continue
            label = cells[-1].strip()
            target = numbers.get(_plain(label)) if labels else _score(label)
            if target is None:
                known = f"one of {', '.join(labels[:20])}" if labels else "a number such as 2.5"
                raise self.table.error(
                    line, f"the label {label[:40]!r} is not {known}. Correct or remove the row."
                )
            yield cells[:-1], target

    def records(self, labels: Sequence[str], text: Text, length: int) -> Iterator[bytes]:
        examples = list(self.examples(labels))
        inputs = text.cut_inputs((texts for texts, _ in examples), length)
        for integers, (_, target) in zip(inputs, examples, strict=True):
            integers["is_real_example"] = [1]
            label = {"label_ids": [target or 0]}
            yield (
                example.encode(integers | label, {}) if labels else example.encode(integers, label)
            )

    def _rows(self, labels: Sequence[str]) -> Iterator[Row]:
        row = None
        for row in self.layout.rows(self.table, labels):
            yield row
        if row is None:
            raise InputError(
                f"{self.table.flag}: {self.table.path} holds no example. Check the file."
            )


def require_distinct(labels: Sequence[str]) -> None:
    if len(set(map(_plain, labels))) != len(labels) or len(labels) < 2 or not all(labels):
        raise InputError("--labels must list two or more different classes, such as bad,good.")


def reordered(labels: list[str], like: Sequence[str]) -> list[str]:
    """In the order of `like`, if that has the same classes."""
    by_key, keys = {_plain(label): label for label in labels}, [_plain(str(x)) for x in like]
    return [by_key[key] for key in keys] if sorted(keys) == sorted(by_key) else labels


def _plain(label: str) -> str:
    """Spreadsheets write true as TRUE, and data frames write 1 as 1.0."""
    whole = re.fullmatch(r"(-?\d+)\.0*", label)
    return whole[1] if whole else unicodedata.normalize("NFKC", label).casefold().rstrip(".")


def _score(label: str) -> float | None:
    value = float(label) if _NUMBER.fullmatch(label) else math.inf
    return value if abs(value) < _FLOAT32_MAX else None
