"""How much of this process's cores other programs take."""

import os
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import psutil

from harness.host import hardware

# Less than this share slows a job too little to mention.
BUSY = 0.25


@dataclass(frozen=True)
class Usage:
    """Seconds of processor time: of each core that this process may use, and of the process."""

    cores: Mapping[int, float]
    own: float
    moment: float

    @classmethod
    def now(cls) -> "Usage":
        times = psutil.cpu_times(percpu=True)
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(times))
        # A hypervisor's other guests count too.
        kinds = ("user", "nice", "system", "steal")
        busy = {
            n: sum(getattr(x, k, 0) for k in kinds) for n, x in enumerate(times) if n in allowed
        }
        return cls(busy, time.process_time(), time.monotonic())

    def since(self, start: "Usage") -> "Usage":
        cores = {n: x - start.cores.get(n, x) for n, x in self.cores.items()}
        return Usage(cores, self.own - start.own, self.moment - start.moment)


def share_of_others(usages: Collection[Usage]) -> float:
    """Given what each of a job's processes on one host saw over the same time."""
    cores = {core: seconds for usage in usages for core, seconds in usage.cores.items()}
    if not cores:
        return 0.0
    others = (sum(cores.values()) - sum(x.own for x in usages)) / max(x.moment for x in usages)
    # Under a quota, the cores that the job cannot use anyway are free for others.
    usable = min(len(cores), hardware.core_quota() or len(cores))
    return min(max((others - (len(cores) - usable)) / usable, 0.0), 1.0)
