"""Reads a SageMaker Pipe channel as a `Source` of training or evaluation batches."""

import functools
import hashlib
import io
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from harness.data import shuffle
from harness.data.formats import framing, tfrecord
from harness.data.pipes.fifos import Pipe
from harness.data.schema import Schema
from harness.data.streams import Batch, Batches, Position, Record, Share
from harness.errors import InputError

# These shape the order of the data, which saved positions refer to. Never change them.
_WINDOW_RECORDS, _WINDOW_BYTES = 1 << 14, 128 << 20
_SAMPLED_RECORDS = 64


class PipeReader:
    """Reads the records of a Pipe channel, one pass (epoch) at a time.

    A pipe cannot be read twice, so the records that are sampled at startup are kept, and the first
    pass still begins with them.
    """

    def __init__(self, pipe: Pipe, on_corrupt: tfrecord.OnCorrupt) -> None:
        self._pipe, self._on_damage = pipe, on_corrupt
        self._begun: Iterator[Record] | None = None

    @functools.cached_property
    def sample(self) -> list[Record]:
        """The first 64 records of the SageMaker Pipe channel, or fewer, for the checks at startup.

        The first use opens the pipe and reads them. They are not lost: `next_pass` begins with
        them.
        """
        records = self.next_pass()
        head = list(itertools.islice(records, _SAMPLED_RECORDS))
        self._begun = itertools.chain(head, records)
        return head

    def next_pass(self) -> Iterator[Record]:
        """Returns an iterator over the records of the Pipe channel's next pass (epoch).

        If `sample` has begun a pass, it is that pass, from its first record.
        """
        begun, self._begun = self._begun, None
        return begun or self._records()

    def _damaged(self, offset: int, within: int = 0) -> None:
        """Passes a record with a bad checksum to the `on_corrupt` callback, which may raise.

        The record lies at byte `within + offset` of the pipe, where `within` is the start of the
        RecordIO record that wraps its file, if any. The report names the channel and not the FIFO,
        which differs in each pass, so that the record counts only once.
        """
        name = f"the channel {self._pipe.channel}"
        self._on_damage(tfrecord.CorruptRecord(name, within + offset, tfrecord.BAD_CHECKSUM))

    def _records(self) -> Iterator[Record]:
        is_empty = True
        for path, (offset, payload) in self._pipe.frames(None, on_corrupt=self._damaged):
            is_empty = False
            if tfrecord.length_in(payload[:12]) is None:
                yield Record(payload, path, offset)
                continue
            damaged = functools.partial(self._damaged, within=offset)
            try:  # The platform's RecordIO wrapper makes one record of each whole file.
                for frame in framing.frames(io.BytesIO(payload), "TFRecord", on_corrupt=damaged):
                    yield Record(frame.payload, path, offset)
            except framing.FramingError as error:
                raise InputError(
                    f"{path}: the TFRecord file that begins at byte {offset} of this pipe is "
                    f"damaged ({error}). Replace that file in the channel's data source."
                ) from None
        if is_empty:
            raise InputError(
                f"the channel {self._pipe.channel} ended with no record. Check that its data "
                "source, such as its S3 prefix, holds record files."
            )


class PipeSource:
    """A `Source` that reads a Pipe channel, and shuffles it in windows of consecutive records.

    `channel` reads the SageMaker pipe, `flag` is the flag that named it, and every record is
    checked against `schema`.
    """

    def __init__(self, channel: PipeReader, flag: str, schema: Schema) -> None:
        self._channel, self.flag, self.schema = channel, flag, schema
        sample = self._checked(channel.sample)
        self.fingerprint = hashlib.sha256(
            b"".join(record.payload for record in sample)
        ).hexdigest()[:16]

    def training_batches(self, position: Position, batch_size: int, share: Share) -> Batches:
        """Yields this rank's shuffled batches of a SageMaker pipe endlessly, epoch after epoch.

        A pipe cannot seek, so resuming reads and discards the records before `position` in its
        epoch. `share` says which of the pipe's readers this is. They take batches in turn.
        """
        stream = self._shuffled(position)
        while True:
            taken = list(itertools.islice(stream, batch_size * share.among))
            own = taken[batch_size * share.number :][:batch_size]
            yield Batch(self._checked(record for record, _ in own), taken[-1][1])

    def evaluation_batches(
        self, batch_size: int, max_batches: int, share: Share, stride: int = 1
    ) -> Batches:
        """Yields this rank's batches of the pipe's next pass over the data, without shuffling.

        The ranks take whole batches in turn, and `share` says which of them this is. `max_batches`
        limits the batches of all ranks together, unless it is 0. Only every `stride`-th record is
        used.
        """
        records = itertools.islice(
            self._channel.next_pass(), 0, batch_size * max_batches * stride or None, stride
        )
        for number in itertools.count():
            if not (batch := list(itertools.islice(records, batch_size))):
                return
            if number % share.among == share.number:
                yield Batch(self._checked(batch))

    def _shuffled(self, start: Position) -> Iterator[tuple[Record, Position]]:
        """Yields the shuffled records from `start` on, each with the position after it."""
        for epoch in itertools.count(start.epoch):
            for number, window in enumerate(_windows(self._channel.next_pass())):
                if (epoch, number) < (start.epoch, start.window):
                    continue
                order = np.argsort(
                    shuffle.hash_of(start.seed, epoch, number, np.arange(len(window)))
                )
                first = start.record if (epoch, number) == (start.epoch, start.window) else 0
                for place in range(first, len(window)):
                    yield window[order[place]], Position(start.seed, epoch, number, place + 1)

    def _checked(self, records: Iterable[Record]) -> list[Record]:
        for record in (listed := list(records)):
            self.schema.check(*record)
        return listed


def _windows(records: Iterator[Record]) -> Iterator[list[Record]]:
    window: list[Record] = []
    size = 0
    for record in records:
        window.append(record)
        size += len(record.payload)
        if len(window) == _WINDOW_RECORDS or size >= _WINDOW_BYTES:
            yield window
            window, size = [], 0
    if window:
        yield window
