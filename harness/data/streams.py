"""The order in which records are used.

Ranks that see the same files follow one stream, and each takes its share of every global batch.
So the position is the same on all of them, and means the same on any number of ranks.
"""

import contextlib
import itertools
from collections.abc import Generator, Iterator
from typing import NamedTuple, Protocol

import numpy as np

from harness.data import shuffle
from harness.data.corpus import Corpus
from harness.data.schema import Schema
from harness.data.tfrecord import RecordFile
from harness.errors import InputError


class Share(NamedTuple):
    """This rank's place among the ranks that read the same files."""

    number: int
    among: int


class Position(NamedTuple):
    """The next record of the training stream."""

    seed: int
    epoch: int = 0
    window: int = 0
    record: int = 0


class Record(NamedTuple):
    payload: bytes
    path: str
    offset: int


class Batch(NamedTuple):
    records: list[Record]
    # Where the stream stands after the global batch that these records are part of.
    position: Position = Position(0)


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


class FileSource:
    def __init__(self, corpus: Corpus) -> None:
        self._corpus = corpus
        self.flag, self.schema, self.fingerprint = corpus.flag, corpus.schema, corpus.fingerprint

    def training_batches(self, position: Position, batch_size: int, share: Share) -> Batches:
        return training_batches(self._corpus, position, batch_size, share)

    def evaluation_batches(
        self, batch_size: int, max_batches: int, share: Share, stride: int = 1
    ) -> Batches:
        return evaluation_batches(self._corpus, batch_size, max_batches, share, stride)


class _Window:
    """The places of the records in a few hundred blocks. Payloads stay on the disk."""

    def __init__(self, corpus: Corpus, at: Position) -> None:
        self._corpus = corpus
        self._files: dict[int, RecordFile] = {}
        places = []
        with contextlib.ExitStack() as stack:
            blocks = list(corpus.blocks_of(at.seed, at.epoch, at.window))
            for number, start, stop in blocks:
                if number not in self._files:
                    self._files[number] = stack.enter_context(RecordFile(corpus.paths[number]))
                self._files[number].prefetch(start, stop)
            for number, start, stop in blocks:
                found = corpus.records_in(self._files[number], start, stop)
                rows = itertools.chain.from_iterable((number, *place) for place in found)
                places.append(np.fromiter(rows, np.int64))
            self.close = stack.pop_all().close
        self._places = np.concatenate(places).reshape(-1, 3)

    def __len__(self) -> int:
        return len(self._places)

    def shuffle(self, at: Position) -> None:
        # Sorting by a hash of each place means that a skipped record reorders no others.
        keys = shuffle.hash_of(at.seed, at.epoch, self._places[:, 0], self._places[:, 1])
        self._places = self._places[np.argsort(keys, kind="stable")]

    def read(self, start: int, stop: int) -> Iterator[Record]:
        for number, offset, length in self._places[start:stop].tolist():
            file = self._files[number]
            yield Record(self._corpus.read(file, offset, length), file.path, offset)


class _Cursor:
    def __init__(self, corpus: Corpus, position: Position) -> None:
        self._corpus, self.position = corpus, position
        self.window = _Window(corpus, position)
        self.window.shuffle(position)

    def advance(self, count: int, keep: bool) -> list[Record]:
        records: list[Record] = []
        while count:
            self._leave_spent_windows()
            start = self.position.record
            stop = min(start + count, len(self.window))
            if keep:
                records.extend(self.window.read(start, stop))
            self.position = self.position._replace(record=stop)
            count -= stop - start
        return records

    def _leave_spent_windows(self) -> None:
        corpus, first_epoch = self._corpus, self.position.epoch
        while self.position.record >= len(self.window):
            seed, epoch, window, _ = self.position
            if epoch > first_epoch + 1:
                raise InputError(f"{corpus.flag}: the files hold no intact record. Replace them.")
            self.position = Position(
                seed, *divmod(epoch * corpus.windows + window + 1, corpus.windows)
            )
            if corpus.windows > 1:
                self.window.close()
                self.window = _Window(corpus, self.position)
            self.window.shuffle(self.position)


def training_batches(corpus: Corpus, position: Position, batch_size: int, share: Share) -> Batches:
    """Shuffled batches without end. Each epoch holds every record once, in a new order."""
    cursor = _Cursor(corpus, position)
    try:
        while True:
            cursor.advance(batch_size * share.number, keep=False)
            records = cursor.advance(batch_size, keep=True)
            cursor.advance(batch_size * (share.among - share.number - 1), keep=False)
            yield Batch(records, cursor.position)
    finally:
        cursor.window.close()


def evaluation_batches(
    corpus: Corpus, batch_size: int, max_batches: int, share: Share, stride: int = 1
) -> Batches:
    """At most one pass in file order. Ranks take whole batches in turn, so each is the same."""
    records: list[Record] = []
    seen, numbers = 0, itertools.count()
    for path in corpus.paths:
        with RecordFile(path) as file:
            for offset, length in corpus.records_in(file):
                if next(numbers) % stride:
                    continue
                if seen // batch_size % share.among == share.number:
                    records.append(Record(corpus.read(file, offset, length), path, offset))
                seen += 1
                if len(records) == batch_size:
                    yield Batch(records)
                    records = []
                if seen == batch_size * max_batches:
                    return
    if not seen:
        raise InputError(f"{corpus.flag}: the files hold no intact record. Replace them.")
    if records:
        yield Batch(records)


def repeating_first(batches: Batches) -> Batches:
    with contextlib.closing(batches):
        first = next(batches)
    while True:
        yield first
