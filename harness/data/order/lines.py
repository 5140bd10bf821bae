"""Cuts a corpus into blocks, deals them to the ranks, and shuffles them for one epoch.

The result is the epoch's *line*: the blocks laid end to end, so that each rank's share is one
stretch of it. Saved data positions are places on a line, so no function here may ever change what
it returns.

All ranks take equally many records a step. They therefore finish an epoch together only if their
shares hold equally many records, which is what each way of dealing aims at.
"""

import bisect
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.data import shuffle

# Multiples of this, modulo 1, are evenly spread however few of them are taken.
_GOLDEN_SECTION = 0.6180339887498949
# Files are of different kinds if no file lies between them, and one measures this much more.
_GAP_BETWEEN_KINDS = 2.0
# Without any such gap, a kind ends where its records have become this much larger.
_WIDEST_BAND = 1.5
# Compressed files are not cut to even out shares that are this close to equal, on average.
_NEGLIGIBLE_PART = 0.01

_Span = tuple[int, int]


class Line(NamedTuple):
    """The blocks of one epoch, in their shuffled order."""

    # Where each block begins in the corpus.
    starts: list[int]
    # Where each block begins on the line, and last where the line ends.
    edges: list[int]
    # Where each rank's share begins and ends on the line.
    shares: list[_Span]


class BlockCount(NamedTuple):
    """How many blocks each rank gets of plain files: it reads one window of them after another."""

    windows: int
    per_window: int


def of_plain_files(
    size: int, offsets: NDArray[np.int64] | None, count: BlockCount, ranks: int, key: int, turn: int
) -> Line:
    """The line of a corpus that can be read from any byte.

    The corpus is cut into short stretches, and each rank gets an equal part of every stretch. So a
    region of small records is spread over all ranks. Parts are measured in records if `offsets`
    gives the place of each record, and otherwise in bytes. `turn` is the epoch's number.
    """
    units, stretches = size if offsets is None else len(offsets), count.windows * count.per_window
    # With the same cuts, the same records would come first in every epoch.
    moves = _uniform(key, 0, np.arange(1, stretches)) - 0.5
    inner = ((np.arange(1, stretches) + moves) * (units // ranks / stretches)).astype(np.int64)
    bounds = np.concatenate([[0], inner * ranks, [units]])
    cuts = bounds[:-1, None] + np.diff(bounds)[:, None] * np.arange(ranks + 1) // ranks
    if offsets is not None:
        cuts = np.concatenate([[0], offsets[1:], [size]])[cuts]
    first_part = _below(ranks, key, 1, np.arange(stretches))
    first_part[-1] = turn % ranks  # Only the last stretch has unequal parts, so they go round.

    shares = []
    for rank in range(ranks):
        chosen = _spread_over_windows(count, key, rank * count.windows // ranks)
        parts = (first_part[chosen] + rank) % ranks
        shares.append(np.stack([cuts[chosen, parts], cuts[chosen, parts + 1]], axis=1))
    return _joined(shares)


def _spread_over_windows(count: BlockCount, key: int, lead: int) -> NDArray[np.int64]:
    """The stretches in an order in which each window has one from every part of the corpus.

    Records that are sorted by class are then mixed as evenly as a window's size allows. Ranks
    differ in `lead`, so that they read different stretches at the same time.
    """
    parts = np.argsort(np.arange(count.per_window) * _GOLDEN_SECTION % 1, kind="stable")
    windows = np.argsort(shuffle.hash_of(key, 2, np.arange(count.windows)), kind="stable")
    within = (windows[:, None] + _below(count.windows, key, 3, parts) + lead) % count.windows
    return np.ravel(parts * count.windows + within)


def kinds_of_files(
    record_bytes: Sequence[float], sizes: Sequence[int], ranks: int
) -> list[list[int]]:
    """The numbers of the files, in groups that are alike in their records' size and their own."""
    bands: list[list[int]] = []
    for group in _split_at_gaps(range(len(sizes)), record_bytes):
        bands.append([])
        for number in group:
            band = bands[-1]
            is_even = band and len(band) % ranks == 0  # Otherwise files would have to be cut.
            if is_even and record_bytes[number] > _WIDEST_BAND * record_bytes[band[0]]:
                bands.append([])
            bands[-1].append(number)
    return [kind for band in bands for kind in _split_at_gaps(band, sizes)]


def _split_at_gaps(files: Iterable[int], measure: Sequence[float]) -> list[list[int]]:
    """Each group is sorted by the measure. Files that measure the same keep their order."""
    groups: list[list[int]] = []
    for number in sorted(files, key=measure.__getitem__):
        if not groups or measure[number] > _GAP_BETWEEN_KINDS * measure[groups[-1][-1]]:
            groups.append([])
        groups[-1].append(number)
    return groups


def of_compressed_files(
    edges: Sequence[int], kinds: Sequence[Sequence[int]], ranks: int, key: int
) -> Line:
    """The line of files that can be read only from their start, so that a block is a whole file.

    Each rank gets equally many bytes of each kind of file. Where whole files do not come out even,
    ranks get parts of one, and inflate what lies before their part in vain.
    """
    shares: list[list[_Span]] = [[] for _ in range(ranks)]
    for number, kind in enumerate(kinds):
        files = [(edges[file], edges[file + 1]) for file in kind]
        first = int(_below(ranks, key, number)[0])
        for seat, hand in enumerate(_hands(files, ranks, key)):
            shares[(first + seat) % ranks] += hand
    arrays = (np.array(share, np.int64).reshape(-1, 2) for share in shares)
    return _joined([x[np.argsort(shuffle.hash_of(key, x[:, 0]), kind="stable")] for x in arrays])


def _hands(files: list[_Span], ranks: int, key: int) -> list[list[_Span]]:
    """Deals files that are sorted by size in rounds, so that those most alike go to other ranks."""
    rounds = len(files) // ranks
    turns = _below(ranks, key, files[0][0], np.arange(rounds)).tolist()
    hands = [
        [files[number * ranks + (seat + turn) % ranks] for number, turn in enumerate(turns)]
        for seat in range(ranks)
    ]
    totals = [sum(stop - start for start, stop in hand) for hand in hands]
    if sum(abs(x * ranks - sum(totals)) for x in totals) > _NEGLIGIBLE_PART * sum(totals) * ranks:
        hands = _equal_parts(list(itertools.chain(*hands)), ranks)
    rest = _equal_parts(files[rounds * ranks :], ranks)
    return [hand + part for hand, part in zip(hands, rest, strict=True)]


def _equal_parts(files: list[_Span], count: int) -> list[list[_Span]]:
    """Cuts the files, laid end to end, into parts of equal size."""
    ends = list(itertools.accumulate((stop - start for start, stop in files), initial=0))
    parts = []
    for low, high in itertools.pairwise(ends[-1] * number // count for number in range(count + 1)):
        touched = range(bisect.bisect_right(ends, low) - 1, bisect.bisect_left(ends, high))
        places = ((*files[number], ends[number]) for number in touched)
        parts.append([(a + max(low - at, 0), min(a + high - at, b)) for a, b, at in places])
    return parts


def of_version_2(
    file_edges: Sequence[int], block_bytes: int | None, ranks: int, key: int, turn: int
) -> Line:
    """The line that the positions in a checkpoint of format version 2 refer to.

    Its blocks are in a random order, and without `block_bytes` they are the files.
    """
    size, cuts = file_edges[-1], np.array(file_edges, np.int64)
    if block_bytes:
        count = -(-size // block_bytes)
        cuts = np.array([size * number // count for number in range(count + 1)], np.int64)
        cuts[1:-1] += _below(size // count, key, cuts[1:-1]) - size // count // 2
    count = len(cuts) - 1
    order = shuffle.permutation_slice(count, key, 0, count)
    edges = [0, *np.cumsum(np.diff(cuts)[order]).tolist()]
    if block_bytes or count < ranks:
        bounds = [size * number // ranks for number in range(ranks + 1)]
    else:
        bounds = [edges[count * number // ranks] for number in range(ranks + 1)]
    parts = list(itertools.pairwise(bounds))
    return Line(cuts[order].tolist(), edges, [parts[(x + turn) % ranks] for x in range(ranks)])


def _joined(shares: Sequence[NDArray[np.int64]]) -> Line:
    """Each share has a row for each block, with its start and its end in the corpus."""
    blocks = np.concatenate(shares)
    starts, stops = blocks[blocks[:, 0] < blocks[:, 1]].T
    bounds = itertools.accumulate((int(np.diff(share).sum()) for share in shares), initial=0)
    edges = [0, *np.cumsum(stops - starts).tolist()]
    return Line(starts.tolist(), edges, list(itertools.pairwise(bounds)))


def _below(limit: int, *parts: Any) -> NDArray[np.int64]:
    return (shuffle.hash_of(*parts) % np.uint64(limit)).astype(np.int64)


def _uniform(*parts: Any) -> NDArray[np.float64]:
    return _below(1 << 32, *parts) / (1 << 32)
