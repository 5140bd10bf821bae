"""Reads a set of TFRecord files as a `Source`, in the shared or the sharded order."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from harness.data import records as record_files
from harness.data.corpus import SMALL_CORPUS_BYTES, Corpus
from harness.data.order.pieces import Cursor
from harness.data.order.sharded import ShardedOrder
from harness.data.order.shared import SharedOrder
from harness.data.streams import Batch, Batches, Position, Record, Share


class FileSource:
    """A `Source` that reads a set of TFRecord files.

    Args:
        corpus: The files.
        order: How training shuffles the records and splits them among the ranks. The default is the
            shared order for a small corpus, and the sharded order otherwise.
    """

    def __init__(self, corpus: Corpus, order: SharedOrder | ShardedOrder | None = None) -> None:
        self.order = order or _usual_order(corpus)
        self.corpus, self.flag, self.schema = corpus, corpus.flag, corpus.schema
        self.fingerprint = self.order.fingerprint

    def in_order(self, name: str | None, positions: Mapping[str, Any]) -> "FileSource":
        """Returns a source of the same files, in the requested order or else the checkpoint's.

        Args:
            name: The value of --data_order: "shared", "sharded" or None.
            positions: The data positions saved in the checkpoint, by fingerprint.
        """
        corpus, order = self.corpus, self.order
        cursors = positions.get(corpus.fingerprint)
        if name == "sharded" or (cursors and not name):
            return FileSource(
                corpus, ShardedOrder(corpus, list(map(Cursor.from_json, cursors or ())))
            )
        # Its fingerprint takes a larger sample, so it is computed only if it may be needed.
        may_be_shared = any(isinstance(saved[0], int) for saved in positions.values())
        if isinstance(order, ShardedOrder) and (name or may_be_shared):
            shared = SharedOrder(corpus)
            order = shared if name or shared.fingerprint in positions else order
        return FileSource(corpus, order)

    def training_batches(self, position: Position, batch_size: int, share: Share) -> Batches:
        """Yields shuffled batches endlessly. Each epoch has every record once, in a new order."""
        return self.order.training_batches(position, batch_size, share)

    def evaluation_batches(
        self, batch_size: int, max_batches: int, share: Share, stride: int = 1
    ) -> Batches:
        """Yields this rank's batches of at most one pass over the files, in file order.

        The ranks take whole batches in turn, so the batches do not depend on the number of ranks.
        """
        corpus, batch, seen = self.corpus, list[Record](), 0
        for path, offset, read in itertools.islice(self._usable(), 0, None, stride):
            if seen // batch_size % share.among == share.number:
                batch.append(Record(read(), path, offset))
                corpus.schema.check(*batch[-1])
            seen += 1
            if len(batch) == batch_size:
                yield Batch(batch)
                batch = []
            if seen == batch_size * max_batches:
                return
        if not seen:
            raise corpus.no_records_error()
        if batch:
            yield Batch(batch)

    def _usable(self) -> Iterator[tuple[str, int, Callable[[], Any]]]:
        limit = self.corpus.corrupt_limit
        for path in self.corpus.paths:
            for offset, read in record_files.in_order(path, limit):
                # The ranks must agree on which records exist, so if corrupt records may be skipped,
                # every rank checks every record.
                if not limit.allowed:
                    yield path, offset, read
                elif (payload := read()) is not None:
                    yield path, offset, functools.partial(bytes, payload)


def _usual_order(corpus: Corpus) -> SharedOrder | ShardedOrder:
    """Returns the shared order if it can shuffle the whole corpus at once, or else the sharded."""
    if corpus.edges[-1] <= SMALL_CORPUS_BYTES and (shared := SharedOrder(corpus)).windows == 1:
        return shared
    return ShardedOrder(corpus)
