"""The result of a verification, from which the terminal's lines, the JSON and the page are made."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


class Verdict(enum.Enum):
    """Whether the new side gives the old numbers. Only a match exits with 0."""

    MATCH = "match"
    DIFFERENT = "different"
    INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True)
class Plot:
    """A chart on the page.

    Attributes:
        title: What it shows.
        axis: The label of the horizontal axis.
        curves: The (x, y) points of each curve, by its name in the legend.
        remark: Shown after the title, such as the unit.
        is_logarithmic: Whether the vertical axis is.
    """

    title: str
    axis: str
    curves: Mapping[str, Sequence[tuple[float, float]]]
    remark: str = ""
    is_logarithmic: bool = False


@dataclass(frozen=True)
class Table:
    """A table on the page. All of its cells are plain text.

    Attributes:
        title: What it lists.
        columns: The headings of the columns. The first column names the row.
        rows: The cells of each row.
        failed: The indices of the rows to mark as failed.
        remark: A sentence that explains the columns.
    """

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    failed: frozenset[int] = frozenset()
    remark: str = ""


@dataclass(frozen=True)
class Outcome:
    """What a verification found. All of its text is plain, and may quote the user's own.

    Attributes:
        kind: "job" or "models".
        subject: What was verified, such as a script's name.
        verdict: The result.
        summary: One sentence that follows the verdict, and gives its reason.
        findings: Sentences about each difference, the most important first.
        figures: The main figures, as short texts by their labels.
        notes: Sentences about what was changed for the comparison, or left out of it.
        plots: The page's charts.
        tables: The page's tables.
        details: Further entries for the JSON file, with the figures as numbers.
    """

    kind: str
    subject: str
    verdict: Verdict
    summary: str
    findings: Sequence[str] = ()
    figures: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[str] = ()
    plots: Sequence[Plot] = ()
    tables: Sequence[Table] = ()
    details: Mapping[str, Any] = field(default_factory=dict)
