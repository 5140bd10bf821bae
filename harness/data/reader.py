"""Reads batches ahead of training, and holds back a read error until all ranks can stop."""

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from harness.data.streams import Batch, Batches
from harness.errors import HarnessError, explain_os_error

# More batches than tf.data ever buffers between this reader and the training step.
_MAX_IN_FLIGHT = 64


class Reader:
    """An iterable of batches that stores a read error in `failure` instead of raising it.

    After an error, it still yields the batches that it has read ahead, and then ends. Those keep
    this rank training while the ranks agree to save and stop, so the caller must poll `failure`.

    Args:
        open_batches: Returns a new generator of batches.
        lookahead: How many batches to read ahead.
    """

    def __init__(self, open_batches: Callable[[], Batches], lookahead: int = 0) -> None:
        self._open_batches, self._lookahead = open_batches, lookahead
        self._ahead: collections.deque[Batch] = collections.deque()
        self._batches: Batches | None = None
        self._is_used = False
        self._handed_out: collections.deque[Batch] = collections.deque(maxlen=_MAX_IN_FLIGHT)
        self.failure: HarnessError | None = None

    def fill(self) -> None:
        """Reads batches into the lookahead buffer until it is full, the data ends or reading fails.

        A `HarnessError` or `OSError` from reading is stored in `failure`, and not raised.
        """
        if self.failure:
            return
        self._batches = self._batches or self._open_batches()
        try:
            wanted = self._lookahead + 1 - len(self._ahead)
            self._ahead.extend(itertools.islice(self._batches, wanted))
        except HarnessError as error:
            self.failure = error
        except OSError as error:
            self.failure = explain_os_error(error)

    def saved_form(self, position: Sequence[int]) -> Any:
        """Returns the data position for a checkpoint to store, to resume after a recent batch.

        `position` is that batch's `Position`, as a list of integers. It is returned unchanged,
        unless the batch has a `Cursor`, as it does when each rank reads its own part of the files.
        The result is then a list of that one cursor.
        """
        found = (x.cursor for x in self._handed_out.copy() if list(x.position) == position)
        cursor = next(found, None)
        return position if cursor is None else [cursor]

    def rewind(self) -> None:
        """Makes the next iteration start from the beginning, if any batch has been consumed.

        If none has, the batches read ahead are kept, because a pipe would not deliver them again.
        """
        if self._is_used:
            self._ahead.clear()
            self._batches, self._is_used = None, False

    def __iter__(self) -> Iterator[Batch]:
        self.fill()
        while self._ahead:
            self._is_used = True
            batch = self._ahead.popleft()
            self._handed_out.append(batch._replace(records=[]))
            yield batch
            self.fill()
