"""A clock for throughput: examples really timed, over their own time."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass


@dataclass
class Timing:
    examples: int = 0
    seconds: float = 0.0
    # The same with warm-up, saving and evaluation included.
    all_examples: int = 0
    all_seconds: float = 0.0

    @property
    def throughput(self) -> float | None:
        return self.examples / self.seconds if self.examples else None


class Clock:
    """Times laps. The first `warm_up_laps` and all pauses count only towards the totals."""

    def __init__(self, warm_up_laps: int, now: Callable[[], float] = time.perf_counter) -> None:
        self.warm_up_laps = warm_up_laps
        self._now = now
        self.start()

    def start(self) -> None:
        self.timing = Timing()
        self._laps = 0
        self._started = self._lap_started = self._now()

    def lap(self, examples: int) -> float:
        """Ends a lap, and returns its seconds."""
        now = self._now()
        seconds, self._lap_started = now - self._lap_started, now
        self._laps += 1
        self.timing.all_examples += examples
        self.timing.all_seconds = now - self._started
        if self._laps > self.warm_up_laps:
            self.timing.examples += examples
            self.timing.seconds += seconds
        return seconds

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        began = self._now()
        try:
            yield
        finally:
            self._lap_started += self._now() - began
