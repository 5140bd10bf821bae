"""An estimate, not a measurement, of how a job would scale over a ring of ranks."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Ring:
    """No overlap with computing, no latency and no slow rank; every link has the same rate."""

    micro_batch_seconds: float
    gradient_bytes: float
    bytes_per_second: float

    def all_reduce_seconds(self, ranks: int) -> float:
        return 2 * (ranks - 1) / ranks * self.gradient_bytes / self.bytes_per_second

    def efficiency(self, ranks: int, accumulation: int) -> float:
        computing = accumulation * self.micro_batch_seconds
        return computing / (computing + self.all_reduce_seconds(ranks))

    def accumulation_above(self, efficiency: float, ranks: int) -> int:
        computing = self.all_reduce_seconds(ranks) * efficiency / (1 - efficiency)
        return math.floor(computing / self.micro_batch_seconds) + 1
