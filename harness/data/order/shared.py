"""The shared data order, in which all ranks compute one shuffled stream and take turns in it.

Every rank reads all the record headers. N ranks get exactly the batches that one rank gets with N
times the batch size, and a data position is four integers.
"""

import contextlib
import itertools
from collections.abc import Iterator

import numpy as np

from harness.data import shuffle
from harness.data.corpus import Corpus
from harness.data.formats.tfrecord import FRAMING_BYTES, CorruptRecord, RecordFile
from harness.data.streams import Batch, Batches, Position, Record, Share
from harness.errors import InputError
from harness.storage import files, placeholders

# These shape the order of the data, which saved positions refer to. Never change them.
BLOCKS_PER_WINDOW = 256
_MIN_BLOCK_BYTES = 1 << 16
_RECORDS_PER_BLOCK = 64
_MIN_COMPRESSED_FILES = 8
_COMPRESSED_WINDOW_BYTES = 64 << 20
_SAMPLED_RECORDS = 4
_SAMPLED_BYTES = 1 << 22


class SharedOrder:
    """Shuffles a corpus for training into one stream of records that is the same on all ranks.

    The files are cut into blocks. Each epoch shuffles the blocks, groups them into windows of up to
    256, and shuffles the records within each window.
    """

    def __init__(self, corpus: Corpus) -> None:
        self.corpus, sizes = corpus, np.array(corpus.sizes, np.int64)
        record_bytes, compressed, first_record = self._sample()
        if compressed:  # They can be read only from the start, so a block is a whole file.
            self._block_bytes = int(sizes.max())
            fitting = _COMPRESSED_WINDOW_BYTES // int(sizes.mean())
            per_window = min(max(fitting, _MIN_COMPRESSED_FILES), BLOCKS_PER_WINDOW)
        else:
            wanted = 1 << (record_bytes * _RECORDS_PER_BLOCK).bit_length()
            self._block_bytes, per_window = max(_MIN_BLOCK_BYTES, wanted), BLOCKS_PER_WINDOW
        self._first_block = np.concatenate([[0], np.cumsum(-(-sizes // self._block_bytes))])
        self._blocks = int(self._first_block[-1])
        self.windows = -(-self._blocks // per_window)

        identity = ascii((corpus.names, self._block_bytes)).encode() + first_record
        self.fingerprint = files.short_hash(identity)

    def training_batches(self, position: Position, batch_size: int, share: Share) -> Batches:
        """Yields this rank's shuffled batches endlessly, beginning at the data position `position`.

        Each epoch has every record once, in a new order. `share` says which of how many ranks this
        is, and the ranks take batches from the one stream in turn.
        """
        cursor = _Cursor(self, position)
        try:
            while True:
                cursor.advance(batch_size * share.number, keep=False)
                records = cursor.advance(batch_size, keep=True)
                cursor.advance(batch_size * (share.among - share.number - 1), keep=False)
                yield Batch(records, cursor.position)
        finally:
            cursor.window.close()

    def blocks_of(self, seed: int, epoch: int, window: int) -> Iterator[tuple[int, int, int]]:
        """Yields (file index, start, stop) for each block (byte range) in an epoch's window.

        `seed` and `epoch` shuffle all the blocks, which are then divided into windows. `window` is
        the index of one. The caller shuffles the records of a window together.
        """
        bounds = (self._blocks * edge // self.windows for edge in (window, window + 1))
        key = int(shuffle.hash_of(seed, epoch)[0])
        blocks = np.sort(shuffle.permutation_slice(self._blocks, key, *bounds))
        numbers = np.searchsorted(self._first_block, blocks, side="right") - 1
        starts = (blocks - self._first_block[numbers]) * self._block_bytes
        for number, start in zip(numbers.tolist(), starts.tolist(), strict=True):
            yield number, start, start + self._block_bytes

    def records_in(
        self, file: RecordFile, start: int = 0, stop: int | None = None
    ) -> Iterator[tuple[int, int]]:
        """Yields the offset and length of each record that begins in bytes [start, stop).

        A compressed `file` cannot be cut, so it yields all its records if `start` is 0, and
        otherwise none. Corrupt records are skipped up to --max_corrupt_records, beyond which they
        raise `InputError`.
        """
        if file.compression:
            if start:
                return
            stop = None
        for offset, length in file.walk(self.corpus.corrupt_limit, start, stop):
            # The ranks must agree on which records exist, so if corrupt records may be skipped,
            # every rank checks every record.
            if (
                not self.corpus.corrupt_limit.allowed
                or file.read(offset, length, self.corpus.corrupt_limit) is not None
            ):
                yield offset, length

    def read(self, file: RecordFile, offset: int, length: int) -> bytes:
        """Returns the serialized record at `offset`, after checking it against the schema."""
        payload = file.read(offset, length, self.corpus.corrupt_limit)
        if payload is None:
            raise InputError(
                f"{file.path} changed while it was being read. Wait until nothing is writing to "
                "it, and run the command again."
            )
        self.corpus.schema.check(payload, file.path, offset)
        return payload

    def _sample(self) -> tuple[int, bool, bytes]:
        """Reads the first records of up to 8 files, and checks them against the schema.

        Returns the mean size of those records in bytes, whether any of those files is compressed,
        and the first record, serialized.
        """
        payloads, compressed = [], False
        for path in self.corpus.sampled_paths:
            with RecordFile(path, _SAMPLED_BYTES) as file:
                compressed |= file.compression is not None
                walk = file.walk(self._sampled_damage, stop=_SAMPLED_BYTES)
                for offset, length in itertools.islice(walk, _SAMPLED_RECORDS):
                    if (payload := file.read(offset, length, self._sampled_damage)) is not None:
                        self.corpus.schema.check(payload, path, offset)
                        payloads.append(payload)
        mean = sum(map(len, payloads)) // max(1, len(payloads)) + FRAMING_BYTES
        return mean, compressed, b"".join(payloads[:1])

    def _sampled_damage(self, damage: CorruptRecord) -> None:
        # The sample reads only the start of a file, so it may look truncated. If the file really
        # is, reading it later will report that.
        if "truncated" not in damage.cause:
            self.corpus.corrupt_limit(damage)


class _Window:
    """An index of the records in one window, a set of byte ranges that are shuffled together.

    Creating it opens the files and scans the record headers. `shuffle` orders the index, `read`
    fetches records by their places in it, and `close` closes the files.

    Args:
        order: Says which byte ranges make up each window.
        at: The seed, the epoch and the number of the window.
    """

    def __init__(self, order: SharedOrder, at: Position) -> None:
        self._order = order
        self._files: dict[int, RecordFile] = {}
        places = []
        with contextlib.ExitStack() as stack:
            blocks = list(order.blocks_of(at.seed, at.epoch, at.window))
            for number, start, stop in blocks:
                if number not in self._files:
                    path = order.corpus.paths[number]
                    self._files[number] = stack.enter_context(
                        RecordFile(path, opened=placeholders.open_scattered(path))
                    )
                self._files[number].prefetch(start, stop)
            for number, start, stop in blocks:
                found = order.records_in(self._files[number], start, stop)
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
            yield Record(self._order.read(file, offset, length), file.path, offset)


class _Cursor:
    """Reads the shuffled stream of training records that `order` defines, from `position` on.

    `advance` reads or skips records, and updates `position`. `window` holds the open files of the
    part of the epoch that is being read.
    """

    def __init__(self, order: SharedOrder, position: Position) -> None:
        self._order, self.position = order, position
        self.window = _Window(order, position)
        self.window.shuffle(position)

    def advance(self, count: int, keep: bool) -> list[Record]:
        """Moves past `count` records, and returns them if `keep` is set."""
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
        order, first_epoch = self._order, self.position.epoch
        while self.position.record >= len(self.window):
            seed, epoch, window, _ = self.position
            if epoch > first_epoch + 1:
                raise order.corpus.no_records_error()
            self.position = Position(
                seed, *divmod(epoch * order.windows + window + 1, order.windows)
            )
            if order.windows > 1:
                self.window.close()
                self.window = _Window(order, self.position)
            self.window.shuffle(self.position)
