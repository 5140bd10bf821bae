"""What a model expects of each record, and the check that names what is wrong."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from google.protobuf.message import DecodeError

from harness.data.formats import example
from harness.errors import InputError


@dataclass(frozen=True)
class Bound:
    """A number, and the flag or config key that it comes from."""

    value: int
    source: str | None = None


@dataclass(frozen=True)
class RawArray:
    """What a byte string holds: `count` little-endian values."""

    dtype: Literal["uint8", "float32"]
    count: int

    @property
    def size(self) -> int:
        return self.count * (1 if self.dtype == "uint8" else 4)


@dataclass(frozen=True)
class Feature:
    """One feature of a `tf.train.Example`, as a model expects it.

    A list of values. With `below`, there are that many valid ones, counted from `first`.
    """

    name: str
    kind: Literal["int64", "float", "bytes"]
    # None allows any length, and no feature at all.
    length: Bound | None
    below: Bound | None = None
    first: int = 0
    raw: RawArray | None = None
    # What a record without the feature holds instead.
    default: int | None = None
    # Set if the schema's audit deals with values that are not finite.
    may_be_nan: bool = False
    # If set, the model gets a SparseTensor, and integers keep all 64 bits.
    sparse: bool = False

    def problem(self, kind: str, values: list[Any]) -> str | None:
        if kind != self.kind:
            return f"holds {kind} values, not {self.kind}. Make the records again"
        if self.length and len(values) != self.length.value:
            found, source = f"has length {len(values)}, but", self.length.source
            if source is None:
                return f"{found} must have length {self.length.value}. Make the records again"
            return (
                f"{found} {source} is {self.length.value}. "
                f"Use {source}={len(values)}, or make the records again"
            )
        if kind == "float" and not self.may_be_nan and not math.isfinite(sum(values)):
            return "holds a value that is not finite. Make the records again"
        if self.raw and len(values[0]) != self.raw.size:
            return f"holds {len(values[0])} bytes, not {self.raw.size}. Give records of one size"
        return self._range_problem(values, self.below) if self.below and values else None

    def _range_problem(self, values: list[int], below: Bound) -> str | None:
        last = self.first + below.value - 1
        if self.first <= min(values) <= max(values) <= last:
            return None
        value = min(values) if min(values) < self.first else max(values)
        found = f"holds {value}, outside {self.first} to {last}"
        if below.source is None or value < self.first:
            return f"{found}. Make the records again"
        return (
            f"{found}: {below.source} is {below.value}. "
            "Use the settings that the records were made for"
        )


@dataclass(frozen=True)
class Schema:
    """The features that every record of an input must have."""

    features: tuple[Feature, ...]
    # A feature by which users know a record, such as a file name. It may be absent.
    title: str | None = None
    # A check across features. Given their values and the record's place, it says what is wrong.
    audit: Callable[[Mapping[str, list[Any]], str], str | None] | None = None

    def describe(self, payload: bytes) -> str:
        kind, values = example.decode(payload).get(self.title or "", ("", []))
        if kind != "bytes" or not values:
            return "the record"
        return f"the record of {values[0][:200].decode(errors='replace')!r}"

    def check(self, payload: bytes, path: str, offset: int) -> None:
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
