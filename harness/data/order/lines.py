"""Cuts a corpus into blocks, assigns them to the ranks, and shuffles them for one epoch.

The result is the epoch's *line*: the blocks laid end to end, so that each rank's share is one
contiguous range of it. Saved data positions are offsets on a line, so no function here may ever
change what it returns.

All ranks read the same number of records in a step. They therefore finish an epoch together only if
their shares hold the same number of records, which is what each way of assigning blocks aims at.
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
# Sorted files are split into kinds wherever a size exceeds the previous one by this factor.
_GAP_BETWEEN_KINDS = 2.0
# Without any such gap, a kind ends where its records have become this much larger.
_WIDEST_BAND = 1.5
# Compressed files are not cut to even out shares that are this close to equal, on average.
_NEGLIGIBLE_PART = 0.01

_Span = tuple[int, int]


class Line(NamedTuple):
    """One epoch's data order: byte ranges of the files (blocks), shuffled and laid end to end.

    Each rank reads one contiguous range of this line, and saved data positions are offsets on it.
    """

    # Where each block begins in the corpus.
    starts: list[int]
    # Where each block begins on the line, and last where the line ends.
    edges: list[int]
    # Where each rank's share begins and ends on the line.
    shares: list[_Span]


class BlockCount(NamedTuple):
    """How many blocks (byte ranges of the data) a rank reads in an epoch.

    It reads `per_window` blocks at the same time, to mix their records, and `windows` such sets one
    after another.
    """

    windows: int
    per_window: int


def of_plain_files(
    size: int, offsets: NDArray[np.int64] | None, count: BlockCount, ranks: int, key: int, turn: int
) -> Line:
    """Cuts uncompressed files into blocks (byte ranges), and returns each rank's for one epoch.

    The corpus is cut into short stretches, and each rank gets an equal part of every stretch, so a
    region of small records is spread over all ranks.

    Args:
        size: The size of the corpus in bytes.
        offsets: The offset of each record, to make the parts equal in records, or None to make them
            equal in bytes.
        count: How many blocks each rank gets.
        ranks: The number of ranks.
        key: The epoch's random seed.
        turn: The epoch's number.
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
    """Returns the indices of the corpus's stretches, in the order in which one rank visits them.

    The corpus is cut into `count.windows * count.per_window` consecutive stretches, and the rank
    reads `per_window` of them at a time, as one window. Each window gets stretches from all over
    the corpus, so that records that are sorted by class are well mixed.

    Args:
        count: The number of windows, and of stretches in each.
        key: The epoch's random seed.
        lead: Rotates the order of the windows, so that ranks read different stretches at one time.
    """
    parts = np.argsort(np.arange(count.per_window) * _GOLDEN_SECTION % 1, kind="stable")
    windows = np.argsort(shuffle.hash_of(key, 2, np.arange(count.windows)), kind="stable")
    within = (windows[:, None] + _below(count.windows, key, 3, parts) + lead) % count.windows
    return np.ravel(parts * count.windows + within)


def kinds_of_files(
    record_bytes: Sequence[float], sizes: Sequence[int], ranks: int
) -> list[list[int]]:
    """Returns groups of the indices of files that are similar in both record size and file size.

    Compressed files are assigned to ranks without counting their records. Equal bytes from each
    group give the ranks about equal numbers of records.

    Args:
        record_bytes: The mean size of a record in each file.
        sizes: The size of each file.
        ranks: The number of ranks, by which a group's length should be divisible if possible.
    """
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
    """Sorts the file indices `files` by size, and returns them in groups of similar size.

    `measure[i]` is the size of file i, or of its records. A new group starts wherever a size is
    more than twice the one before.
    """
    groups: list[list[int]] = []
    for number in sorted(files, key=measure.__getitem__):
        if not groups or measure[number] > _GAP_BETWEEN_KINDS * measure[groups[-1][-1]]:
            groups.append([])
        groups[-1].append(number)
    return groups


def of_compressed_files(
    edges: Sequence[int], kinds: Sequence[Sequence[int]], ranks: int, key: int
) -> Line:
    """Assigns compressed files to the ranks for one epoch, and returns them shuffled, as a `Line`.

    Each rank gets the same number of bytes of each kind of file. Where whole files do not divide
    evenly, a rank gets a part of a file, and has to decompress and discard what comes before it.

    Args:
        edges: The offset of each file in the corpus, followed by the total size.
        kinds: Groups of similar files, from `kinds_of_files`.
        ranks: The number of ranks.
        key: The epoch's random seed.
    """
    shares: list[list[_Span]] = [[] for _ in range(ranks)]
    for number, kind in enumerate(kinds):
        files = [(edges[file], edges[file + 1]) for file in kind]
        first = int(_below(ranks, key, number)[0])
        for rank, spans in enumerate(_assign_files(files, ranks, key)):
            shares[(first + rank) % ranks] += spans
    arrays = (np.array(share, np.int64).reshape(-1, 2) for share in shares)
    return _joined([x[np.argsort(shuffle.hash_of(key, x[:, 0]), kind="stable")] for x in arrays])


def _assign_files(files: list[_Span], ranks: int, key: int) -> list[list[_Span]]:
    """Returns a list of (start, stop) byte ranges for each rank, with about equal total sizes.

    Whole files are assigned in rounds, so that files of similar size go to different ranks. Files
    are cut only if they are left over, or if the totals would be uneven.

    Args:
        files: The (start, stop) of each file in the concatenated corpus, sorted by size.
        ranks: The number of ranks.
        key: The epoch's random seed.
    """
    rounds = len(files) // ranks
    turns = _below(ranks, key, files[0][0], np.arange(rounds)).tolist()
    shares = [
        [files[number * ranks + (rank + turn) % ranks] for number, turn in enumerate(turns)]
        for rank in range(ranks)
    ]
    totals = [sum(stop - start for start, stop in spans) for spans in shares]
    if sum(abs(x * ranks - sum(totals)) for x in totals) > _NEGLIGIBLE_PART * sum(totals) * ranks:
        shares = _equal_parts(list(itertools.chain(*shares)), ranks)
    rest = _equal_parts(files[rounds * ranks :], ranks)
    return [spans + part for spans, part in zip(shares, rest, strict=True)]


def _equal_parts(files: list[_Span], count: int) -> list[list[_Span]]:
    """Divides `files`, a list of (start, stop) byte ranges, into `count` parts of equal total size.

    Each part is a list of (start, stop) ranges. A file is cut where a part ends inside it.
    """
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
    """Returns each rank's shuffled byte ranges for one epoch, as earlier releases chose them.

    It is used only to finish the epochs that a checkpoint of format version 2 had begun.

    Args:
        file_edges: The offset of each file in the corpus, followed by the total size.
        block_bytes: The approximate size of a block, or None to make each file one block.
        ranks: The number of ranks.
        key: The epoch's random seed.
        turn: The epoch's number.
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
    """Returns the `Line` that lays all the ranks' blocks end to end, rank after rank.

    `shares` has an array for each rank, with a (start, stop) row for each of its blocks, which are
    byte ranges of the concatenated files. Empty blocks are dropped.
    """
    blocks = np.concatenate(shares)
    starts, stops = blocks[blocks[:, 0] < blocks[:, 1]].T
    bounds = itertools.accumulate((int(np.diff(share).sum()) for share in shares), initial=0)
    edges = [0, *np.cumsum(stops - starts).tolist()]
    return Line(starts.tolist(), edges, list(itertools.pairwise(bounds)))


def _below(limit: int, *parts: Any) -> NDArray[np.int64]:
    return (shuffle.hash_of(*parts) % np.uint64(limit)).astype(np.int64)


def _uniform(*parts: Any) -> NDArray[np.float64]:
    return _below(1 << 32, *parts) / (1 << 32)
