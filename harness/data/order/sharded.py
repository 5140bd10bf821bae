"""The sharded data order, in which each rank reads only its own share of each epoch.

A rank keeps a window of pieces (byte ranges) open, from all over the corpus, and takes records from
each in proportion to its length. Batches are therefore well mixed, with no shuffle buffer to fill
or to save.
"""

import heapq
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO

import numpy as np

from harness.data import shuffle
from harness.data.corpus import Corpus
from harness.data.formats import compressed_records, compression
from harness.data.formats.tfrecord import FRAMING_BYTES, RecordFile
from harness.data.order import pieces
from harness.data.order.layouts import Blocks, Epochs, Layout
from harness.data.order.pieces import Cursor, Piece
from harness.data.streams import Batch, Batches, Position, Record, Share
from harness.storage import placeholders

_OPENING_THREADS = 16
# A smaller corpus is soon in the page cache, where threads would only slow the opening down.
_MIN_BYTES_FOR_THREADS = 2 << 30
_MAX_EMPTY_EPOCHS_A_RANK = 20

_RecordAndRest = tuple[Record, Piece]


class ShardedOrder:
    """Shuffles a corpus for training so that each rank reads only its own share of the bytes.

    `saved` holds the cursors of all ranks from a checkpoint, to resume from.
    """

    def __init__(self, corpus: Corpus, saved: Sequence[Cursor] = ()) -> None:
        self.corpus, self._saved, self.fingerprint = corpus, saved, corpus.fingerprint

    def training_batches(self, position: Position, batch_size: int, share: Share) -> Batches:
        """Yields this rank's shuffled batches endlessly, each with the `Cursor` to resume after it.

        `position` gives the seed and the first epoch, unless this order was created with saved
        cursors. `share` says which of how many ranks this is.
        """
        epochs = Epochs(self.corpus, self._saved[0].seed if self._saved else position.seed)
        if self._saved:
            cursor = pieces.resumed(self._saved, self.corpus, epochs, share)
        else:
            layout = Layout.chosen_for(self.corpus, position.epoch, share.among)
            cursor = Cursor(*share, position.seed, (layout,), position.epoch)
        stream = _Stream(self.corpus, epochs, cursor)
        try:
            while True:
                records, cursor = stream.take(batch_size), stream.cursor()
                yield Batch(records, Position(cursor.seed, record=cursor.records_read), cursor)
                stream.read_ahead()
        finally:
            stream.close()


class _Stream:
    """One rank's endless stream of shuffled training records, read from its own part of the files.

    `take` returns the next records, and `cursor` the position after them, for a checkpoint.

    Args:
        corpus: The TFRecord files.
        epochs: Says how each epoch's data is shuffled and divided among the ranks.
        cursor: The position to begin at.
    """

    def __init__(self, corpus: Corpus, epochs: Epochs, cursor: Cursor) -> None:
        self._corpus, self._epochs, self._cursor = corpus, epochs, cursor
        self._is_remote = placeholders.is_remote(corpus.paths[0])
        self._touched: set[_PieceReader] = set()
        self._open(cursor.window)

    def take(self, count: int) -> list[Record]:
        records: list[Record] = []
        fruitful_epoch = self._cursor.next_epoch
        while (before := len(records)) < count:
            if self._has_common_pieces():
                records += self._take_round()[self._cursor.rank :][:1]
            elif self._heap:
                self._take_from_window(records, count)
            else:
                self._next_window(fruitful_epoch)
            if len(records) > before:
                fruitful_epoch = self._cursor.next_epoch
        for record in records:
            self._corpus.schema.check(*record)
        self._cursor = self._cursor._replace(records_read=self._cursor.records_read + count)
        return records

    def cursor(self) -> Cursor:
        return self._cursor._replace(window=tuple(self._window.values()))

    def read_ahead(self) -> None:
        while self._touched:
            self._touched.pop().read_ahead()

    def close(self) -> None:
        for *_, reader in self._heap:
            reader.close()

    def _has_common_pieces(self) -> bool:
        following = (self._heap[0][2].piece,) if self._heap else self._cursor.queue
        return bool(following) and following[0].epoch < self._cursor.common_until

    def _take_round(self) -> list[Record]:
        """Reads and returns the next record for every rank, of which the caller keeps this rank's.

        It is used after resuming on another number of ranks, when all ranks read the same remainder
        of the interrupted epoch and take its records in turn. Every rank reads the same records, so
        all stay in step. The list is shorter if that remainder runs out.
        """
        records: list[Record] = []
        while len(records) < self._cursor.ranks and self._has_common_pieces():
            if not self._heap:
                self._next_window(self._cursor.next_epoch)
            self._take_from_window(records, self._cursor.ranks)
        return records

    def _blocks(self, epoch: int) -> Blocks:
        return self._epochs.blocks(epoch, self._cursor.layouts)

    def _open(self, window: Sequence[Piece]) -> None:
        readers = (_PieceReader(x, self._blocks(x.epoch), self._cursor.seed) for x in window)
        # What is left of each piece, by its start.
        self._window = {piece.start: piece for piece in window}
        self._heap = sorted((x.piece.due, x.piece.start, x) for x in readers)
        is_slow = self._is_remote or self._corpus.edges[-1] > _MIN_BYTES_FOR_THREADS
        # How many readers are still to be opened by threads.
        self._unopened = len(self._heap) if is_slow else 0

    def _next_window(self, last_fruitful_epoch: int) -> None:
        cursor = self._cursor
        while not cursor.queue:
            if cursor.next_epoch > last_fruitful_epoch + _MAX_EMPTY_EPOCHS_A_RANK * cursor.ranks:
                raise self._corpus.no_records_error()
            queue = pieces.share_of(self._epochs, cursor, cursor.next_epoch)
            cursor = cursor._replace(next_epoch=cursor.next_epoch + 1, queue=queue)
        blocks = self._blocks(epoch := cursor.queue[0].epoch)
        window, queue = pieces.next_window(blocks, cursor.queue)
        self._cursor = cursor._replace(queue=queue)
        steps = blocks.record_bytes(epoch, [(piece.place, piece.stop) for piece in window])
        self._open(
            [
                Piece(*piece[:-1], _due(piece, cursor.seed, piece.place, step))
                for piece, step in zip(window, steps, strict=True)
            ]
        )

    def _take_from_window(self, records: list[Record], count: int) -> None:
        if self._unopened > 0:
            # A piece's first record takes several requests, so those of a batch go together.
            next_up = heapq.nsmallest(count - len(records), self._heap)
            closed = [reader for *_, reader in next_up if not reader.is_open]
            with ThreadPoolExecutor(_OPENING_THREADS) as pool:
                list(pool.map(_PieceReader.open, closed))
            self._unopened -= len(closed)
        while self._heap and len(records) < count:
            _, start, reader = self._heap[0]
            self._unopened -= not reader.is_open
            if record := reader.next():
                records.append(record)
            if reader.is_spent:
                heapq.heappop(self._heap)
                del self._window[start]
            else:
                self._window[start] = piece = reader.piece
                heapq.heapreplace(self._heap, (piece.due, start, reader))
                if self._is_remote:
                    self._touched.add(reader)


class _PieceReader:
    """Reads the TFRecords that begin in one byte range of an epoch's data, one per `next` call.

    Uncompressed records come in file order, and compressed ones are shuffled in groups.

    Args:
        piece: The byte range. The attribute `piece` always holds the part that is still unread.
        blocks: Maps the range's offsets to the files.
        seed: The seed of the shuffling.
    """

    def __init__(self, piece: Piece, blocks: Blocks, seed: int) -> None:
        self.piece, self._blocks, self._corpus, self._seed = piece, blocks, blocks.corpus, seed
        self._shift = blocks.shift(piece.epoch, piece.start)
        self.is_open = self.is_spent = False
        self._file: IO[bytes] | None = None
        self._records = self._read()
        self._first: _RecordAndRest | None = None

    def open(self) -> None:
        self._first, self.is_open = next(self._records, None), True

    def next(self) -> Record | None:
        item, self._first, self.is_open = self._first or next(self._records, None), None, True
        if item:
            self.piece = item[1]
        self.is_spent = item is None or self.piece.place >= self.piece.stop
        if self.is_spent:
            next(self._records, None)  # It checks what follows the last record, and closes.
        return item[0] if item else None

    def read_ahead(self) -> None:
        if not self.is_spent and (
            ahead := getattr(getattr(self._file, "raw", None), "read_ahead", None)
        ):
            ahead()

    def close(self) -> None:
        self._records.close()

    def _read(self) -> Generator[_RecordAndRest, None, None]:
        corpus, piece = self._corpus, self.piece
        for path, place, start, stop in corpus.spans(
            piece.place + self._shift, piece.stop + self._shift
        ):
            part = range(start, stop)
            with corpus.open(path, part, self._blocks.max_request) as self._file:
                read = self._read_compressed if corpus.is_compressed(path) else self._read_plain
                yield from read(self._file, path, piece, place - self._shift, part)
            piece = Piece(piece.epoch, piece.start, piece.stop, piece.place)

    def _read_plain(
        self, opened: IO[bytes], path: str, piece: Piece, base: int, part: range
    ) -> Iterator[_RecordAndRest]:
        """Yields each record that begins in `part` of an uncompressed file, with the unread rest.

        Args:
            opened: The open file.
            path: The file's path.
            piece: The range of the epoch's data that is being read. Each record comes with a copy
                that is advanced past that record.
            base: What to add to an offset in the file to get an offset as `piece` counts them.
            part: The range of the file's bytes that lies in `piece`.
        """
        report, broken = self._corpus.corrupt_limit, self._corpus.broken_streams.get(path)
        file = RecordFile(path, opened=opened, is_plain=True, broken=broken)
        epoch, start, stop = piece[:3]
        for offset, length in file.walk(report, part.start, part.stop, piece.is_aligned):
            if (payload := file.read(offset, length, report)) is not None:
                size = length + FRAMING_BYTES
                due = _due(piece, self._seed, place := base + offset + size, size)
                rest = Piece(epoch, start, stop, place, True, 0, 0, due)
                yield Record(payload, path, offset), rest

    def _read_compressed(
        self, opened: IO[bytes], path: str, piece: Piece, base: int, part: range
    ) -> Iterator[_RecordAndRest]:
        start, used = base + part.start, piece.used
        for stop, group in self._groups(
            opened, path, part, piece.group_stop - base if used else None
        ):
            stop += base
            keys = shuffle.hash_of(self._seed, piece.epoch, [offset for offset, _ in group])
            order = np.argsort(keys, kind="stable").tolist()
            step = (stop - start) / max(len(group), 1)
            for done, number in enumerate(order[used:], used + 1):
                where = (stop, False, 0, 0) if done == len(group) else (start, False, stop, done)
                due = _due(piece, self._seed, start + done * step, step)
                offset, payload = group[number]
                yield Record(payload, path, offset), Piece._make((*piece[:3], *where, due))
            start, used = stop, 0

    def _groups(
        self, opened: IO[bytes], path: str, part: range, first_stop: int | None
    ) -> Iterator[tuple[int, list[tuple[int, bytes]]]]:
        """Yields the records of a compressed file in groups, each of which the caller shuffles.

        Each item is the offset in the compressed file at which the group ends, and a list of its
        records as (decompressed offset, payload).

        Args:
            opened: The open file.
            path: The file's path.
            part: The range of compressed bytes whose records are wanted.
            first_stop: When resuming within a group, the saved offset at which it ends, or else
                None.
        """
        group: list[tuple[int, bytes]] = []
        size = 0
        for chunk in compressed_records.chunks(opened, path):
            if chunk.start >= part.stop:
                break
            if chunk.start < part.start:
                continue
            for damage in chunk.corrupt:
                self._corpus.corrupt_limit(damage)
            group += chunk.records
            size += sum(len(payload) for _, payload in chunk.records)
            end = chunk.start + compression.CHUNK_BYTES
            if end < part.stop and (
                end >= first_stop if first_stop else size >= self._blocks.group_bytes
            ):
                yield end, group
                group, size, first_stop = [], 0, None
        yield part.stop, group


def _due(piece: Piece, seed: int, place: float, step: float) -> float:
    """Returns the priority of a record: about how far through its byte range it lies, from 0 to 1.

    A rank reads many ranges at once, and always takes the record with the lowest value, so that all
    the ranges advance evenly. A pseudo-random jitter of up to one record varies their turns.

    Args:
        piece: The byte range.
        seed: The seed of the jitter.
        place: The record's offset, counted as in `piece`.
        step: The approximate size of a record in bytes.
    """
    mixed = (int(place * 64) + (piece.epoch << 52) + seed) * 0x9E3779B97F4A7C15 % 2**64
    jitter = ((mixed ^ mixed >> 32) * 0xBF58476D1CE4E5B9 % 2**64) / 2**64
    return (place - piece.start + jitter * step) / (piece.stop - piece.start)
