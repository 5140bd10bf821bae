"""Reads a set of TFRecord files as batches of records, for training or evaluation.

Training has two orders. In the shared order, all ranks compute one shuffled stream and take its
batches in turn. In the sharded order, each rank reads only its own byte ranges of the files.
"""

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
    """A `Source` that reads a set of TFRecord files as batches of serialized records.

    Args:
        corpus: The files.
        order: How training shuffles the records and splits them among the ranks. The default for a
            small corpus is `SharedOrder`, in which the ranks take turns at one stream. Otherwise it
            is `ShardedOrder`, in which each rank reads only its own part of the files.
    """

    def __init__(self, corpus: Corpus, order: SharedOrder | ShardedOrder | None = None) -> None:
        self.order = order or _usual_order(corpus)
        self.corpus, self.flag, self.schema = corpus, corpus.flag, corpus.schema
        self.fingerprint = self.order.fingerprint

    def in_order(self, name: str | None, positions: Mapping[str, Any]) -> "FileSource":
        """Returns a new source of the same files, with the shuffling scheme that training must use.

        Args:
            name: The value of --data_order. With "shared", the ranks take turns at one shuffled
                stream, and with "sharded", each reads its own part of the files. With None, it is
                the scheme that the checkpoint used for these files, or else that of this source.
            positions: The data positions saved in the checkpoint, by the fingerprint of their data.
        """
        corpus, order = self.corpus, self.order
        cursors = positions.get(corpus.fingerprint)
        if name == "sharded" or (cursors and not name):
            return FileSource(
                corpus, ShardedOrder(corpus, list(map(Cursor.from_json, cursors or ())))
            )
        # The shared order's fingerprint needs a larger sample, so compute it only if needed.
        may_be_shared = any(isinstance(saved[0], int) for saved in positions.values())
        if isinstance(order, ShardedOrder) and (name or may_be_shared):
            shared = SharedOrder(corpus)
            order = shared if name or shared.fingerprint in positions else order
        return FileSource(corpus, order)

    def training_batches(self, position: Position, batch_size: int, share: Share) -> Batches:
        """Yields this rank's shuffled batches endlessly, beginning at the data position `position`.

        Each epoch has every record once, in a new order. `share` says which of how many ranks this
        is.
        """
        return self.order.training_batches(position, batch_size, share)

    def evaluation_batches(
        self, batch_size: int, max_batches: int, share: Share, stride: int = 1
    ) -> Batches:
        """Yields this rank's batches of at most one pass over the files, in file order.

        The ranks take whole batches in turn, so the batches do not depend on the number of ranks.
        `share` says which rank this is. `max_batches` limits the batches of all ranks together,
        unless it is 0. Only every `stride`-th record is used.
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
    """Returns the default scheme for shuffling a corpus and splitting it among the ranks.

    That is `SharedOrder`, in which every rank scans all files, if the corpus has at most 8 MiB and
    can be shuffled in one piece. Otherwise it is `ShardedOrder`, in which each rank reads a part.
    """
    if corpus.edges[-1] <= SMALL_CORPUS_BYTES and (shared := SharedOrder(corpus)).windows == 1:
        return shared
    return ShardedOrder(corpus)
