"""What a section of the benchmark reports: figures by round, and their targets."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from benchmarks import common


@dataclass(frozen=True)
class Figure:
    name: str
    rounds: Sequence[float]
    at_least: float | None = None
    under: float | None = None
    digits: int = 2

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)

    def row(self) -> str:
        """As a line of a Markdown table."""
        target, is_met = "", True
        if self.at_least is not None:
            target, is_met = f"at least {self.at_least:g}", self.median >= self.at_least
        if self.under is not None:
            target, is_met = f"under {self.under:g}", self.median < self.under
        single = f"{self.median:.{self.digits}f}"
        value = common.spread(self.rounds, self.digits) if len(self.rounds) > 1 else single
        return f"| {self.name} | {value} | {target}{'' if is_met else ', **missed**'} |"


def table(figures: Sequence[Figure]) -> str:
    head = ["| Figure | Median (lowest to highest) | Target |", "|---|---|---|"]
    return "\n".join([*head, *(figure.row() for figure in figures)])


def ratios(above: Sequence[float], below: Sequence[float], factor: float = 1.0) -> list[float]:
    """Round by round."""
    return [factor * a / b for a, b in zip(above, below, strict=True)]


def report_rounds(one_round: Callable[[int], dict[str, float]], rounds: int) -> None:
    """For a benchmark of its own, whose every round gives all of its figures."""
    results = [one_round(number) for number in range(rounds)]
    found = [Figure(name, [result[name] for result in results]) for name in results[0]]
    print(f"{table(found)}\n\n{common.machine()}")
