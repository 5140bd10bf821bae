"""A row of a table, and the error values that a spreadsheet can leave in a cell."""

import re
from collections.abc import Sequence
from typing import NamedTuple

SPREADSHEET_ERROR = re.compile(r"#(N/A|VALUE!|REF!|DIV/0!|NAME\?|NUM!|NULL!|SPILL!|ERROR!)")


class Row(NamedTuple):
    """The cells of one row of a table, and the number of the line that the row begins on."""

    line: int
    cells: Sequence[str]
