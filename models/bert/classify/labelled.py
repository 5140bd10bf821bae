"""Reads the texts and labels for classification, from a GLUE task's files or from custom tables."""

import collections
import logging
import math
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.data.formats import example
from harness.data.formats.tables import JSON_SUFFIXES, Row, Table
from harness.errors import InputError
from harness.models.bert.classify.glue import Layout
from harness.models.bert.text import Text
from harness.storage import files

log = logging.getLogger(__name__)

MAX_LABELS = 10000
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_SEPARATOR = re.compile("[,;|]")
_FLOAT32_MAX = 3e38
# What data frames and databases write for a missing value.
_NO_VALUE = {"nan", "na", "n/a", "null", "<na>", "-", "?"}
# One entry of a vector that has a place for each class, as Python, NumPy or JSON writes it.
_BIT = re.compile(r"[01](\.0*)?|true|false", re.IGNORECASE)
# If classes average at least this many rows, a class with one row is probably a typo.
_ROWS_PER_CLASS = 10


@dataclass(frozen=True)
class Columns:
    """The columns to read from a custom table, by name: the texts first, then any label."""

    names: tuple[str, ...]
    is_labelled: bool

    def rows(self, table: Table, labels: Sequence[str]) -> Iterator[Row]:
        """Yields a `Row` for each example in `table`: its line number, its texts and any label.

        `labels` is unused, and is there to match `glue.Layout.rows`.
        """
        for row in table.select(self.names, self.names[-1:] if self.is_labelled else ()):
            is_kept = table.keeps_empty_rows or "".join(row.cells[:-1]).strip()
            if self.is_labelled and not is_kept:
                raise table.error(
                    row.line,
                    f"{self.names[0]!r} is empty in this row. Add the text, or remove the row.",
                )
            yield row


@dataclass(frozen=True)
class LabelledFile:
    """A TSV, CSV or JSON Lines file of texts and labels, to validate and convert to TFRecords.

    Attributes:
        table: The file.
        layout: Which columns hold the texts and the label.
        multi_label: Whether a text may have any number of labels.
    """

    table: Table
    layout: Layout | Columns
    multi_label: bool = False

    def labels(self, may_be_lists: bool = True) -> list[str]:
        """Returns the sorted class names that occur in the file.

        If every label is a vector of zeros and ones, the classes are the vector's indices. Likely
        mistakes raise `InputError`, such as an empty label, two spellings of one label, or a single
        class. So does a label that looks like a list, such as "a,b", unless the file is
        single-label and `may_be_lists` is false.
        """
        rows = self._rows(())
        if width := _vector_width(rows):
            return list(map(str, range(width)))
        first_seen: dict[str, tuple[str, int]] = {}
        counts: collections.Counter[str] = collections.Counter()
        found = ((line, x) for line, cells in rows for x in self._labels_in(cells[-1], line))
        for line, label in found:
            if not (label := unicodedata.normalize("NFC", label)):
                raise self.table.error(
                    line, "the label is empty. Add the label, or remove the row."
                )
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
                    "classes. If the labels are scores, add --regression. Otherwise list the "
                    "classes in --labels, or check that --label_column names the right column.",
                )
        if len(first_seen) < 2:
            raise InputError(
                f"{self.table.flag}: {self.table.path} has only one class, and a classifier needs "
                "at least two. Add examples of another class, or check --label_column."
            )
        if may_be_lists or self.multi_label:
            self._refuse_lists(first_seen)
        is_large = counts.total() >= _ROWS_PER_CLASS * len(counts)
        for key, (label, line) in first_seen.items():
            if key in _NO_VALUE and not (key == "-" and "+" in counts):
                raise self.table.error(
                    line,
                    f"the label {label!r} may be a missing value. Label or remove the "
                    f"{counts[key]} row(s) that have it. If it is a real class, list all classes "
                    "in --labels.",
                )
        if is_large and (rare := [first_seen[x] for x, count in counts.items() if count == 1]):
            place = self.table.error(rare[0][1], f"the label {rare[0][0][:40]!r}")
            log.warning(
                "%s becomes a class, but only this row has it. If it is a typo, correct it.", place
            )
        if all(map(_NUMBER.fullmatch, first_seen)):
            return sorted(first_seen, key=float)
        return sorted(label for label, _ in first_seen.values())

    def examples(self, labels: Sequence[str]) -> Iterator[tuple[Sequence[str], Any]]:
        """Yields each row's texts and target, given the class names `labels`.

        The target is a class index, a score if `labels` is empty, or None if the row has no label.
        With `multi_label` it is a list with 0 or 1 for each class.
        """
        numbers = {_plain(label): number for number, label in enumerate(labels)}

        def target(label: str, line: int) -> float:
            if (found := numbers.get(_plain(label)) if labels else _score(label)) is None:
                known = f"one of {', '.join(labels[:20])}" if labels else "a number such as 2.5"
                raise self.table.error(
                    line, f"the label {label[:40]!r} is not {known}. Correct or remove the row."
                )
            return found

        rows = self._rows(labels)
        # With more classes, the rows of a small file may all happen to list the classes 0 and 1.
        are_vectors = self.layout.is_labelled and _vector_width(rows) == len(labels) > 0
        for line, cells in rows:
            if not self.layout.is_labelled:
                yield cells, None
                continue
            if self.table.keeps_empty_rows and not (cells[-1].strip() or self.multi_label):
                yield cells[:-1], None
                continue
            own: Sequence[float]
            if are_vectors:
                own = [place for place, bit in enumerate(_bits(cells[-1])) if bit]
            else:
                own = [target(label, line) for label in self._labels_in(cells[-1], line)]
            if len(own) != 1 and not self.multi_label:
                raise self.table.error(
                    line,
                    f"the row has {len(own)} labels, but exactly one is expected. To allow any "
                    "number, add --multi_label.",
                )
            yield (
                cells[:-1],
                [int(n in own) for n in range(len(labels))] if self.multi_label else own[0],
            )

    def records(self, labels: Sequence[str], text: Text, length: int) -> Iterator[bytes]:
        """Yields each row as a serialized `tf.train.Example` with BERT's inputs and `label_ids`.

        Args:
            labels: The class names, in the order of their ids. Empty for regression.
            text: The vocabulary and tokenizer.
            length: The number of tokens to which each example is padded or truncated.
        """
        examples = list(self.examples(labels))
        encoded, cut = text.encode((texts for texts, _ in examples), length), 0
        for (integers, truncated), (_, target) in zip(encoded, examples, strict=True):
            cut += bool(truncated)
            integers["is_real_example"] = [1]
            label = {"label_ids": target if isinstance(target, list) else [target or 0]}
            yield (
                example.encode(integers | label, {}) if labels else example.encode(integers, label)
            )
        if cut:
            log.warning(
                "%s: %d of %d examples have over %d tokens (--max_seq_length), and are truncated.",
                *(self.table.path, cut, len(examples), length),
            )

    def _labels_in(self, cell: str, line: int) -> list[str]:
        cell = cell.strip()
        if not self.multi_label:
            is_json = Path(self.table.path).suffix.lower() in JSON_SUFFIXES
            if is_json and re.match(r'\[[]"\d]', cell):
                raise self.table.error(
                    line,
                    "the label is a list, but one label per text is expected. To allow several, "
                    "add --multi_label.",
                )
            return [cell]
        if (bits := _bits(cell)) and len(set(bits)) < len(bits):
            raise self.table.error(
                line,
                f"the label is a vector of {len(bits)} zeros and ones, but the vectors do not "
                "match the classes. Give every row a vector of the same length, with one entry "
                "per class.",
            )
        # A list, as JSON or a data frame writes it.
        if cell.startswith('["'):
            where = f"{self.table.flag}: {self.table.path}, line {line}"
            parts = list(map(str, files.parse_json_object(f'{{"": {cell}}}', where)[""]))
        else:
            parts = [
                x.strip().strip("'")
                for x in _SEPARATOR.split(cell.removeprefix("[").removesuffix("]"))
            ]
        return list(filter(None, map(str.strip, parts)))

    def _refuse_lists(self, first_seen: Mapping[str, tuple[str, int]]) -> None:
        """Raises `InputError` if a label looks like several, and would wrongly become one class.

        `first_seen` maps each normalized label in the file to its spelling and first line number.
        """
        for label, line in first_seen.values():
            if self.multi_label:
                parts = list(map(_plain, label.split()))
                is_list = all(part in first_seen for part in parts)
                remedy = "Separate labels with commas. If it is one class, list all in --labels."
            else:
                parts = [_plain(x.strip(" []'\"")) for x in _SEPARATOR.split(label)]
                is_list = label.startswith("[") or any(part in first_seen for part in parts)
                remedy = (
                    "Add --multi_label if texts can have several labels, or --nomulti_label if "
                    "this is the name of one class."
                )
            if len(parts) > 1 and is_list:
                raise self.table.error(line, f"the label {label[:40]!r} may be several. {remedy}")

    def _rows(self, labels: Sequence[str]) -> list[Row]:
        if not (rows := list(self.layout.rows(self.table, labels))):
            raise InputError(
                f"{self.table.flag}: {self.table.path} holds no examples. Add rows of data, or "
                "pass another file."
            )
        return rows


def require_distinct(labels: Sequence[str]) -> None:
    """Raises `InputError` unless the names in --labels are two or more, unique and not empty."""
    if len(set(map(_plain, labels))) != len(labels) or len(labels) < 2 or not all(labels):
        raise InputError(
            "--labels must list two or more different class names, as in --labels=bad,good."
        )


def reordered(labels: list[str], like: Sequence[str]) -> list[str]:
    """Returns `labels` in the order of `like` if both have the same classes, or else unchanged.

    Names are compared loosely, so that TRUE equals true and 1.0 equals 1.
    """
    by_key, keys = {_plain(label): label for label in labels}, [_plain(str(x)) for x in like]
    return [by_key[key] for key in keys] if sorted(keys) == sorted(by_key) else labels


def _bits(cell: str) -> list[bool]:
    """Parses a vector of zeros and ones, such as "[0, 1, 0]". Returns [] for any other cell."""
    parts = re.split(r"[\s,;|]+", cell.strip().strip("[]()").strip())
    is_vector = len(parts) > 1 and all(map(_BIT.fullmatch, parts))
    return [part[0] in "1tT" for part in parts] if is_vector else []


def _vector_width(rows: Sequence[Row]) -> int:
    """Returns N if every row's label is a vector of N zeros and ones, like "[0, 1]", else 0."""
    widths = (len(_bits(row.cells[-1])) for row in rows if "".join(row.cells).strip())
    first = next(widths, 0)
    return first if first and all(width == first for width in widths) else 0


def _plain(label: str) -> str:
    """Returns a normalized label for comparisons, so that TRUE equals true and 1.0 equals 1."""
    whole = re.fullmatch(r"(-?\d+)\.0*", label)
    return whole[1] if whole else unicodedata.normalize("NFKC", label).casefold().rstrip(".")


def _score(label: str) -> float | None:
    value = float(label) if _NUMBER.fullmatch(label) else math.inf
    return value if abs(value) < _FLOAT32_MAX else None
