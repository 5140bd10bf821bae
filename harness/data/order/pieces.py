"""Tracks which bytes of each epoch a rank has yet to read, when each rank reads its own part.

All offsets here are on the epoch's line, which is its shuffled blocks laid end to end (see
`lines`). A record belongs to the piece in which it begins.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from harness.data import inflated
from harness.data.corpus import Corpus
from harness.data.order.layouts import Blocks, Epochs, Layout
from harness.data.streams import Share

# Up to this size, every rank can afford to read all that is left of an epoch.
_MAX_COMMON_BYTES = 256 << 20


class Piece(NamedTuple):
    """A byte range, `start` to `stop`, that a rank reads in `epoch`. It is unread from `place` on.

    The offsets are not those of a file. They count along the epoch's shuffled blocks of the
    TFRecord files, laid end to end.
    """

    epoch: int
    start: int
    stop: int
    place: int
    # Whether a record is known to begin at `place`.
    is_aligned: bool = False
    # In a compressed file, the records from `place` to `group_stop` are shuffled as one group, of
    # which `used` have been read.
    group_stop: int = 0
    used: int = 0
    # How far through the piece its next record lies, from 0 to 1. The piece with the lowest value
    # is read next.
    due: float = 0.0


class Cursor(NamedTuple):
    """One rank's position in the training data, when each rank reads its own part of the files.

    It lists the byte ranges that the rank has yet to read in the epochs it has begun. A checkpoint
    saves one for each rank, to resume from exactly there.
    """

    rank: int
    ranks: int
    seed: int
    layouts: tuple[Layout, ...]
    # The rank's shares of this epoch and all later ones are untouched.
    next_epoch: int
    # The number of records read so far. It seeds their augmentation.
    records_read: int = 0
    # The pieces that the rank is reading, each within one block, and those that come next.
    window: tuple[Piece, ...] = ()
    queue: tuple[Piece, ...] = ()
    # Pieces of the epochs before this one are common to all ranks, which take records in turn.
    common_until: int = 0

    @classmethod
    def from_json(cls, content: Sequence[Any]) -> "Cursor":
        """Rebuilds a rank's data position from the JSON list of fields that a checkpoint stores.

        It accepts format versions 2 and 3.
        """
        saved = cls(*content)
        window, queue = (tuple(Piece(*x) for x in side) for side in (saved.window, saved.queue))
        if isinstance(stated := content[3], int):  # Format version 2 has a block size there.
            stated = [Layout(0, saved.ranks, old_block_bytes=stated)]
        return saved._replace(layouts=tuple(Layout(*x) for x in stated), window=window, queue=queue)


def share_of(epochs: Epochs, cursor: Cursor, epoch: int) -> tuple[Piece, ...]:
    """Returns all the bytes that one rank must read in `epoch`, as a tuple of one unread `Piece`.

    The tuple is empty if the rank gets no data in that epoch.

    Args:
        epochs: Says how each epoch's data is shuffled and divided among the ranks.
        cursor: The rank's data position, which gives its number and the settings of the division.
        epoch: The epoch's number.
    """
    start, stop = epochs.blocks(epoch, cursor.layouts).line(epoch).shares[cursor.rank]
    return (Piece(epoch, start, stop, start),) if start < stop else ()


def next_window(blocks: Blocks, queue: Sequence[Piece]) -> tuple[list[Piece], tuple[Piece, ...]]:
    """Takes from `queue` the next byte ranges (pieces) for a rank to read at the same time.

    Args:
        blocks: How the data is cut into blocks in the epoch of the first piece in `queue`.
        queue: The pieces that the rank has yet to read, in order. It must not be empty.

    Returns:
        Up to `blocks.per_window` pieces of that epoch, cut so that each lies within one block, and
        the rest of the queue.
    """
    epoch, waiting = queue[0].epoch, list(reversed(queue))
    edges = blocks.line(epoch).edges
    left = sum(
        bisect.bisect_left(edges, x.stop) - bisect.bisect_right(edges, x.place) + 1
        for x in queue
        if x.epoch == epoch
    )
    # Windows of equal size, since a small last one would mix badly.
    wanted = -(-left // -(-left // blocks.per_window))
    window: list[Piece] = []
    while len(window) < wanted:
        piece = waiting.pop()
        edge = edges[bisect.bisect_right(edges, piece.place)]
        window.append(Piece(epoch, piece.place, min(edge, piece.stop), *piece[3:]))
        if edge < piece.stop:
            waiting.append(Piece(epoch, edge, piece.stop, edge))
    return window, tuple(reversed(waiting))


def resumed(saved: Sequence[Cursor], corpus: Corpus, epochs: Epochs, share: Share) -> Cursor:
    """Returns the data position from which this rank resumes, given the saved ones of all ranks.

    Normally that is the rank's own saved position. If the number of ranks has changed, the unread
    data is divided among the new ranks. The same is done for a checkpoint of format version 2,
    whose ranks may have very unequal numbers of records left.

    Args:
        saved: The position of each rank of the run that wrote the checkpoint.
        corpus: The TFRecord files.
        epochs: Says how each epoch's data is shuffled and divided among the ranks.
        share: This rank's number, and how many ranks there are now.
    """
    layouts, next_epoch = saved[0].layouts, max(cursor.next_epoch for cursor in saved)
    if len(saved) == share.among and not layouts[-1].old_block_bytes:
        return saved[share.number]
    layouts += (Layout.chosen_for(corpus, next_epoch, share.among),)
    if len(saved) == share.among == 1:
        return saved[0]._replace(layouts=layouts)

    left = {piece for cursor in saved for piece in (*cursor.window, *cursor.queue)}
    for cursor in saved:  # Those that lag still have whole shares of the epochs in between.
        for epoch in range(cursor.next_epoch, next_epoch):
            left.update(share_of(epochs, cursor, epoch))
    queue, records_read = tuple(sorted(left)), max(cursor.records_read for cursor in saved)
    cursor = Cursor(*share, saved[0].seed, layouts, next_epoch, records_read)
    # Only taking records in turn is exact, since it is not known how many a piece holds.
    if corpus.edges[-1] <= _MAX_COMMON_BYTES or inflated.is_worthwhile(corpus):
        return cursor._replace(queue=queue, common_until=next_epoch)
    by_epoch = (list(pieces) for _, pieces in itertools.groupby(queue, lambda piece: piece.epoch))
    return cursor._replace(queue=tuple(x for pieces in by_epoch for x in _dealt(pieces, share)))


def _dealt(pieces: Sequence[Piece], share: Share) -> Iterator[Piece]:
    """Yields this rank's equal part of an epoch's unread bytes, when resuming on other ranks.

    `pieces` are the byte ranges that all the former ranks left unread, and `share` says which of
    how many ranks this is. Compressed records that were shuffled as one group, and are partly read,
    stay with one rank.
    """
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
