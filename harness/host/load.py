"""Measures how much other programs use the CPU cores that this job runs on."""

import os
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import psutil

from harness.host import hardware

# The machine counts as busy when other programs take at least this fraction of the cores.
BUSY = 0.25


@dataclass(frozen=True)
class Usage:
    """CPU time counters, either at one moment (`now`) or over an interval (`since`).

    Attributes:
        cores: For each core that this process may use, the seconds it was busy with any program.
        own: The CPU seconds that this process used.
        moment: The monotonic clock's reading, or the length of the interval, in seconds.
    """

    cores: Mapping[int, float]
    own: float
    moment: float

    @classmethod
    def now(cls) -> "Usage":
        """Returns the current CPU time counters of this process and of the cores it may use."""
        times = psutil.cpu_times(percpu=True)
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(times))
        # "steal" is the time that a hypervisor gave to other virtual machines.
        kinds = ("user", "nice", "system", "steal")
        busy = {
            n: sum(getattr(x, k, 0) for k in kinds) for n, x in enumerate(times) if n in allowed
        }
        return cls(busy, time.process_time(), time.monotonic())

    def since(self, start: "Usage") -> "Usage":
        """Returns a `Usage` of the CPU time between the earlier reading `start` and this one."""
        cores = {n: x - start.cores.get(n, x) for n, x in self.cores.items()}
        return Usage(cores, self.own - start.own, self.moment - start.moment)


def share_of_others(usages: Collection[Usage]) -> float:
    """Returns the fraction, from 0 to 1, of a job's cores that other programs used.

    Args:
        usages: The CPU usage that each of the job's processes on one host measured, over the same
            interval.
    """
    cores = {core: seconds for usage in usages for core, seconds in usage.cores.items()}
    if not cores:
        return 0.0
    others = (sum(cores.values()) - sum(x.own for x in usages)) / max(x.moment for x in usages)
    # Under a quota, the cores that the job cannot use anyway are free for others.
    usable = min(len(cores), hardware.core_quota() or len(cores))
    return min(max((others - (len(cores) - usable)) / usable, 0.0), 1.0)
