"""Describes the features that a model expects in each record, and checks records against them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from google.protobuf.message import DecodeError

from harness.data.formats import example
from harness.errors import InputError


@dataclass(frozen=True)
class Bound:
    """A feature's required length or number of valid values, with the setting that it comes from.

    Args:
        value: The number.
        source: The flag or config key that sets the number, such as "--max_seq_length". Error
            messages name it. None if the number is fixed.
    """

    value: int
    source: str | None = None


@dataclass(frozen=True)
class RawArray:
    """Says that a bytes feature holds a raw array of `count` little-endian values of `dtype`."""

    dtype: Literal["uint8", "float32"]
    count: int

    @property
    def size(self) -> int:
        """The size of the array in bytes."""
        return self.count * (1 if self.dtype == "uint8" else 4)


@dataclass(frozen=True)
class Feature:
    """One feature of a `tf.train.Example`, as a model expects it.

    Args:
        name: The feature's key in the record.
        kind: The type of its values. The model gets dense "int64" features as int32.
        length: The exact number of values. None allows any number, and allows the feature to be
            absent.
        below: If set, integers must be in the range [first, first + below.value).
        first: The lowest valid integer, if `below` is set.
        raw: If set, the feature is one byte string, which is decoded into this array.
        default: The value to fill the feature with in a record that lacks it.
        may_be_nan: Whether NaN and infinity are accepted, as when `Schema.audit` handles them.
        sparse: Whether the model gets a SparseTensor, in which integers stay int64.
    """

    name: str
    kind: Literal["int64", "float", "bytes"]
    length: Bound | None
    below: Bound | None = None
    first: int = 0
    raw: RawArray | None = None
    default: int | None = None
    may_be_nan: bool = False
    sparse: bool = False

    def problem(self, kind: str, values: list[Any]) -> str | None:
        """Returns what is wrong with a record's values of this feature, or None if they are valid.

        `kind` is the type that the record stores: "int64", "float" or "bytes". The result is a
        phrase that completes an error message beginning "the feature 'name'".
        """
        if kind != self.kind:
            return f"holds {kind} values, not {self.kind}. Recreate the records with that type"
        if self.length and len(values) != self.length.value:
            found, source = f"has length {len(values)}, but", self.length.source
            if source is None:
                return f"{found} must have length {self.length.value}. Recreate the records"
            return (
                f"{found} {source} is {self.length.value}. Use {source}={len(values)}, or "
                f"recreate the records with length {self.length.value}"
            )
        if kind == "float" and not self.may_be_nan and not math.isfinite(sum(values)):
            return "holds a value that is not finite. Recreate the records without NaN or infinity"
        if self.raw and len(values[0]) != self.raw.size:
            return (
                f"holds {len(values[0])} bytes, not {self.raw.size}. Recreate the records with "
                f"{self.raw.count} {self.raw.dtype} values in each"
            )
        return self._range_problem(values, self.below) if self.below and values else None

    def _range_problem(self, values: list[int], below: Bound) -> str | None:
        last = self.first + below.value - 1
        if self.first <= min(values) <= max(values) <= last:
            return None
        value = min(values) if min(values) < self.first else max(values)
        found = f"holds {value}, outside {self.first} to {last}"
        if below.source is None or value < self.first:
            return f"{found}. Recreate the records with values in that range"
        return (
            f"{found}: {below.source} is {below.value}. "
            "Use the settings that the records were made for"
        )


@dataclass(frozen=True)
class Schema:
    """The features that every record of an input must have.

    Args:
        features: The features to check and parse. Any others in a record are ignored.
        title: The name of an optional bytes feature that identifies a record in messages, such as
            an image's file name.
        audit: A further check across features. It gets the values of all the record's features by
            name, and a description of the record's place. It returns what is wrong, or None.
    """

    features: tuple[Feature, ...]
    title: str | None = None
    audit: Callable[[Mapping[str, list[Any]], str], str | None] | None = None

    def describe(self, payload: bytes) -> str:
        """Returns a phrase such as "the record of 'cat.jpg'" to name a serialized Example.

        The name is the value of the feature that `title` names. Without one, it is "the record".
        """
        kind, values = example.decode(payload).get(self.title or "", ("", []))
        if kind != "bytes" or not values:
            return "the record"
        return f"the record of {values[0][:200].decode(errors='replace')!r}"

    def check(self, payload: bytes, path: str, offset: int) -> None:
        """Raises `InputError` unless the serialized `tf.train.Example` `payload` fits this schema.

        `path` and `offset` say where the record was read, for the error message.
        """
        place = f"{path}, record at offset {offset}"
        if problem := self._problem(payload, place):
            raise InputError(f"{place}: {problem}.")

    def _problem(self, payload: bytes, place: str) -> str | None:
        try:
            found = example.decode(payload)
        except DecodeError:
            return "it is not a tf.train.Example. Check that these are the right files"
        for feature in self.features:
            if feature.name not in found:
                if feature.length is None or feature.default is not None:
                    continue
                return (
                    f"the feature '{feature.name}' is missing; the record has "
                    f"{sorted(found)[:20]}. Check that these records were made for this program"
                )
            if problem := feature.problem(*found[feature.name]):
                return f"the feature '{feature.name}' {problem}"
        return self.audit({k: x for k, (_, x) in found.items()}, place) if self.audit else None
