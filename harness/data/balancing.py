"""Deals a global batch out so that the ranks have about equal work."""

import contextlib
from collections.abc import Sequence

from harness.data.formats import example
from harness.data.streams import Batch, Batches, Position, Share, Source

# Each rank reads the records of its whole group, so groups stay small on any number of ranks.
_MAX_GROUP = 8


class BalancedSource:
    """A `Source` that gives the ranks about equal work.

    The global batches and positions of `source`. A record's work is its `feature`'s sum.
    """

    def __init__(self, source: Source, feature: str) -> None:
        self._source, self._feature = source, feature
        self.flag, self.schema, self.fingerprint = source.flag, source.schema, source.fingerprint

    def training_batches(self, position: Position, batch_size: int, share: Share) -> Batches:
        size = max(n for n in range(1, _MAX_GROUP + 1) if share.among % n == 0)
        group, seat = divmod(share.number, size)
        pooled = Share(group, share.among // size)
        batches = self._source.training_batches(position, batch_size * size, pooled)
        with contextlib.closing(batches):
            for records, *after in batches:
                work = [sum(example.decode(r.payload)[self._feature][1]) for r in records]
                yield Batch([records[number] for number in deal(work, size)[seat]], *after)

    def evaluation_batches(
        self, batch_size: int, max_batches: int, share: Share, stride: int = 1
    ) -> Batches:
        return self._source.evaluation_batches(batch_size, max_batches, share, stride)


def deal(work: Sequence[int], seats: int) -> list[list[int]]:
    """Equally many places in `work` for each seat. In each lap, the idlest takes the most."""
    hands: list[list[int]] = [[] for _ in range(seats)]
    loads = [0] * seats
    ranked = sorted(range(len(work)), key=lambda number: -work[number])
    for first in range(0, len(ranked), seats):
        in_need = sorted(range(seats), key=loads.__getitem__)
        for seat, number in zip(in_need, ranked[first : first + seats], strict=True):
            hands[seat].append(number)
            loads[seat] += work[number]
    return [sorted(hand) for hand in hands]
