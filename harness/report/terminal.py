"""Prints a report as a table in the terminal."""

import sys
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from harness.logs.text import plain
from harness.report import bottleneck, formatting
from harness.report.contents import Report

# Output to a file or a pipe is never wrapped.
_UNLIMITED_WIDTH = 1 << 16


def console() -> Console:
    """Returns a Rich console for standard output that prints text as it is, without markup."""
    width = None if sys.stdout.isatty() else _UNLIMITED_WIDTH
    return Console(width=width, markup=False, emoji=False, highlight=False)


def table(headings: Sequence[str]) -> Table:
    """Returns an empty table with these headings: a column of labels, then columns of figures."""
    columns = (
        Column(Text(heading), justify="right" if place else "left", overflow="fold")
        for place, heading in enumerate(headings)
    )
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def show(report: Report) -> None:
    """Prints the report's table, each run's bottleneck, and any comparison with the baseline."""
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
