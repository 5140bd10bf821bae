"""Serves examples from NumPy arrays as batches of records, in an order that can be resumed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.data import shuffle
from harness.data.formats import example
from harness.data.schema import Schema
from harness.data.streams import Batch, Batches, Position, Record, Share
from harness.errors import InputError
from harness.storage import files

_FINGERPRINTED_ROWS = 8


@dataclass(frozen=True)
class Arrays:
    """A data set held in NumPy arrays, with one example in each row.

    Attributes:
        flag: The flag that named the data, for messages.
        name: The data's file or description, for messages.
        columns: An array for each feature, all of one length. They may be memory-mapped. A 1-D
            array holds integers, and any other is passed on as the raw array that the schema
            declares.
    """

    flag: str
    name: str
    columns: Mapping[str, NDArray[Any]]

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))


class ArraySource:
    """A `Source` that yields the rows of `Arrays` as batches of serialized `tf.train.Example`s.

    `schema` says which of the arrays become features, and with which types.
    """

    def __init__(self, arrays: Arrays, schema: Schema) -> None:
        self._arrays, self._size = arrays, len(arrays)
        self.flag, self.schema = arrays.flag, schema
        rows = range(0, self._size, -(-self._size // _FINGERPRINTED_ROWS))
        identity = b"".join([b"%d" % self._size, *(self._record(row).payload for row in rows)])
        self.fingerprint = files.short_hash(identity)

    def training_batches(self, position: Position, batch_size: int, share: Share) -> Batches:
        """Yields this rank's shuffled batches from `position` on, without end.

        Each epoch holds every row once, in a new order. `share` says which of how many ranks this
        is, and the ranks take batches of `batch_size` rows in turn.
        """
        seed, size = position.seed, self._size
        place = position.epoch * size + position.record
        order_of, order = -1, np.zeros(0, np.int64)
        while True:
            records = []
            first = place + batch_size * share.number
            for epoch, number in (divmod(at, size) for at in range(first, first + batch_size)):
                if epoch != order_of:
                    key = int(shuffle.hash_of(seed, epoch)[0])
                    order_of, order = epoch, shuffle.permutation_slice(size, key, 0, size)
                records.append(self._record(int(order[number])))
            place += batch_size * share.among
            yield Batch(records, Position(seed, place // size, 0, place % size))

    def evaluation_batches(
        self, batch_size: int, max_batches: int, share: Share, stride: int = 1
    ) -> Batches:
        """Yields this rank's batches of at most one pass over the rows, without shuffling.

        The ranks take whole batches in turn, and `share` says which of them this is. `max_batches`
        limits the batches of all ranks together, unless it is 0. Only every `stride`-th row is
        used.
        """
        rows = range(0, self._size, stride)[: batch_size * max_batches or None]
        for first in range(batch_size * share.number, len(rows), batch_size * share.among):
            yield Batch([self._record(row) for row in rows[first : first + batch_size]])

    def _record(self, row: int) -> Record:
        integers, strings = {}, {}
        for feature in self.schema.features:
            value = self._arrays.columns[feature.name][row]
            if feature.raw is None:
                integers[feature.name] = [int(value)]
                continue
            value = np.asarray(value, feature.raw.dtype)
            if value.dtype.kind == "f" and not np.isfinite(value).all():
                raise InputError(
                    f"{self.flag}: row {row} of {self._arrays.name} holds a value that is not "
                    "finite. Correct or remove that row."
                )
            strings[feature.name] = value.tobytes()
        return Record(example.encode(integers, {}, strings), self._arrays.name, row)
