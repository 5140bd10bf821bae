"""The figures that a section returns, and the table in which the runner shows them."""

import os
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path


@dataclass(frozen=True)
class Figure:
    """One measured quantity, and the target for its median, if it has one.

    Attributes:
        name: What was measured, with its unit.
        rounds: The value in each round.
        at_least: The target, if a higher value is better.
        under: The target, if a lower value is better.
        form: The format specification with which the values are shown.
    """

    name: str
    rounds: Sequence[float]
    at_least: float | None = None
    under: float | None = None
    form: str = ".2f"

    @property
    def is_met(self) -> bool:
        """Whether the median meets the target. It is true for a figure without a target."""
        median = statistics.median(self.rounds)
        is_high_enough = self.at_least is None or median >= self.at_least
        return is_high_enough and (self.under is None or median < self.under)

    def row(self) -> str:
        """Returns the figure as a row of a Markdown table."""
        value = format(statistics.median(self.rounds), self.form)
        if len(self.rounds) > 1:
            value += f" ({min(self.rounds):{self.form}} to {max(self.rounds):{self.form}})"
        bounds = {"at least": self.at_least, "under": self.under}
        target = ", ".join(f"{word} {x:g}" for word, x in bounds.items() if x is not None)
        return f"| {self.name} | {value} | {target}{'' if self.is_met else ', **missed**'} |"


def single(
    name: str,
    value: float,
    at_least: float | None = None,
    under: float | None = None,
    form: str = ".3g",
) -> Figure:
    """Returns a `Figure` for a value that is measured only once."""
    return Figure(name, [float(value)], at_least, under, form)


def ratios(above: Sequence[float], below: Sequence[float], factor: float = 1.0) -> list[float]:
    """Returns `factor * above / below` for each round."""
    return [factor * a / b for a, b in zip(above, below, strict=True)]


def by_name(rounds: Sequence[Mapping[str, float]]) -> dict[str, list[float]]:
    """Turns a dictionary of values for each round into a list of values for each name."""
    return {name: [values[name] for values in rounds] for name in rounds[0]}


def table(figures: Sequence[Figure]) -> str:
    """Returns the figures as a Markdown table, followed by a verdict if any has a target."""
    lines = ["| Figure | Median (lowest to highest) | Target |", "|---|---|---|"]
    lines += [figure.row() for figure in figures]
    if met := [x.is_met for x in figures if (x.at_least, x.under) != (None, None)]:
        counted = f"Targets met: {sum(met)} of {len(met)}."
        lines += ["", "Every target is met." if all(met) else counted]
    return "\n".join(lines)


def machine() -> str:
    """Returns a line that names this machine's cores, processor and version of TensorFlow."""
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = names[0] if names else "an unknown processor"
    try:
        from harness.host import hardware

        cores, version = hardware.usable_cores(), metadata.version("tensorflow")
    except ImportError:  # The GPU sections need neither.
        cores, version = len(os.sched_getaffinity(0)), "is not installed"
    return f"{cores} cores of {processor}; TensorFlow {version}"
