"""Chooses how TFRecord files are cut into blocks in each epoch, when each rank reads its own part.

A block is a byte range that one rank reads sequentially. A window is the set of blocks that a rank
reads at the same time. Saved data positions depend on every size here, so none may ever change.
"""

import bisect
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from harness.data import inflated, shuffle
from harness.data.corpus import SMALL_CORPUS_BYTES, Corpus
from harness.data.order import census, lines
from harness.data.order.lines import BlockCount, Line
from harness.storage import placeholders

# A rank reads this many blocks at a time, which is what mixes its batches. With few ranks and
# uncompressed files each reads more, as memory allows, up to the second number for all ranks
# together.
BLOCKS_PER_WINDOW, _BLOCKS_OF_ALL_WINDOWS = 256, 2048
# A window's blocks cover up to this much of the corpus, so that requests to a store are large.
_WINDOW_BYTES = 2 << 30
# A window's readers hold up to one and a half times this much of what they have requested.
_REQUESTED_BYTES = 256 << 20
_MIN_REMOTE_BLOCK_BYTES, _MIN_RECORDS_PER_REQUEST = 32 << 10, 4
# Finding a block's first record wastes half a record.
_MIN_RECORDS_PER_BLOCK = 12
# Shuffling this many takes no time worth noting, whatever the size of the corpus.
_MAX_BLOCKS = 1 << 16
# The records of compressed files are shuffled in memory, this much at a time over a window.
_GROUP_BYTES = 32 << 20


class Layout(NamedTuple):
    """The settings that decide how TFRecord files are cut into byte ranges for `ranks` ranks.

    They apply from the epoch `first_epoch` on. Checkpoints save them, so that an epoch can be
    finished after the number of ranks has changed.
    """

    first_epoch: int
    ranks: int
    # Whether the files were in an object store, where small reads are slow.
    is_remote: bool = False
    # Set only for the epochs that a checkpoint of format version 2 had begun.
    old_block_bytes: int = 0

    @classmethod
    def chosen_for(cls, corpus: Corpus, first_epoch: int, ranks: int) -> "Layout":
        """Returns the settings for splitting `corpus` among `ranks` ranks, from `first_epoch` on.

        `is_remote` is set if the files are in an object store, unless they are small or will be
        decompressed to a local copy.
        """
        is_remote = corpus.edges[-1] > SMALL_CORPUS_BYTES and not inflated.is_worthwhile(corpus)
        return cls(first_epoch, ranks, is_remote and placeholders.is_remote(corpus.paths[0]))


class Blocks:
    """Cuts TFRecord files into blocks (byte ranges), and shuffles those among the ranks each epoch.

    `line(epoch)` returns an epoch's blocks and each rank's share of them. `per_window` is how many
    blocks a rank reads at a time. A corpus of few compressed files is first decompressed into
    TMPDIR.

    Args:
        corpus: The files.
        seed: The seed of the shuffling.
        layout: The number of ranks, and the other settings that decide where the cuts fall.
    """

    def __init__(self, corpus: Corpus, seed: int, layout: Layout) -> None:
        if not layout.old_block_bytes and inflated.is_worthwhile(corpus):
            corpus = inflated.copy_of(corpus)
        self.corpus, self._seed, self._layout = corpus, seed, layout
        self._offsets = None
        self.per_window, open_files = BLOCKS_PER_WINDOW, len(corpus.paths)
        self._make: Callable[[int, int], Line]
        if layout.old_block_bytes:
            block_bytes = None if corpus.has_compressed_files else layout.old_block_bytes
            open_files = -(-corpus.edges[-1] // block_bytes) if block_bytes else open_files
            self._make = functools.partial(
                lines.of_version_2, corpus.edges, block_bytes, layout.ranks
            )
        elif corpus.has_compressed_files:
            open_files, kinds = -(-open_files // layout.ranks), self._kinds_of_files()
            self._make = lambda key, _: lines.of_compressed_files(
                corpus.edges, kinds, layout.ranks, key
            )
        else:
            self._offsets = None if layout.is_remote else census.record_offsets(corpus)
            count = self._block_count()
            self.per_window = open_files = count.per_window
            self._make = functools.partial(
                lines.of_plain_files, corpus.edges[-1], self._offsets, count, layout.ranks
            )
        self.group_bytes = _GROUP_BYTES // min(open_files, self.per_window)
        self.max_request = _REQUESTED_BYTES // max(self.per_window, BLOCKS_PER_WINDOW)
        self.line = functools.lru_cache(2)(self._line)

    def shift(self, epoch: int, place: int) -> int:
        """Returns what to add to `place` to get the same byte's offset in the concatenated files.

        `place` is an offset on the line of `epoch`, which is that epoch's shuffled blocks (byte
        ranges of the files) laid end to end. The result is the same for all offsets in one block.
        """
        line = self.line(epoch)
        number = bisect.bisect_right(line.edges, place) - 1
        return line.starts[number] - line.edges[number]

    def record_bytes(self, epoch: int, spans: Sequence[tuple[int, int]]) -> list[float]:
        """Returns the mean size of a record in each of `spans`, in bytes.

        A span is a (start, stop) range within one block, as offsets into the shuffled blocks of
        `epoch` laid end to end. If the records were not counted, each gets the estimate for the
        whole corpus.
        """
        if self._offsets is None:
            return [self.corpus.record_bytes] * len(spans)
        places = np.array(spans) + np.array([[self.shift(epoch, start)] for start, _ in spans])
        counts = np.diff(np.searchsorted(self._offsets, places))
        return list(np.ravel(np.diff(places) / np.maximum(counts, 1)).tolist())

    def _line(self, epoch: int) -> Line:
        return self._make(int(shuffle.hash_of(self._seed, epoch)[0]), epoch)

    def _kinds_of_files(self) -> list[list[int]]:
        if self._layout.ranks == 1:  # It gets all the files, whatever they are like.
            return [list(range(len(self.corpus.paths)))]
        record_bytes = census.stored_record_bytes(self.corpus)
        return lines.kinds_of_files(record_bytes, self.corpus.sizes, self._layout.ranks)

    def _block_count(self) -> BlockCount:
        """Returns how many blocks (byte ranges) of uncompressed files each rank gets in an epoch.

        The result is a number of windows and the blocks in each, where a window is the blocks that
        a rank reads at the same time. There are two windows, or more for a large corpus, or fewer
        if the blocks would be tiny.
        """
        size, ranks = self.corpus.edges[-1], self._layout.ranks
        known = self._offsets
        records = size // self.corpus.record_bytes if known is None else len(known)
        # Each open block holds a record in memory, or in a store a request's worth of them.
        held = _MIN_RECORDS_PER_REQUEST if self._layout.is_remote else 1
        affordable = _REQUESTED_BYTES * records // max(held * size, 1)
        per_window = max(BLOCKS_PER_WINDOW, min(_BLOCKS_OF_ALL_WINDOWS // ranks, affordable))
        most = min(records // _MIN_RECORDS_PER_BLOCK, max(_MAX_BLOCKS, per_window * ranks))
        if self._layout.is_remote:
            most = min(most, size // _MIN_REMOTE_BLOCK_BYTES)
        windows = min(max(2, size // ranks // _WINDOW_BYTES), most // ranks // per_window)
        return BlockCount(windows, per_window) if windows else BlockCount(1, max(most // ranks, 1))


class Epochs:
    """Looks up how a corpus is cut into shuffled byte ranges (`Blocks`) in each epoch of a run.

    The cuts depend on a `Layout`, which changes when the run resumes on another number of ranks.
    The `Blocks` of each layout are created once, with the shuffling seed `seed`, and cached.
    """

    def __init__(self, corpus: Corpus, seed: int) -> None:
        self._blocks = functools.cache(functools.partial(Blocks, corpus, seed))

    def blocks(self, epoch: int, layouts: Sequence[Layout]) -> Blocks:
        """Returns the `Blocks` that cut the corpus into shuffled byte ranges in `epoch`.

        `layouts` are the settings that the run has used for that, oldest first. The last whose
        `first_epoch` is at most `epoch` applies.
        """
        return self._blocks(next(x for x in reversed(layouts) if x.first_epoch <= epoch))
