"""Reads a graph's own inputs from arrays, tables, JSON Lines, text or records of examples."""

import base64
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from harness.data import records
from harness.data.formats import array_files, tables, tfrecord
from harness.errors import InputError
from harness.export import features
from harness.export.features import Feature
from harness.export.graph.editable import Arrays
from harness.storage import files

ARRAY_SUFFIXES = (".npy", ".npz")

_INPUT = "the text"


@dataclass(frozen=True)
class Inputs:
    """What a graph takes. Files may name an input by its node or by its key."""

    # Each one's type and shape.
    takes: Mapping[str, tuple[str, Sequence[int | None]]]
    keys: Mapping[str, str] = field(default_factory=dict)
    is_batched: bool = True
    # What it parses from the input `examples`. With none such, each feature is an input.
    features: Sequence[Feature] = ()
    examples: str | None = None

    @property
    def takes_text(self) -> bool:
        """Whether a line of text is all that it needs."""
        return [dtype for dtype, _ in self.takes.values()] == ["string"] and not self.features

    def read(self, operand: str, flag: str) -> Iterator[Arrays]:
        """Batches: all that a file of arrays holds, or else one for each row."""
        path = Path(operand).expanduser()
        if path.suffix in ARRAY_SUFFIXES:
            return iter(
                [array_files.read_inputs(path, flag, self.takes, self.keys, self.is_batched)]
            )
        if path.suffix.lower() in tables.JSON_SUFFIXES:
            rows: Iterable[tuple[int, Any]] = tables.Table(str(path), flag).objects()
        elif self.takes_text and path.suffix.lower() == ".txt":
            lines = enumerate(files.read_lines(path, flag), 1)
            rows = ((number, dict.fromkeys(self.takes, x)) for number, x in lines)
        elif tables.is_table(operand):
            rows = self._cells(tables.Table(str(path), flag, keeps_empty_rows=True))
        elif self.features:
            return self._records(path, flag)
        else:
            raise InputError(
                f"{flag}: {operand} does not say how to feed {', '.join(self.takes)}. Give them "
                "as an .npz, .csv or .jsonl file."
            )
        return (self.batch_of(row, f"{flag}: {path}, line {number}") for number, row in rows)

    def batch_of(self, row: Mapping[str, Any], where: str) -> Arrays:
        batch, known = {}, {feature.name: feature for feature in self.features}
        for name, (dtype, shape) in self.takes.items():
            key = self.keys.get(name, name)
            if name == self.examples:
                parts = ((x, _feature(x, row.get(x.name), where)) for x in self.features)
                value = np.array(features.serialize(parts), object)
            elif key in known and not self.examples:
                value = _feature(known[key], row.get(key), where)
            else:
                sides = shape[self.is_batched :]
                value = _array(row.get(key, row.get(name)), dtype, sides, f"{where}: {key!r}")
            batch[name] = value[None] if self.is_batched else value
        return batch

    def _cells(self, table: tables.Table) -> Iterator[tuple[int, Mapping[str, Any]]]:
        names = [*(self.keys.get(name, name) for name in self.takes), *self.takes]
        names = list(dict.fromkeys(names + [feature.name for feature in self.features]))
        if present := [name for name in names if table.has([name])]:
            return (
                (x.line, dict(zip(present, x.cells, strict=True))) for x in table.select(present)
            )
        if len(self.takes) > 1 or self.features:
            raise table.error(1, f"no column is named {', '.join(names)}. Add a header.")
        # The one input is then the whole row.
        rows = table.select(table.columns())
        return ((x.line, {names[0]: x.cells if x.cells[1:] else x.cells[0]}) for x in rows)

    def _records(self, path: Path, flag: str) -> Iterator[Arrays]:
        def refuse(damage: tfrecord.CorruptRecord) -> None:
            raise InputError(f"{flag}: {damage}. Give a TFRecord, .csv or .jsonl file.")

        next(files.read_lines(path, flag, lenient=True), None)  # It explains a missing file.
        by_name = {feature.name: feature for feature in self.features}
        inputs = {
            name: by_name[key] for name in self.takes if (key := self.keys.get(name)) in by_name
        }
        for _, payload in records.in_order(str(path), refuse):
            examples = [payload() or b""]
            if self.examples:
                yield {self.examples: np.array(examples, object)}
            else:
                yield features.columns(inputs, examples)


def is_text(operand: str) -> bool:
    """Whether an operand of a text model is the text itself, and not the name of a file."""
    if tables.is_table(operand):
        return False
    if os.path.isfile(operand):
        raise InputError(
            f"{operand} is a file, but only .txt, .csv, .tsv and .jsonl files are read as text. "
            "Rename it, or give it on standard input, as -."
        )
    return True


def texts(operand: str) -> list[str]:
    """The operand itself, the lines of a .txt file, or the column "text" of a table.

    Blank ones are kept, so that the results can be joined to the input by their order.
    """
    if is_text(operand):
        return [operand]
    if Path(operand).suffix.lower() == ".txt":
        return list(files.read_lines(operand, _INPUT))
    table = tables.Table(operand, _INPUT, keeps_empty_rows=True)
    return [row.cells[0] for row in table.select(["text"])]


def _feature(feature: Feature, value: Any, where: str) -> Any:
    where = f"{where}: {feature.name!r}"
    if value in (None, "", []) and None in feature.sides:
        return features.as_array([(feature.default or [feature.padding])[0]], feature.dtype)
    if value in (None, "") and feature.default:
        value = feature.default
    # A category may hold spaces, and may look like a number.
    if feature.dtype == "string" and isinstance(value, str) and not value.startswith('["'):
        value = [value]
    return _array(value, feature.dtype, feature.sides, where)


def _array(value: Any, dtype: str, sides: Sequence[int | None], where: str) -> Any:
    """A list is written as JSON, or in a text with spaces. Bytes are {"b64": ...}."""
    wanted = f"{dtype} of shape {list(sides)}"
    if value is None:
        raise InputError(f"{where} is missing. Give it, as {wanted}.")
    try:
        if isinstance(value, str) and (dtype != "string" or list(sides) not in ([], [1])):
            value = json.loads(value) if value.startswith("[") else value.split()
        given = np.array(value, object)
        array = features.as_array([_scalar(x, dtype) for x in given.flat], dtype).reshape(
            given.shape
        )
        if array.ndim != len(sides):
            array = array.reshape([side or -1 for side in sides])
        if not array.size or any(
            side not in (None, n) for side, n in zip(sides, array.shape, strict=True)
        ):
            raise ValueError(f"it has the shape {list(array.shape)}")
    except (ValueError, TypeError, OverflowError, KeyError, RecursionError) as error:
        raise InputError(f"{where} must be {wanted} ({error}). Correct it.") from None
    return array


def _scalar(value: Any, dtype: str) -> Any:
    if isinstance(value, list) or value is None:
        raise ValueError("it has a gap, or lists of different lengths")
    if dtype == "string":
        return (
            base64.b64decode(value["b64"], validate=True) if isinstance(value, dict) else str(value)
        )
    if dtype == "bool":
        return {"true": True, "1": True, "false": False, "0": False}[str(value).strip().lower()]
    if "int" in dtype:
        whole = int(value) if str(value).strip().lstrip("+-").isdecimal() else float(value)
        if whole % 1 or not np.iinfo(dtype).min <= whole <= np.iinfo(dtype).max:
            raise ValueError(f"{value} is not such a number")
        return int(whole)
    if not np.isfinite(number := float(value)):
        raise ValueError(f"{value} is not finite")
    return number


def examples(inputs: Inputs, place: str, flag: str) -> list[Arrays]:
    """All that the file holds, one to a batch."""
    batches = list(inputs.read(place, flag))
    if not batches:
        raise InputError(f"{flag}: {place} holds no examples. Add some.")
    return [row for batch in batches for row in rows_of(batch)] if inputs.is_batched else batches


def rows_of(batch: Arrays) -> Iterator[Arrays]:
    count = len(next(iter(batch.values())))
    return ({name: x[row : row + 1] for name, x in batch.items()} for row in range(count))


def joined(batches: Iterable[Arrays], most: int) -> Iterator[Arrays]:
    """Joins up to `most` neighbours of one shape. Padding would change some models' results."""
    for _, alike in itertools.groupby(batches, lambda x: [value.shape[1:] for value in x.values()]):
        while group := list(itertools.islice(alike, most)):
            yield {name: np.concatenate([x[name] for x in group]) for name in group[0]}


def sampler(inputs: Inputs, place: str, flag: str) -> Callable[[int, Any], Arrays]:
    """Batches of real examples, for a graph that made-up ones do not suit."""
    first = examples(inputs, place, flag)
    if not inputs.is_batched:
        return lambda size, random: first[0]
    pool = next(joined(first, len(first)))
    count = len(next(iter(pool.values())))
    return lambda size, random: {name: x[np.arange(size) % count] for name, x in pool.items()}
