"""Reads named columns of TSV, CSV and JSON Lines files."""

import csv
import itertools
import json
import logging
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.data.formats import table_slips
from harness.data.formats.json_nodes import encodable
from harness.data.formats.table_slips import Row
from harness.errors import InputError
from harness.storage import files

log = logging.getLogger(__name__)

# A title, or a spreadsheet's notes, may stand above the header.
MAX_LINES_ABOVE_HEADER = 20
_DELIMITERS = {".tsv": "\t,;", ".txt": "\t,;", ".csv": ",;\t|"}
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_WHOLLY_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


def is_table(path: str) -> bool:
    return Path(path).suffix.lower() in (*_DELIMITERS, *JSON_SUFFIXES)


def find_columns(cells: Sequence[str], names: Sequence[str]) -> list[int] | None:
    """Where a header has each name. Case and outer spaces count only between two alike."""
    exact, loose = [cell.strip() for cell in cells], [cell.strip().casefold() for cell in cells]
    if not all(name.casefold() in loose for name in names):
        return None
    return [exact.index(x) if x in exact else loose.index(x.casefold()) for x in names]


@dataclass(frozen=True)
class Table:
    """A TSV, CSV or JSON Lines file, and the flag that named it."""

    path: str
    flag: str
    # For prediction, where the results are joined to the rows by their order.
    keeps_empty_rows: bool = False

    def error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.flag}: {self.path}, line {line}: {problem}")

    def split(self, delimiter: str = "\t") -> Iterator[Row]:
        """Every line that holds anything, with no regard for quotes."""
        for number, line in enumerate(files.read_lines(self.path, self.flag), 1):
            if line.replace(delimiter, "").strip():
                yield Row(number, line.split(delimiter))

    def has(self, names: Sequence[str]) -> bool:
        if self._is_json:
            return any(find_columns(list(x), names) for _, x in itertools.islice(self.objects(), 1))
        return self._header(names) is not None

    def columns(self) -> list[str]:
        """The names in the first line of a TSV or CSV file."""
        first = next(self.split(), Row(1, []))
        line = "\t".join(first.cells).replace("\0", "")
        delimiters = _DELIMITERS[Path(self.path).suffix.lower()]
        splits = (next(csv.reader([line], delimiter=x, skipinitialspace=True)) for x in delimiters)
        names = [name.strip() for name in max(splits, key=len) if name.strip()]
        if not any(re.search(r"[^\d\s.,eE+-]", name) for name in names):
            raise self.error(first.line, "this is not a header. Add a line that names the columns.")
        return names

    def select(self, names: Sequence[str], lists: Collection[str] = ()) -> Iterator[Row]:
        """The cells of those columns, in that order. In `lists`, a JSON list comes as its JSON."""
        rows = self._select_json(names, lists) if self._is_json else self._select_delimited(names)
        for row in rows:
            for name, cell in zip(names, row.cells, strict=True):
                if table_slips.SPREADSHEET_ERROR.fullmatch(cell.strip()):
                    raise self.error(
                        row.line,
                        f"{name!r} is the error {cell.strip()}. Fill or remove the row.",
                    )
            yield row

    @property
    def _is_json(self) -> bool:
        return Path(self.path).suffix.lower() in JSON_SUFFIXES

    def objects(self) -> Iterator[tuple[int, dict[str, object]]]:
        for number, line in enumerate(files.read_lines(self.path, self.flag), 1):
            if line.lstrip().startswith("[") or line.strip() == "{":
                raise self.error(number, "this is not JSON Lines. Write one object a line.")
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
                        f"{name!r} is missing, or is not text or a number. The line has "
                        f"{_some(keys)}. Correct it, or name another column.",
                    )
                cells.append(encodable(value) if isinstance(value, str) else json.dumps(value))
            yield Row(number, cells)

    def _header(self, names: Sequence[str]) -> tuple[str, Row] | None:
        """The delimiter, and the first row that has all the names."""
        top = itertools.islice(files.read_lines(self.path, self.flag), MAX_LINES_ABOVE_HEADER + 1)
        csv.field_size_limit(files.MAX_LINE_CHARACTERS)
        for number, line in enumerate(top, 1):
            for delimiter in _DELIMITERS[Path(self.path).suffix.lower()]:
                plain = line.replace("\0", "")
                cells = next(csv.reader([plain], delimiter=delimiter, skipinitialspace=True), [])
                if find_columns(cells, names):
                    return delimiter, Row(number, cells)
        return None

    def _select_delimited(self, names: Sequence[str]) -> Iterator[Row]:
        found = self._header(names)
        if found is None:
            first = next(self.split(), Row(1, ["nothing"]))
            raise self.error(
                first.line,
                f"no header names the column(s) {_some(names)}. The file starts with "
                f"{_some(first.cells)}. Name its columns, or add a header.",
            )
        delimiter, header = found
        places = find_columns(header.cells, names) or []
        for place in places:
            if header.cells.count(header.cells[place]) > 1:
                raise self.error(
                    header.line, f"{header.cells[place]!r} names two columns. Keep one."
                )
        if any(row.line < header.line for row in itertools.islice(self.split(delimiter), 1)):
            log.info("%s: the header is line %d of %s.", self.flag, header.line, self.path)
        rows = list(self._body(delimiter, header))
        if merged := table_slips.first_merged(rows, delimiter):
            raise self.error(
                merged.line,
                "a quote opens here and takes in lines that look like rows. Close or double it; if "
                "they are one text, use .jsonl.",
            )
        if self.keeps_empty_rows:
            rows = list(self._with_empty_rows(rows, delimiter, header))
        for row in rows:
            if problem := _misfit(row, header, max(places)):
                raise self.error(row.line, problem)
            if not self._repeats_header(row, header):
                yield Row(row.line, [row.cells[place] for place in places])

    def _repeats_header(self, row: Row, header: Row) -> bool:
        """Joined files repeat their header. With one column, that is as likely to be an example."""
        cells, names = ([x.strip() for x in side.cells if x.strip()] for side in (row, header))
        if len(names) < 2 or list(map(str.casefold, cells)) != list(map(str.casefold, names)):
            return False
        if cells != names:
            raise self.error(
                row.line,
                "this may be an example, or the header in other capitals. Remove it, or "
                "rename a column.",
            )
        log.info("%s: line %d of %s repeats the header.", self.flag, row.line, self.path)
        return True

    def _with_empty_rows(self, rows: list[Row], delimiter: str, header: Row) -> Iterator[Row]:
        """Puts back the rows of empty cells that lie above the last row that holds anything."""
        lines, width = list(files.read_lines(self.path, self.flag)), len(header.cells)
        following = header.line + 1
        for row in rows:
            for number in range(following, row.line):
                # A spreadsheet of one column writes an empty cell as a blank line.
                if width == 1 or delimiter in lines[number - 1]:
                    yield Row(number, [""] * width)
            yield row
            following = row.line + 1 + sum(cell.count("\n") for cell in row.cells)

    def _body(self, delimiter: str, header: Row) -> Iterator[Row]:
        """Most TSV files have no quoting, and a text there may open a quote that it never ends."""
        if delimiter != "\t":
            return self._parsed(delimiter, header)
        plain, width = [row for row in self.split() if row.line > header.line], len(header.cells)
        whole = {row.line for row in plain if len(row.cells) == width}
        starts = self._starts_if_quoted(header)
        if width == 1 and starts and len(starts) < len(plain):
            line = next(row.line for row in plain if row.line not in starts)
            raise self.error(line, "this may continue a quoted text, or not. Use .csv or .jsonl.")
        # A quoted row that spans several whole ones is rather two stray quotes.
        spans = itertools.pairwise([*starts, plain[-1].line + 1] if starts else [])
        is_quoted = starts and all(len(whole.intersection(range(*span))) < 2 for span in spans)
        if len(whole) < len(plain) and is_quoted:
            return self._parsed(delimiter, header)
        return (Row(row.line, list(map(_unquoted, row.cells))) for row in plain)

    def _starts_if_quoted(self, header: Row) -> list[int]:
        """The first line of each row, if the TSV can be read with quotes."""
        try:
            rows = [(row.line, len(row.cells)) for row in self._parsed("\t", header)]
        except InputError:
            return []
        is_even = all(width == len(header.cells) for _, width in rows)
        return [line for line, _ in rows] if is_even else []

    def _parsed(self, delimiter: str, header: Row) -> Iterator[Row]:
        lines = itertools.islice(files.read_lines(self.path, self.flag), header.line, None)
        plain = (line + "\n" for line in lines)
        reader = csv.reader(plain, delimiter=delimiter, strict=True, skipinitialspace=True)
        start = header.line + 1
        try:
            for cells in reader:
                # In a file of one column, that is how an empty text is written.
                if "".join(cells).strip() or (cells == [""] and len(header.cells) == 1):
                    yield Row(start, cells)
                start = header.line + reader.line_num + 1
        except csv.Error as error:
            raise self.error(
                start, f"the quotes do not match ({error}). Double each quote inside a quoted cell."
            ) from None


def _misfit(row: Row, header: Row, last_needed: int) -> str | None:
    named = max(place for place, cell in enumerate(header.cells) if cell.strip()) + 1
    counts = f"the row has {len(row.cells)} column(s), and the header has {named}."
    if len(row.cells) < max(named, last_needed + 1):
        return f"{counts} Add the missing one, or remove the row."
    if "".join(row.cells[len(header.cells) :]).strip():
        return f"{counts} Put quotes around a cell that holds the delimiter."
    return None


def _unquoted(cell: str) -> str:
    quoted = _WHOLLY_QUOTED.fullmatch(cell)
    return quoted[1].replace('""', '"') if quoted else cell


def _some(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:12])
