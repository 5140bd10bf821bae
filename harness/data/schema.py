"""What a model expects of each record, and the check that names what is wrong."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from google.protobuf.message import DecodeError

from harness.data import example
from harness.errors import InputError


@dataclass(frozen=True)
class Bound:
    """A number, and the flag or config key that it comes from."""

    value: int
    source: str | None = None


@dataclass(frozen=True)
class Feature:
    """A list of fixed length. With `below`, its values lie in [0, below)."""

    name: str
    kind: Literal["int64", "float"]
    length: Bound
    below: Bound | None = None

    def problem(self, kind: str, values: list[Any]) -> str | None:
        if kind != self.kind:
            return f"holds {kind} values, not {self.kind}. Make the records again"
        if len(values) != self.length.value:
            found, source = f"has length {len(values)}, but", self.length.source
            if source is None:
                return f"{found} must have length {self.length.value}. Make the records again"
            return (
                f"{found} {source} is {self.length.value}. "
                f"Use {source}={len(values)}, or make the records again"
            )
        if kind == "float" and not math.isfinite(sum(values)):
            return "holds a value that is not finite. Make the records again"
        if self.below and not 0 <= min(values) <= max(values) < self.below.value:
            value = min(values) if min(values) < 0 else max(values)
            found = f"holds {value}, outside 0 to {self.below.value - 1}"
            if self.below.source is None:
                return f"{found}. Make the records again"
            return (
                f"{found}: {self.below.source} is {self.below.value}. "
                "Use the settings that the records were made for"
            )
        return None


@dataclass(frozen=True)
class Schema:
    features: tuple[Feature, ...]

    def check(self, payload: bytes, path: str, offset: int) -> None:
        if problem := self._problem(payload):
            raise InputError(f"{path}, record at offset {offset}: {problem}.")

    def _problem(self, payload: bytes) -> str | None:
        try:
            found = example.decode(payload)
        except DecodeError:
            return "it is not a tf.train.Example. Check that these are the right files"
        for feature in self.features:
            if feature.name not in found:
                return (
                    f"the feature '{feature.name}' is missing; the record has "
                    f"{sorted(found)[:20]}. Check that these records were made for this program"
                )
            if problem := feature.problem(*found[feature.name]):
                return f"the feature '{feature.name}' {problem}"
        return None
