"""Adds up each rank's time on input, all-reduce, saving and evaluation, and logs the totals.

They go into the DLLogger file as TIMING records.
"""

import collections
import socket
from typing import Any

from harness.host import load
from harness.logs.clock import Clock, latency_figures
from harness.logs.style import Lap
from harness.training import peak
from harness.training.train_op import Cost
from harness.training.workers import Worker

# A record is logged after 16, 32, 64, ... updates of a launch, and then after every 1,024. So a run
# that is killed has one that covers most of its length.
_FIRST_RECORD, _UPDATES_BETWEEN_RECORDS = 16, 1024
_LATENCIES_KEPT = 10_000
# Measuring the peak FLOP rate pauses training briefly. The best reading counts, since other work on
# the host can only lower one.
_SECONDS_BEFORE_PEAK, _SECONDS_BETWEEN_PEAKS = 1.0, 120.0


class TimeBreakdown:
    """Measures and logs the time spent on input, all-reduce, saving and evaluation, and FLOPs.

    Call `add` and `record_if_due` after each weight update, and `record` at the end. Every rank
    must make the same calls, because the ranks communicate.

    Args:
        clock: Times the updates and the pauses between them.
        worker: This rank. Its reporter writes the results to the log, as TIMING records.
        is_benchmark: Whether to measure the device's peak FLOPs per second, to compare training
            with, even if training has run for less than a second.
        gradient_bytes: The size of the gradients in one all-reduce, which is only logged.
    """

    def __init__(
        self, clock: Clock, worker: Worker, is_benchmark: bool, gradient_bytes: int
    ) -> None:
        self._clock, self._worker, self._gradient_bytes = clock, worker, gradient_bytes
        self._peak_is_due = 0.0 if is_benchmark else _SECONDS_BEFORE_PEAK
        self._peak = self._all_reduce = self._flops = 0.0
        self._step = 0
        self._usage: load.Usage | None = None
        self._latencies: collections.deque[float] = collections.deque(maxlen=_LATENCIES_KEPT)

    def add(self, step: int, lap: Lap, costs: list[Cost]) -> None:
        """Adds one weight update to the totals, unless it is among the first, untimed ones.

        Args:
            step: The global step after the update.
            lap: The update's duration, and whether the untimed warm-up is over.
            costs: The all-reduce time and FLOPs of each of its micro-batches.
        """
        self._step = step
        self._usage = self._usage or load.Usage.now()
        if lap.is_warm:
            self._latencies.append(lap.seconds)
            self._all_reduce += sum(float(cost.all_reduce_seconds) for cost in costs)
            self._flops += sum(float(cost.flops) for cost in costs)

    def record_if_due(self) -> None:
        """Logs where the time has gone after 16, 32, 64, ... updates, and after every 1,024.

        Every rank must call it after each update. At other counts it does nothing.
        """
        laps = self._clock.laps
        if laps % _UPDATES_BETWEEN_RECORDS == 0 or (
            laps >= _FIRST_RECORD and laps.bit_count() == 1
        ):
            self.record()

    def record(self) -> None:
        """Logs a TIMING record, which says where the ranks' time has gone in the updates so far.

        Every rank must call it. It does nothing if there have only been the untimed warm-up
        updates.
        """
        if self._latencies:
            with self._clock.paused():
                self._worker.reporter.timed("train", self._clock.timing, self._figures())

    def _figures(self) -> dict[str, Any]:
        clock, worker, gather = self._clock, self._worker, self._worker.cluster.gather
        own = [clock.timing.seconds, clock.timing.input_wait, self._all_reduce, self._flops]
        seconds, input_wait, all_reduce, flops = zip(*gather(own), strict=True)
        if any(flops) and seconds[0] >= self._peak_is_due:
            # All ranks measure at the same time, as they train, since they may share cores.
            rate = peak.flops_per_second(worker.session_config, worker.compute_options.precision)
            self._peak = max(self._peak, sum(gather(rate)))
            self._peak_is_due = seconds[0] + _SECONDS_BETWEEN_PEAKS
        return {
            "step": self._step,
            "updates": clock.laps - clock.warm_up_laps,
            "warm_up_updates": clock.warm_up_laps,
            "latency_ms": latency_figures(self._latencies),
            "input_wait": input_wait,
            "all_reduce": all_reduce,
            "saving": clock.pauses["saving"],
            "evaluation": clock.pauses["evaluation"],
            "flops": sum(flops) or None,
            "peak_flops_per_second": self._peak or None,
            "gradient_bytes": self._gradient_bytes,
            "other_work": self._other_work(),
        }

    def _other_work(self) -> float | None:
        """Returns the fraction of the cores that other programs used during training.

        Of several hosts, the busiest counts. Every rank must call it. It returns None during the
        first second of training, since the kernel counts CPU time only in hundredths of a second.
        """
        assert self._usage is not None
        usage, hosts = load.Usage.now().since(self._usage), collections.defaultdict(list)
        message = [socket.gethostname(), list(usage.cores.items()), usage.own, usage.moment]
        for host, cores, own, moment in self._worker.cluster.gather(message):
            hosts[host].append(load.Usage(dict(cores), own, moment))
        return max(map(load.share_of_others, hosts.values())) if usage.moment >= 1 else None
