"""Reads batches ahead of training, and holds a failure until the ranks can stop together."""

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from harness.data.streams import Batch, Batches
from harness.errors import HarnessError, explain_os_error

# More than tf.data ever holds between here and the step.
_MAX_IN_FLIGHT = 64


class Reader:
    """An iterator of batches that never raises.

    Reads `lookahead` batches ahead, and notes a failure where a generator would raise.

    The batches in hand let the ranks agree to stop, and save, before this one runs dry.
    """

    def __init__(self, open_batches: Callable[[], Batches], lookahead: int = 0) -> None:
        self._open_batches, self._lookahead = open_batches, lookahead
        self._ahead: collections.deque[Batch] = collections.deque()
        self._batches: Batches | None = None
        self._is_used = False
        self._handed_out: collections.deque[Batch] = collections.deque(maxlen=_MAX_IN_FLIGHT)
        self.failure: HarnessError | None = None

    def fill(self) -> None:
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
        """What a checkpoint stores, to go on after the batch that had this position."""
        found = (x.cursor for x in self._handed_out.copy() if list(x.position) == position)
        cursor = next(found, None)
        return position if cursor is None else [cursor]

    def rewind(self) -> None:
        """Batches that were read ahead and never used stay: a pipe would not give them again."""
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
