"""Reads batches ahead of training, and holds a failure until the ranks can stop together."""

import collections
import itertools
from collections.abc import Callable, Iterator

from harness.data.streams import Batch, Batches
from harness.errors import HarnessError, explain_os_error


class Reader:
    """Reads `lookahead` batches ahead, and notes a failure where a generator would raise.

    The batches in hand let the ranks agree to stop, and save, before this one runs dry.
    """

    def __init__(self, open_batches: Callable[[], Batches], lookahead: int = 0) -> None:
        self._open_batches, self._lookahead = open_batches, lookahead
        self._ahead: collections.deque[Batch] = collections.deque()
        self._batches: Batches | None = None
        self._is_used = False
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

    def rewind(self) -> None:
        """Batches that were read ahead and never used stay: a pipe would not give them again."""
        if self._is_used:
            self._ahead.clear()
            self._batches, self._is_used = None, False

    def __iter__(self) -> Iterator[Batch]:
        self.fill()
        while self._ahead:
            self._is_used = True
            yield self._ahead.popleft()
            self.fill()
