"""Distributes the records of a global batch so that the ranks have about equal work."""

import contextlib
from collections.abc import Sequence

from harness.data.formats import example
from harness.data.streams import Batch, Batches, Position, Share, Source

# Each rank reads the records of its whole group, so groups stay small on any number of ranks.
_MAX_GROUP = 8


class BalancedSource:
    """Wraps a `Source`, and reassigns each step's training records to even out the ranks' work.

    A record's work is the sum of the values of its `feature`, such as its number of real tokens.
    Records are exchanged only within groups of up to 8 ranks.
    """

    def __init__(self, source: Source, feature: str) -> None:
        self._source, self._feature = source, feature
        self.flag, self.schema, self.fingerprint = source.flag, source.schema, source.fingerprint

    def training_batches(self, position: Position, batch_size: int, share: Share) -> Batches:
        """Yields this rank's batches of `batch_size` records, chosen to even out the ranks' work.

        Each rank in a group of up to 8 reads the whole group's records for a step, splits them in
        the same way, and keeps its own part, so the ranks need not communicate. `position` is where
        in the data to begin, and `share` says which of how many ranks this is.
        """
        size = max(n for n in range(1, _MAX_GROUP + 1) if share.among % n == 0)
        group, rank = divmod(share.number, size)
        pooled = Share(group, share.among // size)
        batches = self._source.training_batches(position, batch_size * size, pooled)
        with contextlib.closing(batches):
            for records, *after in batches:
                work = [sum(example.decode(r.payload)[self._feature][1]) for r in records]
                yield Batch([records[number] for number in deal(work, size)[rank]], *after)

    def evaluation_batches(
        self, batch_size: int, max_batches: int, share: Share, stride: int = 1
    ) -> Batches:
        """Returns the wrapped source's evaluation batches, which are not balanced."""
        return self._source.evaluation_batches(batch_size, max_batches, share, stride)


def deal(work: Sequence[int], ranks: int) -> list[list[int]]:
    """Splits items among `ranks` ranks, so that all get equally many and about equal total work.

    `work` has the cost of each item, and its length must be a multiple of `ranks`. The result has a
    list of indices into `work` for each rank.

    In each round, the rank with the least work so far gets the largest remaining item.
    """
    assigned: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    ranked = sorted(range(len(work)), key=lambda number: -work[number])
    for first in range(0, len(ranked), ranks):
        in_need = sorted(range(ranks), key=loads.__getitem__)
        for rank, number in zip(in_need, ranked[first : first + ranks], strict=True):
            assigned[rank].append(number)
            loads[rank] += work[number]
    return [sorted(indices) for indices in assigned]
