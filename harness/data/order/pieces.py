"""The sharded order's bookkeeping: which bytes of each epoch are whose, and which are left.

An epoch cuts the corpus into blocks, and lays them end to end in a shuffled order. All places here
are on that shuffled line, and a record belongs to the piece in which it begins. Saved positions
refer to all of this, so it must never change.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from harness.data import shuffle
from harness.data.corpus import Corpus
from harness.data.streams import Share

# A rank draws from this many pieces at a time, which is what mixes its batches.
PIECES_PER_WINDOW = 256
_MIN_BLOCK_BYTES, _USUAL_BLOCK_BYTES = 256 << 10, 8 << 20
# Finding a block's first record wastes half a record.
_MIN_RECORDS_PER_BLOCK = 16
# Shuffling this many takes no time worth noting, whatever the size of the corpus.
_MAX_BLOCKS = 1 << 16


class Piece(NamedTuple):
    """A stretch of an epoch's line, whose records from `place` up to `stop` are still to come."""

    epoch: int
    start: int
    stop: int
    place: int
    # Whether a record is known to begin at `place`.
    is_aligned: bool = False
    # In a compressed file, the records from `place` to here are shuffled, and `used` are done.
    group_stop: int = 0
    used: int = 0
    # How far through the piece its next record lies, from 0 to 1. The least goes first.
    due: float = 0.0


class Cursor(NamedTuple):
    """One rank's data position."""

    rank: int
    ranks: int
    seed: int
    block_bytes: int
    # The rank's shares of this epoch and all later ones are untouched.
    next_epoch: int
    # Records so far. It seeds their augmentation.
    drawn: int = 0
    # The pieces that it is drawing from, each within one block, and those that come next.
    window: tuple[Piece, ...] = ()
    queue: tuple[Piece, ...] = ()

    @classmethod
    def from_json(cls, content: Sequence[Any]) -> "Cursor":
        saved = cls(*content)
        window, queue = (tuple(Piece(*x) for x in side) for side in (saved.window, saved.queue))
        return saved._replace(window=window, queue=queue)


def choose_block_bytes(corpus: Corpus, ranks: int) -> int:
    """Large enough for large requests, and small enough to give each rank two windows."""
    size = corpus.edges[-1]
    fitting = min(size // (2 * PIECES_PER_WINDOW * ranks), _USUAL_BLOCK_BYTES)
    floor = max(_MIN_BLOCK_BYTES, _MIN_RECORDS_PER_BLOCK * corpus.record_bytes)
    return max(fitting, floor, size // _MAX_BLOCKS)


class Blocks:
    """A corpus cut into blocks, and their order in each epoch."""

    def __init__(self, corpus: Corpus, seed: int, block_bytes: int) -> None:
        self._seed, self._size = seed, corpus.edges[-1]
        # A compressed file can be read only from its start, so it is one block.
        self._are_files = corpus.has_compressed_files
        count = -(-self._size // block_bytes)
        even = (self._size * number // count for number in range(count + 1))
        self._edges = np.array(corpus.edges if self._are_files else list(even), np.int64)
        self._line = functools.lru_cache(2)(self._shuffled)

    def __len__(self) -> int:
        return len(self._edges) - 1

    def shift(self, piece: Piece) -> int:
        """What to add to a place in a piece of one block, to get its place in the corpus."""
        starts, edges = self._line(piece.epoch)
        number = np.searchsorted(edges, piece.start, "right") - 1
        return int(starts[number] - edges[number])

    def share(self, epoch: int, share: Share) -> Piece:
        """A rank's part of an epoch. The parts go round, so unequal ones even out."""
        number, among = (share.number + epoch) % share.among, share.among
        if self._are_files and len(self) >= among:
            edges = self._line(epoch)[1]
            start, stop = (int(edges[len(self) * n // among]) for n in (number, number + 1))
        else:
            start, stop = (self._size * n // among for n in (number, number + 1))
        return Piece(epoch, start, stop, start)

    def next_window(self, queue: Sequence[Piece]) -> tuple[list[Piece], tuple[Piece, ...]]:
        """Takes pieces of one block each from the queue's first epoch. Also returns the rest."""
        epoch, queue = queue[0].epoch, list(queue)
        edges = self._line(epoch)[1]
        bounds = np.array([(x.place, x.stop) for x in queue if x.epoch == epoch]).T
        left = int(
            np.sum(
                np.searchsorted(edges, bounds[1]) - np.searchsorted(edges, bounds[0], "right") + 1
            )
        )
        # Windows of equal size, since a small last one would mix badly.
        wanted = -(-left // -(-left // PIECES_PER_WINDOW))
        window: list[Piece] = []
        while len(window) < wanted:
            piece = queue.pop(0)
            edge = int(edges[np.searchsorted(edges, piece.place, "right")])
            window.append(piece._replace(start=piece.place, stop=min(edge, piece.stop)))
            if edge < piece.stop:
                queue.insert(0, Piece(epoch, edge, piece.stop, edge))
        return window, tuple(queue)

    def _shuffled(self, epoch: int) -> tuple[Any, Any]:
        """Where the blocks begin, in that epoch's order: in the corpus, and on the line."""
        key, cuts = int(shuffle.hash_of(self._seed, epoch)[0]), self._edges.copy()
        if not self._are_files:
            # With the same cuts, the same records would come first in every window of every epoch.
            span = self._size // len(self)
            moves = shuffle.hash_of(key, cuts[1:-1]) % np.uint64(span)
            cuts[1:-1] += moves.astype(np.int64) - span // 2
        order = shuffle.permutation_slice(len(self), key, 0, len(self))
        return cuts[order], np.concatenate([[0], np.cumsum(np.diff(cuts)[order])])


def resumed(saved: Sequence[Cursor], blocks: Blocks, share: Share) -> Cursor:
    """This rank's cursor. On another number of ranks, all that is left is dealt out again."""
    if len(saved) == share.among:
        return saved[share.number]
    next_epoch = max(cursor.next_epoch for cursor in saved)
    left = [piece for cursor in saved for piece in (*cursor.window, *cursor.queue)]
    for cursor in saved:  # Those that lag still have whole shares of the epochs in between.
        epochs = range(cursor.next_epoch, next_epoch)
        left += [blocks.share(epoch, Share(cursor.rank, cursor.ranks)) for epoch in epochs]
    by_epoch = itertools.groupby(sorted(left), lambda piece: piece.epoch)
    queue = tuple(piece for _, pieces in by_epoch for piece in _dealt(list(pieces), share))
    drawn = max(cursor.drawn for cursor in saved)
    return Cursor(*share, saved[0].seed, saved[0].block_bytes, next_epoch, drawn, (), queue)


def _dealt(pieces: Sequence[Piece], share: Share) -> Iterator[Piece]:
    """The rank's part of the pieces' bytes. A group that has been begun is not cut."""
    total, passed = sum(piece.stop - piece.place for piece in pieces), 0
    for piece in pieces:
        bounds = (total * n // share.among - passed for n in (share.number, share.number + 1))
        start, stop = (
            piece.place if x <= 0 else min(max(piece.place + x, piece.group_stop), piece.stop)
            for x in bounds
        )
        if start < stop:
            is_first = start == piece.place
            yield piece._replace(stop=stop) if is_first else Piece(piece.epoch, start, stop, start)
        passed += piece.stop - piece.place
