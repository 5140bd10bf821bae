"""Rows that a spreadsheet or a stray quote made, and that are no examples."""

import re
from collections.abc import Sequence
from typing import NamedTuple

SPREADSHEET_ERROR = re.compile(r"#(N/A|VALUE!|REF!|DIV/0!|NAME\?|NUM!|NULL!|SPILL!|ERROR!)")
_TOTAL = re.compile(r"(grand |sub-?)?totals?:?", re.IGNORECASE)
_CLOSING_FIGURE = re.compile(r"(sum|average|mean|count):?", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?[\d.,]*\d[\d.,]*%?")


class Row(NamedTuple):
    """The cells of one row, and the line that it begins on."""

    line: int
    cells: Sequence[str]


def is_total(row: Row, is_last: bool) -> bool:
    """Whether it has a word such as Total, and beside that only numbers."""
    word, *others = [cell.strip() for cell in row.cells if cell.strip()] or [""]
    has_word = _TOTAL.fullmatch(word) or (is_last and _CLOSING_FIGURE.fullmatch(word))
    return bool(has_word and len(row.cells) > 1 and all(map(_NUMBER.fullmatch, others)))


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
