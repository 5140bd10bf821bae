"""Generates docs/reference/flags.md, the table of every program's flags."""

import collections
import html
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from harness.cli.flagset import FlagSet
from harness.registry import PROGRAMS, TRAINING_PROGRAMS, program_flags
from harness.training import run_flags

PATH = Path(__file__).parents[1] / "docs/reference/flags.md"
_INTRODUCTION = """# Flags

`python -m tools` writes this page from the code. Every program also takes `--flagfile` and
`--help`; [The runner](runner.md#command-lines-and-flagfiles) has the syntax. A switch `--x` is
turned off by `--nox`.
"""


class _Row(NamedTuple):
    names: str
    default: str
    meaning: str


def text() -> str:
    """Returns the page as Markdown."""
    run_flags.define(common := FlagSet())
    shared = list(_rows(common))
    sections = [_INTRODUCTION, _section("Every training program", "", shared)]
    for program in PROGRAMS:
        trains = program in TRAINING_PROGRAMS
        rows = [row for row in _rows(program_flags(program)) if not (trains and row in shared)]
        note = (
            " It also takes the shared flags. Any of those listed here differs from above." * trains
        )
        if rows:
            sections.append(_section(f"harness.{program}", f"{PROGRAMS[program]}.{note}\n\n", rows))
    return "\n".join(sections)


def _rows(flag_set: FlagSet) -> Iterator[_Row]:
    """Yields the table's rows. Flags with the same default and help text share a row."""
    values = flag_set.values
    names: dict[tuple[str, str], list[str]] = collections.defaultdict(list)
    for members in values.flags_by_module_dict().values():
        for flag in members:
            default = "" if flag.default in (None, "") else f"`{flag.default}`"
            names[default, flag.help] += [f"`--{x}`" for x in values if values[x] is flag]
    for (default, meaning), alike in names.items():
        yield _Row(", ".join(alike), default, html.escape(meaning, quote=False))


def _section(title: str, introduction: str, rows: Iterable[_Row]) -> str:
    cells = ([cell.replace("|", r"\|") for cell in row] for row in rows)
    table = "".join(f"| {' | '.join(row)} |\n" for row in cells)
    return f"## {title}\n\n{introduction}| Flag | Default | Meaning |\n|---|---|---|\n{table}"
