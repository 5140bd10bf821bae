"""Measures throughput and latency, leaving out warm-up steps, saving and evaluation."""

import collections
import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

PERCENTILES = (50, 90, 95, 99)


def percentiles(values: Sequence[float], levels: Sequence[int]) -> list[float]:
    """Returns the percentile of `values` at each of `levels`, which run from 0 to 100."""
    import numpy as np  # Every program imports this file, and many need no NumPy.

    return [float(value) for value in np.percentile(values, levels)]


def latency_figures(seconds: Iterable[float]) -> dict[str, float]:
    """Returns the "mean", "p50", "p90", "p95" and "p99", in ms, of latencies given in seconds."""
    times = [1000 * float(value) for value in seconds]
    levels = zip(PERCENTILES, percentiles(times, PERCENTILES), strict=True)
    return {"mean": sum(times) / len(times), **{f"p{level}": value for level, value in levels}}


@dataclass
class Timing:
    """The number of examples that training or inference processed, and the time that it took.

    `examples` and `seconds` leave out the warm-up steps and all pauses, and give the throughput.
    """

    examples: int = 0
    seconds: float = 0.0
    # The examples and seconds with warm-up, saving and evaluation included.
    all_examples: int = 0
    all_seconds: float = 0.0
    # The part of `seconds` spent waiting for data.
    input_wait: float = 0.0
    # The seconds of each timed batch. Training keeps none, so that its memory stays flat.
    latencies: list[float] = field(default_factory=list)

    @classmethod
    def side_by_side(cls, ranks: Sequence["Timing"]) -> "Timing":
        """Combines the timings in `ranks`, one for each parallel process, into one for the job.

        Examples are summed, and latencies are pooled. The times are those of the slowest rank.
        """
        slowest = max(ranks, key=lambda rank: rank.seconds)
        return cls(
            sum(rank.examples for rank in ranks),
            slowest.seconds,
            sum(rank.all_examples for rank in ranks),
            max(rank.all_seconds for rank in ranks),
            slowest.input_wait,
            [latency for rank in ranks for latency in rank.latencies],
        )

    @property
    def throughput(self) -> float | None:
        """Examples per second after the warm-up, or None if the run ended during it."""
        return self.examples / self.seconds if self.examples else None


class Clock:
    """A stopwatch that accumulates a `Timing`. One lap is a training step or an inference batch.

    The first `warm_up_laps` laps and all pauses count only towards `all_examples` and
    `all_seconds`, and not towards the throughput.

    `now` is the function that returns the current time in seconds.
    """

    def __init__(self, warm_up_laps: int, now: Callable[[], float] = time.perf_counter) -> None:
        self.warm_up_laps = warm_up_laps
        self._now = now
        self.start()

    def start(self) -> None:
        """Discards all measurements, and begins timing the first lap (training step or batch)."""
        self.timing = Timing()
        self.laps = 0
        # Seconds, by the reason for the pause.
        self.pauses: dict[str, float] = collections.defaultdict(float)
        self._started = self._lap_started = self._now()

    @property
    def is_warm(self) -> bool:
        """Whether the last timed step or batch came after the warm-up, and so counts for speed."""
        return self.laps > self.warm_up_laps

    def lap(self, examples: int, input_wait: float = 0.0) -> float:
        """Ends the timing of one training step or batch, begins the next, and returns its seconds.

        Args:
            examples: The number of examples that the step processed, which is added to `timing`.
            input_wait: The seconds of the step that were spent waiting for data.
        """
        now = self._now()
        seconds, self._lap_started = now - self._lap_started, now
        self.laps += 1
        self.timing.all_examples += examples
        self.timing.all_seconds = now - self._started
        if self.is_warm:
            self.timing.examples += examples
            self.timing.seconds += seconds
            self.timing.input_wait += input_wait
        return seconds

    @contextlib.contextmanager
    def paused(self, reason: str = "other") -> Iterator[None]:
        """A context manager whose time is left out of the current step's, and of the throughput.

        The time is added to `pauses[reason]` instead, where `reason` is a name such as "saving".
        """
        began = self._now()
        try:
            yield
        finally:
            seconds = self._now() - began
            self._lap_started += seconds
            self.pauses[reason] += seconds
