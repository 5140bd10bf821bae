"""`Source`: a stream of batches that can be resumed, and that ranks can share."""

import contextlib
from collections.abc import Generator
from typing import Any, NamedTuple, Protocol

from harness.data.schema import Schema


class Share(NamedTuple):
    """This rank's place among the ranks that read the same files."""

    number: int
    among: int


class Position(NamedTuple):
    """The data position that a checkpoint saves: the next record of the training stream."""

    seed: int
    epoch: int = 0
    window: int = 0
    record: int = 0


class Record(NamedTuple):
    """One serialised example, and where it was read."""

    payload: bytes
    path: str
    offset: int


class Batch(NamedTuple):
    """One rank's records for a micro-batch, and the position after them."""

    records: list[Record]
    # Where the stream stands after the global batch that these records are part of.
    position: Position = Position(0)
    # In the sharded order, what a checkpoint must hold to go on from there: a `Cursor`.
    cursor: Any = None


Batches = Generator[Batch, None, None]


class Source(Protocol):
    """Serialised `tf.train.Example`s, in an order that a `Position` can resume."""

    @property
    def flag(self) -> str: ...

    @property
    def schema(self) -> Schema: ...

    @property
    def fingerprint(self) -> str:
        """Equal for equal data, wherever it lies."""

    def training_batches(self, position: Position, batch_size: int, share: Share) -> Batches: ...

    def evaluation_batches(
        self, batch_size: int, max_batches: int, share: Share, stride: int = 1
    ) -> Batches: ...


def repeating_first(batches: Batches) -> Batches:
    with contextlib.closing(batches):
        first = next(batches)
    while True:
        yield first
