"""Reads named columns of TSV, CSV and JSON Lines files.

The header is the first line that has the requested names, and it decides the delimiter. The lines
below it are parsed once, with the usual CSV quoting. The one exception is a TSV file in which every
line has the header's number of columns: each line is then a row, and a stray quote is plain text.
"""

import csv
import itertools
import json
import logging
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from harness.data.formats.json_nodes import encodable
from harness.errors import InputError
from harness.storage import files

log = logging.getLogger(__name__)

# A title, or a spreadsheet's notes, may stand above the header.
MAX_LINES_ABOVE_HEADER = 20
_DELIMITERS = {".tsv": "\t,;", ".txt": "\t,;", ".csv": ",;\t|"}
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_WHOLLY_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_QUOTED_LINES = re.compile(r'^"(?:[^"\n]|"")*\n(?:[^"]|"")*"$', re.MULTILINE)
SPREADSHEET_ERROR = re.compile(r"#(N/A|VALUE!|REF!|DIV/0!|NAME\?|NUM!|NULL!|SPILL!|ERROR!)")


class Row(NamedTuple):
    """The cells of one row of a table, and the number of the line that the row begins on."""

    line: int
    cells: Sequence[str]


def is_table(path: str) -> bool:
    """Returns whether the path's extension is that of a TSV, CSV, text or JSON Lines file."""
    return Path(path).suffix.lower() in (*_DELIMITERS, *JSON_SUFFIXES)


def find_columns(cells: Sequence[str], names: Sequence[str]) -> list[int] | None:
    """Returns the index of each of `names` among a header's cells, or None if any is absent.

    Surrounding spaces are ignored. So is case, but a cell that matches exactly is preferred.
    """
    exact, loose = [cell.strip() for cell in cells], [cell.strip().casefold() for cell in cells]
    if not all(name.casefold() in loose for name in names):
        return None
    return [exact.index(x) if x in exact else loose.index(x.casefold()) for x in names]


@dataclass(frozen=True)
class Table:
    """A TSV, CSV or JSON Lines file whose columns are read by name.

    Args:
        path: The file. Its extension decides the format.
        flag: The flag that named the file, for error messages.
        keeps_empty_rows: Whether to keep empty rows above the last filled one. Prediction needs
            that, because its results are matched to the rows by their order.
    """

    path: str
    flag: str
    keeps_empty_rows: bool = False

    def error(self, line: int, problem: str) -> InputError:
        """Returns an `InputError` that reports `problem` with the flag, the file and the line."""
        return InputError(f"{self.flag}: {self.path}, line {line}: {problem}")

    def split(self, delimiter: str = "\t") -> Iterator[Row]:
        """Yields each non-empty line, split at `delimiter`. Quotes are treated as plain text."""
        for number, line in enumerate(files.read_lines(self.path, self.flag), 1):
            if line.replace(delimiter, "").strip():
                yield Row(number, line.split(delimiter))

    def has(self, names: Sequence[str]) -> bool:
        """Returns whether the table has a column for each of `names`."""
        if self._is_json:
            return any(find_columns(list(x), names) for _, x in itertools.islice(self.objects(), 1))
        return self._header(names) is not None

    def columns(self) -> list[str]:
        """Returns the column names in the first non-empty line of a TSV or CSV file."""
        first = next(self.split(), Row(1, []))
        splits = (cells for _, cells in self._splits("\t".join(first.cells)))
        names = [name.strip() for name in max(splits, key=len) if name.strip()]
        if not any(re.search(r"[^\d\s.,eE+-]", name) for name in names):
            raise self.error(
                first.line,
                "this is not a header: it holds no column names. Add a first line that names the "
                "columns.",
            )
        return names

    def select(self, names: Sequence[str], lists: Collection[str] = ()) -> Iterator[Row]:
        """Yields each row, with the text of the cells in the columns `names`, in that order.

        In a JSON Lines file, only the columns in `lists` may hold a list, which is yielded as JSON
        text.
        """
        rows = self._select_json(names, lists) if self._is_json else self._select_delimited(names)
        for row in rows:
            for name, cell in zip(names, row.cells, strict=True):
                if SPREADSHEET_ERROR.fullmatch(cell.strip()):
                    raise self.error(
                        row.line,
                        f"{name!r} is the error {cell.strip()}, which a failed spreadsheet "
                        "formula leaves. Fill in the cell, or remove the row.",
                    )
            yield row

    @property
    def _is_json(self) -> bool:
        return Path(self.path).suffix.lower() in JSON_SUFFIXES

    def objects(self) -> Iterator[tuple[int, dict[str, object]]]:
        """Yields the line number and the object of each non-empty line of a JSON Lines file."""
        for number, line in enumerate(files.read_lines(self.path, self.flag), 1):
            if line.lstrip().startswith("[") or line.strip() == "{":
                raise self.error(
                    number,
                    "this is not JSON Lines. Write one complete JSON object on each line, with "
                    "no enclosing list.",
                )
            if line.strip():
                where = f"{self.flag}: {self.path}, line {number}"
                yield number, files.parse_json_object(line, where)

    def _select_json(self, names: Sequence[str], lists: Collection[str]) -> Iterator[Row]:
        for number, content in self.objects():
            keys, values = list(content), list(content.values())
            cells = []
            for name in names:
                place = find_columns(keys, [name])
                value = values[place[0]] if place else None
                is_nested = isinstance(value, dict if name in lists else dict | list)
                if value is None or value != value or is_nested:
                    raise self.error(
                        number,
                        f"{name!r} is missing, or is not text or a number. The line has the keys "
                        f"{_some(keys)}. Correct the line, or select another column.",
                    )
                cells.append(encodable(value) if isinstance(value, str) else json.dumps(value))
            yield Row(number, cells)

    def _splits(self, line: str) -> Iterator[tuple[str, list[str]]]:
        """Yields each delimiter that the file's extension allows, with `line` split at it.

        Callers use it to find out which delimiter the header has.
        """
        csv.field_size_limit(files.MAX_LINE_CHARACTERS)
        text = [line.replace("\0", "")]
        for delimiter in _DELIMITERS[Path(self.path).suffix.lower()]:
            yield delimiter, next(csv.reader(text, delimiter=delimiter, skipinitialspace=True), [])

    def _header(self, names: Sequence[str]) -> tuple[str, Row] | None:
        """Returns the delimiter and the header row, which is the first line with all of `names`.

        It returns None if none of the file's first 21 lines has those columns.
        """
        top = itertools.islice(files.read_lines(self.path, self.flag), MAX_LINES_ABOVE_HEADER + 1)
        for number, line in enumerate(top, 1):
            for delimiter, cells in self._splits(line):
                if find_columns(cells, names):
                    return delimiter, Row(number, cells)
        return None

    def _select_delimited(self, names: Sequence[str]) -> Iterator[Row]:
        first = next(self.split(), Row(1, []))
        if not (found := self._header(names)):
            raise self.error(
                first.line,
                f"no header names the column(s) {_some(names)}. The file starts with "
                f"{_some(first.cells) or 'nothing'}. Add a header line with those names, or "
                "select columns that the file has.",
            )
        delimiter, header = found
        places = find_columns(header.cells, names) or []
        for name in (header.cells[place] for place in places):
            if header.cells.count(name) > 1:
                raise self.error(header.line, f"{name!r} names two columns. Rename one of them.")
        if first.line < header.line:
            log.info("%s: the header is line %d of %s.", self.flag, header.line, self.path)
        for row in self._parse(delimiter, header):
            if not self._repeats_header(row, header):
                yield Row(row.line, [row.cells[place] for place in places])

    def _repeats_header(self, row: Row, header: Row) -> bool:
        """Returns whether a data row repeats the header, as happens when files are concatenated.

        The caller skips such a row. In a table of one column it is as likely to be an example, so
        the result is False. A row that differs from the header only in case raises `InputError`.
        """
        cells, names = ([x.strip() for x in each.cells if x.strip()] for each in (row, header))
        if len(names) < 2 or list(map(str.casefold, cells)) != list(map(str.casefold, names)):
            return False
        if cells != names:
            raise self.error(
                row.line,
                "this may be an example or a repeat of the header: it differs from the header "
                "only in upper and lower case. Remove the line, or rename a column to keep it.",
            )
        log.info("%s: line %d of %s repeats the header.", self.flag, row.line, self.path)
        return True

    def _parse(self, delimiter: str, header: Row) -> Iterator[Row]:
        """Yields the cells of each row below `header` in a CSV or TSV file, split at `delimiter`.

        It raises `InputError` for a row with too few or too many cells, and for quotes that are
        unmatched or ambiguous. Empty rows are skipped, unless `keeps_empty_rows` is set.
        """
        lines = list(files.read_lines(self.path, self.flag))[header.line :]
        width = max(place for place, cell in enumerate(header.cells) if cell.strip()) + 1
        why = _why_quotes_count(lines, header, width) if delimiter == "\t" else ""
        is_quoted = delimiter != "\t" or bool(why)
        reader = csv.reader(
            (f"{line}\n" for line in lines),
            delimiter=delimiter,
            quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
            skipinitialspace=is_quoted,
            strict=True,
        )
        # Empty rows are held back until a filled one follows, so that trailing ones are dropped.
        empty: list[Row] = []
        start, is_one_column = 0, len(header.cells) == 1
        try:
            for cells in reader:
                number, source = header.line + start + 1, lines[start : reader.line_num]
                start = reader.line_num
                # With one column, csv writes an empty text as "" and a spreadsheet as a blank line.
                if not ("".join(cells).strip() or (is_one_column and source == ['""'])):
                    if self.keeps_empty_rows and (is_one_column or len(cells) > 1):
                        empty.append(Row(number, [""] * width))
                    continue
                if source[1:] and _may_be_rows(source, delimiter, width):
                    raise self.error(
                        number,
                        f"a quote opens here and closes on line {header.line + start}, but these "
                        "lines could also be separate rows. If they are, remove the stray quote; "
                        f"if they are one text, save the table as .jsonl.{why}",
                    )
                if len(cells) < width or "".join(cells[len(header.cells) :]).strip():
                    raise self.error(
                        number,
                        f"the row has {len(cells)} column(s), but the header has {width}. Add any "
                        f"missing cell, and put quotes around a cell that contains {delimiter!r}.",
                    )
                yield from empty
                yield Row(number, cells if is_quoted else list(map(_unquoted, cells)))
                empty.clear()
        except csv.Error as error:
            raise self.error(
                header.line + start + 1,
                f"the quotes do not match ({error}). End each quoted cell with a quote, and write "
                f'a quote inside it as "".{why}',
            ) from None


def _why_quotes_count(lines: Sequence[str], header: Row, width: int) -> str:
    """Returns why a TSV file must be parsed with CSV quoting, or "" if each line is simply a row.

    Quoting is needed if a line has another number of columns than the header, or if a file of one
    column has a quoted text of several lines. The sentence is appended to error messages.

    Args:
        lines: The lines below the header.
        header: The header row.
        width: The number of columns up to the header's last named one.
    """
    for number, line in enumerate(lines, header.line + 1):
        if line.strip() and not width <= (count := line.count("\t") + 1) <= len(header.cells):
            return (
                f" Quotes are interpreted in this TSV file because line {number} has {count} "
                f"column(s) and the header has {width}, so check that line too."
            )
    if width == 1 and _QUOTED_LINES.search("\n".join(lines)):
        return " A TSV file of one column cannot hold a text of several lines."
    return ""


def _may_be_rows(lines: Sequence[str], delimiter: str, width: int) -> bool:
    """Returns whether the lines that one quoted cell spans could also be rows of `width` cells.

    Two stray quotes would otherwise merge all the rows between them without any error.
    """
    if delimiter == "\t":
        return sum(line.count("\t") + 1 >= width for line in lines if line.strip()) > 1
    # A delimiter before a space is punctuation, unless the row's own delimiters are written so.
    is_spaced = f'{delimiter} "' in lines[0] or f'"{delimiter} ' in lines[-1]
    separator = re.escape(delimiter) + ("" if is_spaced else "(?! )")
    rows = [re.split(separator, line) for line in lines if line.strip(f"{delimiter} ")]
    return all(len(cells) >= width > 1 and any(cells[1:]) for cells in rows)


def _unquoted(cell: str) -> str:
    quoted = _WHOLLY_QUOTED.fullmatch(cell)
    return quoted[1].replace('""', '"') if quoted else cell


def _some(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:12])
