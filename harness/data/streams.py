"""Defines `Source`, a stream of batches that can be resumed and split among ranks."""

import contextlib
from collections.abc import Generator
from typing import Any, NamedTuple, Protocol

from harness.data.schema import Schema


class Share(NamedTuple):
    """A rank's part of a data source: it is reader `number`, counted from 0, of `among` readers."""

    number: int
    among: int


class Position(NamedTuple):
    """The place of the next record in the shuffled training data, which a checkpoint saves.

    An epoch is shuffled in consecutive parts, called windows. `record` counts within `window`.
    """

    seed: int
    epoch: int = 0
    window: int = 0
    record: int = 0


class Record(NamedTuple):
    """One serialized `tf.train.Example`, with the file and byte offset that it was read from."""

    payload: bytes
    path: str
    offset: int


class Batch(NamedTuple):
    """One rank's records for one micro-batch, and the data position after them."""

    records: list[Record]
    # Where the stream stands after the global batch that these records are part of.
    position: Position = Position(0)
    # In the sharded order, the `Cursor` that a checkpoint needs to resume after this batch.
    cursor: Any = None


Batches = Generator[Batch, None, None]


class Source(Protocol):
    """A source of batches of serialized `tf.train.Example`s, which can resume from a `Position`."""

    @property
    def flag(self) -> str:
        """The flag that named the data, for error messages."""

    @property
    def schema(self) -> Schema:
        """The features that every record must have."""

    @property
    def fingerprint(self) -> str:
        """A hash that identifies the data, and stays the same if the data is moved."""

    def training_batches(self, position: Position, batch_size: int, share: Share) -> Batches:
        """Yields this rank's shuffled batches endlessly, epoch after epoch.

        Args:
            position: The shuffling seed, and the place in the data at which to begin.
            batch_size: The number of records in one rank's batch.
            share: Which of how many ranks this is. The ranks get different records.
        """

    def evaluation_batches(
        self, batch_size: int, max_batches: int, share: Share, stride: int = 1
    ) -> Batches:
        """Yields this rank's batches of at most one pass over the data, without shuffling.

        Args:
            batch_size: The number of records in a batch. The last batch may be smaller.
            max_batches: The most batches for all ranks together, or 0 for no limit.
            share: Which of the ranks this is. The ranks take whole batches in turn.
            stride: Only every `stride`-th record is used.
        """


def repeating_first(batches: Batches) -> Batches:
    """Yields the first of `batches` endlessly, to time training without reading any more input."""
    with contextlib.closing(batches):
        first = next(batches)
    while True:
        yield first
