"""A report as a table for people."""

import sys
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from harness.logs.text import plain
from harness.report import bottleneck, formatting
from harness.report.contents import Report

# Output that is not for a terminal is never folded.
_UNLIMITED_WIDTH = 1 << 16


def console() -> Console:
    width = None if sys.stdout.isatty() else _UNLIMITED_WIDTH
    return Console(width=width, markup=False, emoji=False, highlight=False)


def table(headings: Sequence[str]) -> Table:
    """Its first column holds labels, and the others figures."""
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for place, heading in enumerate(headings):
        made.add_column(Text(heading), justify="right" if place else "left", overflow="fold")
    return made


def show(report: Report) -> None:
    names, out = [plain(run.name) for run in report.runs], console()
    figures = table(["", *names])
    for title, rows in [*formatting.sections(report), formatting.flags(report)]:
        if rows:
            figures.add_row(Text(title, "bold"))
        for label, cells in rows.items():
            figures.add_row(*map(Text, (f"  {label}", *cells)))
    out.print(figures, "")
    for name, run in zip(names, report.runs, strict=True):
        for line in (bottleneck.sentence(run), *run.notes):
            out.print(f"{name}: {line}", soft_wrap=True)
    for change in report.changes:
        out.print(formatting.verdict(change, report.max_slowdown or 0), soft_wrap=True)
