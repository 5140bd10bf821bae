"""Rows that a spreadsheet or a stray quote made, and that are no examples."""

import re
from collections.abc import Sequence
from typing import NamedTuple

SPREADSHEET_ERROR = re.compile(r"#(N/A|VALUE!|REF!|DIV/0!|NAME\?|NUM!|NULL!|SPILL!|ERROR!)")
_NUMBER = re.compile(r"[-+]?[\d.,]*\d[\d.,]*%?")


class Row(NamedTuple):
    """The cells of one row, and the line that it begins on."""

    line: int
    cells: Sequence[str]


def first_merged(rows: Sequence[Row], delimiter: str) -> Row | None:
    """A row whose quoted cell spans lines that each read as a row of their own.

    They do if, on the side where other cells lie, each line has a value that its column has in
    other rows.
    """
    spanning = [row for row in rows if any("\n" in cell for cell in row.cells)]
    plain = (
        [row.cells for row in rows if not any("\n" in cell for cell in row.cells)]
        if spanning
        else []
    )
    known = [set(map(_kind, column)) for column in zip(*plain, strict=False)]
    for row in spanning:
        place = next(n for n, cell in enumerate(row.cells) if "\n" in cell)
        lines = [
            line.split(delimiter) for line in delimiter.join(row.cells).split("\n") if line.strip()
        ]
        if len(lines) < 2 or any(len(cells) < len(row.cells) for cells in lines):
            continue
        for column, values in enumerate(known[: len(row.cells)]):
            at = column if column < place else column - len(row.cells)
            values = (values | {_kind(row.cells[column])}) - {""}
            if column != place and all(_kind(cells[at]) in values for cells in lines):
                return row
    return None


def _kind(cell: str) -> str:
    """All numbers count as one value."""
    return "0" if _NUMBER.fullmatch(cell := cell.strip()) else cell.casefold()
