"""Reads values for a graph's inputs from NumPy, table, JSON Lines, text or TFRecord files."""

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
    """Describes a graph's inputs, and reads batches for them from files.

    A file may refer to an input by its node name or by its signature key.
    """

    # The dtype name and the shape of each input, by node name.
    specs: Mapping[str, tuple[str, Sequence[int | None]]]
    keys: Mapping[str, str] = field(default_factory=dict)
    is_batched: bool = True
    # `examples` names the input that takes serialized `tf.train.Example`s, and `features` lists
    # what the graph parses from them. If `examples` is None, each feature is a separate input.
    features: Sequence[Feature] = ()
    examples: str | None = None

    @property
    def takes_text(self) -> bool:
        """Whether the graph's only input takes text: strings that are not `tf.train.Example`s."""
        return [dtype for dtype, _ in self.specs.values()] == ["string"] and not self.features

    def read(self, operand: str, flag: str) -> Iterator[Arrays]:
        """Returns an iterator over the input batches in a file, each as arrays by input name.

        An .npy or .npz file is one batch. In other files, each row or record is a batch of one.

        Args:
            operand: The file's path. Its suffix selects the format.
            flag: The flag or phrase that names the file in error messages.
        """
        path = Path(operand).expanduser()
        if path.suffix in ARRAY_SUFFIXES:
            return iter(
                [array_files.read_inputs(path, flag, self.specs, self.keys, self.is_batched)]
            )
        if path.suffix.lower() in tables.JSON_SUFFIXES:
            rows: Iterable[tuple[int, Any]] = tables.Table(str(path), flag).objects()
        elif self.takes_text and path.suffix.lower() == ".txt":
            lines = enumerate(files.read_lines(path, flag), 1)
            rows = ((number, dict.fromkeys(self.specs, x)) for number, x in lines)
        elif tables.is_table(operand):
            rows = self._cells(tables.Table(str(path), flag, keeps_empty_rows=True))
        elif self.features:
            return self._records(path, flag)
        else:
            raise InputError(
                f"{flag}: cannot feed the model's input(s) {', '.join(self.specs)} from {operand}, "
                "because this model cannot read that type of file. Pass an .npz, .csv or .jsonl "
                "file with a value for each input."
            )
        return (self.batch_of(row, f"{flag}: {path}, line {number}") for number, row in rows)

    def batch_of(self, row: Mapping[str, Any], where: str) -> Arrays:
        """Converts one row of a file to a batch of one example, as arrays by input name.

        `row` maps input names, signature keys or feature names to values. A missing or invalid
        value raises `InputError`, whose message starts with `where`, such as the file and the line.
        """
        batch, known = {}, {feature.name: feature for feature in self.features}
        for name, (dtype, shape) in self.specs.items():
            key = self.keys.get(name, name)
            if name == self.examples:
                parts = ((x, _feature(x, row.get(x.name), where)) for x in self.features)
                value = np.array(features.serialize(parts), object)
            elif key in known and not self.examples:
                value = _feature(known[key], row.get(key), where)
            else:
                dims = shape[self.is_batched :]
                value = _array(row.get(key, row.get(name)), dtype, dims, f"{where}: {key!r}")
            batch[name] = value[None] if self.is_batched else value
        return batch

    def _cells(self, table: tables.Table) -> Iterator[tuple[int, Mapping[str, Any]]]:
        """Yields the line number and the named values of each row of a table.

        `table` is a file such as a CSV, whose columns are matched by name to the graph's inputs or
        features. If none matches, a graph with a single input gets the whole row, and any other
        raises an error.
        """
        names = [*(self.keys.get(name, name) for name in self.specs), *self.specs]
        names = list(dict.fromkeys(names + [feature.name for feature in self.features]))
        if present := [name for name in names if table.has([name])]:
            return (
                (x.line, dict(zip(present, x.cells, strict=True))) for x in table.select(present)
            )
        if len(self.specs) > 1 or self.features:
            raise table.error(
                1,
                f"no column is named {' or '.join(names)}. Add a header row that names the column "
                "of each of the model's inputs.",
            )
        # No column has the name of the graph's only input, so that input takes the whole row.
        rows = table.select(table.columns())
        return ((x.line, {names[0]: x.cells if x.cells[1:] else x.cells[0]}) for x in rows)

    def _records(self, path: Path, flag: str) -> Iterator[Arrays]:
        """Yields a batch of one for each `tf.train.Example` in a TFRecord file."""

        def refuse(damage: tfrecord.CorruptRecord) -> None:
            raise InputError(
                f"{flag}: {damage}. Pass a TFRecord file of tf.train.Examples, or a .csv or .jsonl "
                "file."
            )

        # This raises a readable error if the file is missing.
        next(files.read_lines(path, flag, lenient=True), None)
        by_name = {feature.name: feature for feature in self.features}
        inputs = {
            name: by_name[key] for name in self.specs if (key := self.keys.get(name)) in by_name
        }
        for _, payload in records.in_order(str(path), refuse):
            examples = [payload() or b""]
            if self.examples:
                yield {self.examples: np.array(examples, object)}
            else:
                yield features.columns(inputs, examples)


def is_text(operand: str) -> bool:
    """Returns whether a command-line argument is literal text, and not the name of a text file.

    An argument with the suffix of a supported file, such as .txt or .csv, counts as a file name.
    Raises `InputError` if it names an existing file of another type.
    """
    if tables.is_table(operand):
        return False
    if os.path.isfile(operand):
        raise InputError(
            f"{operand} is a file, but only .txt, .csv, .tsv and .jsonl files are read as text. "
            "Rename the file to end in one of those, or pipe it to standard input and pass - in "
            "its place."
        )
    return True


def texts(operand: str) -> list[str]:
    """Returns the texts that one command-line argument stands for.

    These are the argument itself, the lines of a .txt file, or the column "text" of a table. Blank
    texts are kept, so that the results line up with the input rows.
    """
    if is_text(operand):
        return [operand]
    if Path(operand).suffix.lower() == ".txt":
        return list(files.read_lines(operand, _INPUT))
    table = tables.Table(operand, _INPUT, keeps_empty_rows=True)
    return [row.cells[0] for row in table.select(["text"])]


def _feature(feature: Feature, value: Any, where: str) -> Any:
    """Converts a value from a file to the array for one feature of a `tf.train.Example`.

    An empty value gives the feature's default, or one padding element if the feature has a variable
    length and no default. An invalid value raises `InputError`, whose message starts with `where`,
    such as the file and the line.
    """
    where = f"{where}: {feature.name!r}"
    if value in (None, "", []) and None in feature.dims:
        return features.as_array([(feature.default or [feature.padding])[0]], feature.dtype)
    if value in (None, "") and feature.default:
        value = feature.default
    # A single category may contain spaces, so it must not be split into a list.
    if feature.dtype == "string" and isinstance(value, str) and not value.startswith('["'):
        value = [value]
    return _array(value, feature.dtype, feature.dims, where)


def _array(value: Any, dtype: str, dims: Sequence[int | None], where: str) -> Any:
    """Converts a value from a file to an array of `dtype` with the dimensions `dims`.

    A list may be written as JSON or with spaces between its items, and bytes as {"b64": ...}.
    `where` names the value in errors.
    """
    wanted = f"{dtype} of shape {list(dims)}"
    if value is None:
        raise InputError(f"{where} is missing. Add it to that row, as {wanted}.")
    try:
        if isinstance(value, str) and (dtype != "string" or list(dims) not in ([], [1])):
            value = json.loads(value) if value.startswith("[") else value.split()
        given = np.array(value, object)
        array = features.as_array([_scalar(x, dtype) for x in given.flat], dtype).reshape(
            given.shape
        )
        if array.ndim != len(dims):
            array = array.reshape([size or -1 for size in dims])
        if not array.size or any(
            size not in (None, n) for size, n in zip(dims, array.shape, strict=True)
        ):
            raise ValueError(f"found the shape {list(array.shape)}")
    except (ValueError, TypeError, OverflowError, KeyError, RecursionError) as error:
        raise InputError(f"{where} must be {wanted} ({error}). Correct that value.") from None
    return array


def _scalar(value: Any, dtype: str) -> Any:
    if isinstance(value, list) or value is None:
        raise ValueError("found a null, or lists of different lengths")
    if dtype == "string":
        return (
            base64.b64decode(value["b64"], validate=True) if isinstance(value, dict) else str(value)
        )
    if dtype == "bool":
        return {"true": True, "1": True, "false": False, "0": False}[str(value).strip().lower()]
    if "int" in dtype:
        whole = int(value) if str(value).strip().lstrip("+-").isdecimal() else float(value)
        if whole % 1 or not np.iinfo(dtype).min <= whole <= np.iinfo(dtype).max:
            raise ValueError(f"{value} is not an integer in the range of {dtype}")
        return int(whole)
    if not np.isfinite(number := float(value)):
        raise ValueError(f"{value} is not finite")
    return number


def examples(inputs: Inputs, place: str, flag: str) -> list[Arrays]:
    """Returns all examples in the file `place`, each as a batch of one.

    `inputs` describes the graph's inputs, and `flag` names the file in error messages. Raises
    `InputError` if the file has no examples.
    """
    batches = list(inputs.read(place, flag))
    if not batches:
        raise InputError(f"{flag}: {place} holds no examples. Pass a file with at least one.")
    return [row for batch in batches for row in rows_of(batch)] if inputs.is_batched else batches


def rows_of(batch: Arrays) -> Iterator[Arrays]:
    """Splits a batch into batches of one example."""
    count = len(next(iter(batch.values())))
    return ({name: x[row : row + 1] for name, x in batch.items()} for row in range(count))


def joined(batches: Iterable[Arrays], most: int) -> Iterator[Arrays]:
    """Concatenates up to `most` consecutive batches at a time, as long as their shapes agree.

    Batches of different shapes are never padded, because that would change some models' results.
    """
    for _, alike in itertools.groupby(batches, lambda x: [value.shape[1:] for value in x.values()]):
        while group := list(itertools.islice(alike, most)):
            yield {name: np.concatenate([x[name] for x in group]) for name in group[0]}


def sampler(inputs: Inputs, place: str, flag: str) -> Callable[[int, Any], Arrays]:
    """Returns a function that makes batches of any size from the examples in the file `place`.

    It is for graphs that do not run on synthetic inputs. The function takes a batch size, and a
    random generator that it ignores. It returns the first examples, repeated if there are too few.
    `inputs` describes the graph's inputs, and `flag` names the file in error messages.
    """
    first = examples(inputs, place, flag)
    if not inputs.is_batched:
        return lambda size, random: first[0]
    pool = next(joined(first, len(first)))
    count = len(next(iter(pool.values())))
    return lambda size, random: {name: x[np.arange(size) % count] for name, x in pool.items()}
