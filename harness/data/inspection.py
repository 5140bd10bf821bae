"""Counts and verifies record files, and describes their features."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import DecodeError

from harness.data.formats import example
from harness.data.formats.tfrecord import CorruptRecord, RecordFile

_VALUES_SHOWN = 12
_BYTES_SHOWN = 40
_MAX_FEATURES = 1000
_MAX_DAMAGE_SHOWN = 20


@dataclass
class _Seen:
    """Statistics of one feature: how many records have it, and its lengths and values."""

    records: int = 0
    shortest: float = math.inf
    longest: int = 0
    lowest: float = math.inf
    highest: float = -math.inf

    def add(self, kind: str, values: list[Any]) -> None:
        self.records += 1
        self.shortest, self.longest = (
            min(self.shortest, len(values)),
            max(self.longest, len(values)),
        )
        if kind != "bytes" and values:
            self.lowest, self.highest = min(self.lowest, *values), max(self.highest, *values)


class Inspection:
    """Collects record counts and feature statistics for `harness.records inspect`.

    `samples` is the number of records to print in the summary.
    """

    def __init__(self, samples: int) -> None:
        self._samples_wanted = samples
        self._samples: list[dict[str, tuple[str, list[Any]]]] = []
        self._features: dict[tuple[str, str], _Seen] = {}
        self._not_examples = 0
        self.records = self.damaged = 0

    def add(self, path: str) -> Iterator[str]:
        """Adds a TFRecord file to the statistics, and yields lines on its record count and damage.

        It is a generator, so the file is read only when the lines are consumed.
        """
        damage: list[CorruptRecord] = []
        before = self.records
        with RecordFile(path) as file:
            for offset, length in file.walk(damage.append):
                if (payload := file.read(offset, length, damage.append)) is not None:
                    self._add_record(payload)
        self.damaged += len(damage)
        form = f" ({file.compression})" if file.compression else ""
        yield f"{path}{form}: {self.records - before} records, {len(damage)} damaged"
        for found in damage[:_MAX_DAMAGE_SHOWN]:
            yield f"  offset {found.offset}: {found.cause}"

    def summary(self) -> Iterator[str]:
        """Yields lines that report the totals, each feature's statistics, and sample records."""
        yield f"Total: {self.records} records, {self.damaged} damaged"
        if self._not_examples:
            yield f"{self._not_examples} records are not tf.train.Example messages"
        yield "\nFeatures:"
        for (name, kind), seen in sorted(self._features.items()):
            length = f"{seen.shortest} to " * (seen.shortest != seen.longest) + str(seen.longest)
            line = f"  {_printable(name):<24}{kind} [{length}]"
            if seen.lowest <= seen.highest:
                line += f", values {seen.lowest} to {seen.highest}"
            yield line + f", only in {seen.records} records" * (seen.records != self.records)
        for number, sample in enumerate(self._samples, 1):
            yield f"\nRecord {number}:"
            for name, (kind, values) in sorted(sample.items()):
                shown = [x[:_BYTES_SHOWN] if kind == "bytes" else x for x in values[:_VALUES_SHOWN]]
                yield f"  {_printable(name):<24}{shown}{' ...' * (shown != values)}"

    def _add_record(self, payload: bytes) -> None:
        self.records += 1
        try:
            features = example.decode(payload)
        except DecodeError:
            self._not_examples += 1
            return
        if len(self._samples) < self._samples_wanted:
            self._samples.append(features)
        for name, (kind, values) in features.items():
            if (name, kind) in self._features or len(self._features) < _MAX_FEATURES:
                self._features.setdefault((name, kind), _Seen()).add(kind, values)


def _printable(name: str) -> str:
    return name if name.isprintable() else ascii(name)
