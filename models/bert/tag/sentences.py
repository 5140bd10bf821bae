"""Reads tagged sentences from CoNLL files and JSON lines."""

import csv
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from harness.data.formats import tables
from harness.data.formats.json_nodes import encodable
from harness.data.formats.tables import SPREADSHEET_ERROR, Row
from harness.errors import InputError
from harness.models.bert.tag import columns
from harness.models.bert.tag.entities import OUTSIDE, split
from harness.models.bert.tokenization import word_spans
from harness.storage import files

_WORD_NAMES = ("tokens", "words", "token", "word", "form")
_TAG_NAMES = ("tags", "ner_tags", "labels", "tag", "ner_tag", "label", "ner")
_SENTENCE_NUMBER = re.compile(r"sent(ence)?[ _-]?(#|id|idx|no|number)?", re.IGNORECASE)
_SPAN_NAMES = ("entities", "spans", "labels", "label")
# "# O" is the word "#", with its tag.
_COMMENT = re.compile(r"-DOCSTART-|###+\s*\S+$|#+ ?\w[\w.-]* ?= ")
_QUOTED = re.compile(r'"((?:[^"]|"")+)"')


class Sentence(NamedTuple):
    """A sentence's words and their tags. `tags` is empty if the sentence is untagged."""

    words: Sequence[str]
    tags: Sequence[str]
    # The flag, file and line, for messages.
    place: str


@dataclass(frozen=True)
class TaggedFile:
    """A CoNLL or JSON Lines file of words and their tags, from which `sentences` reads.

    Attributes:
        table: The file.
        words_name: The column or JSON key of the words: a name, or a number from 1. If None, it is
            inferred.
        tags_name: The same for the tags.
    """

    table: tables.Table
    words_name: str | None = None
    tags_name: str | None = None

    def sentences(self) -> list[Sentence]:
        """Reads and validates the file, and returns its sentences."""
        is_json = Path(self.table.path).suffix.lower() in tables.JSON_SUFFIXES
        found = [x for x in (self._from_json() if is_json else self._from_columns()) if x.words]
        if not found:
            raise InputError(
                f"{self.table.flag}: {self.table.path} holds no sentences. Pass a CoNLL file with "
                "one word per line, or a .jsonl file with one sentence per line."
            )
        return found

    def _sentence(self, words: Sequence[str], tags: Sequence[str], line: int) -> Sentence:
        place = f"{self.table.flag}: {self.table.path}, line {line}"
        return Sentence(words, [_usual_spelling(tag) for tag in tags], place)

    def _from_columns(self) -> Iterator[Sentence]:
        word, tag, number, rows = self._columns(self._without_comments(list(self._rows())))
        width = columns.usual_width(rows)
        current: list[Row] = []
        for row in [*rows, Row(0, [])]:
            if row.cells:
                self._require_whole(row, width, [word] if tag is None else [word, tag])
            if current and (not row.cells or _is_renumbered(row, current[0], number)):
                tags = [x.cells[tag] for x in current] if tag is not None and width > 1 else []
                yield self._sentence([x.cells[word] for x in current], tags, current[0].line)
                current = []
            current += [row] * bool(row.cells)

    def _without_comments(self, rows: list[tuple[Row, bool]]) -> list[Row]:
        """Returns the rows of a CoNLL file that are not comments.

        `rows` pairs each row with whether it looks like a comment. Such a row, for example `### O`,
        is still kept as a word if it has the usual number of columns and ends in one of the file's
        tags.
        """
        plain = [row for row, is_doubtful in rows if not is_doubtful]
        width, endings = columns.usual_width(plain), {x.cells[-1] for x in plain if x.cells}

        def is_word(cells: Sequence[str]) -> bool:
            has_tag = cells[-1] in endings if width > 1 else not cells[0].strip("#")
            return len(cells) == width and has_tag and cells[0].startswith("#")

        return [row for row, is_doubtful in rows if not is_doubtful or is_word(row.cells)]

    def _rows(self) -> Iterator[tuple[Row, bool]]:
        """Yields a `Row` of cells for each line of the file, and whether it looks like a comment.

        A blank line has no cells.
        """
        lines = list(files.read_lines(self.table.path, self.table.flag))
        delimiter = self._delimiter(lines)
        for number, line in enumerate(lines, 1):
            if delimiter in (",", ";"):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            else:
                parts = (
                    line.split("\t")
                    if delimiter and "\t" in line.strip()
                    else re.split("[ \t]+", line.strip(" \t"))
                )
                cells = [
                    x[1].replace('""', '"') if (x := _QUOTED.fullmatch(part)) else part
                    for part in parts
                ]
            cells = [cell.strip() for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            yield Row(number, cells), bool(_COMMENT.match(line.strip()))

    def _delimiter(self, lines: Sequence[str]) -> str | None:
        """Returns the delimiter that most lines contain, or None to split at any whitespace."""
        filled = [line.strip() for line in itertools.islice(filter(str.strip, lines), 1000)]
        is_table = Path(self.table.path).suffix.lower() in (".csv", ".tsv")
        counts = {x: sum(x in line for line in filled) for x in ("\t,;" if is_table else "\t")}
        best = max(counts, key=counts.__getitem__)
        return best if 2 * counts[best] > len(filled) else None

    def _columns(self, rows: list[Row]) -> tuple[int, int | None, int | None, list[Row]]:
        """Finds the columns of a CoNLL file's `rows`, from the user's choice, a header or the data.

        Returns the indices of the word, tag and sentence number columns, and the rows without the
        header. The second and third index are None if the file has no such column.
        """
        given_word, given_tag = map(columns.numbered, (self.words_name, self.tags_name))
        words_name = self.words_name if given_word is None else None
        tags_name = self.tags_name if given_tag is None else None
        for place, row in enumerate(rows[: tables.MAX_LINES_ABOVE_HEADER + 1]):
            word = _find(row.cells, words_name, _WORD_NAMES)
            tag = _find(row.cells, tags_name, _TAG_NAMES)
            if word is not None and (tag is not None or words_name):
                word = word if given_word is None else given_word
                tag = tag if given_tag is None else given_tag
                named = (n for n, cell in enumerate(row.cells) if _SENTENCE_NUMBER.fullmatch(cell))
                number = next(named, None)
                # Concatenated files repeat their header.
                below = [x if x.cells != row.cells else Row(x.line, []) for x in rows[place + 1 :]]
                # If sentences are numbered, a blank row does not separate them.
                return word, tag, number, [x for x in below if x.cells or number is None]
        if name := words_name or tags_name:
            raise self.table.error(
                1,
                f"no header has a column named {name!r}. Add a header line, or pass the column's "
                "number in --text_columns or --label_column.",
            )
        word, tag, rows = columns.without_header(self.table, rows, given_word, given_tag)
        return word, tag, None, rows

    def _require_whole(self, row: Row, width: int, needed: Sequence[int]) -> None:
        if len(row.cells) != width or max(needed) >= width or not all(row.cells[x] for x in needed):
            raise self.table.error(
                row.line,
                f"the line has {sum(map(bool, row.cells))} column(s), but most lines have "
                f"{width}. Put one word and its tag on each line, with a blank line between "
                "sentences.",
            )
        if errors := [row.cells[x] for x in needed if SPREADSHEET_ERROR.fullmatch(row.cells[x])]:
            raise self.table.error(
                row.line, f"{errors[0]} is a spreadsheet's error. Restore the cell's real value."
            )

    def _from_json(self) -> Iterator[Sentence]:
        for line, content in self.table.objects():
            words = _value(content, self.words_name, (*_WORD_NAMES, "text"))
            if isinstance(words, str):
                spans = _value(content, self.tags_name, _SPAN_NAMES)
                yield self._sentence(*self._from_spans(encodable(words), spans, line), line)
                continue
            tags = _value(content, self.tags_name, _TAG_NAMES)
            tags = [] if tags is None else tags
            if not (_is_flat(words) and _is_flat(tags)):
                raise self.table.error(
                    line,
                    '"tokens" and "tags" must be lists of strings or numbers. Correct this line, '
                    "or name other keys with --text_columns and --label_column.",
                )
            if tags and len(tags) != len(words):
                counts = f"{len(words)} word(s) and {len(tags)} tag(s)"
                raise self.table.error(
                    line, f"the sentence has {counts}. Give each word exactly one tag."
                )
            words, tags = ([encodable(str(x)).strip() for x in values] for values in (words, tags))
            yield self._sentence(words, tags, line)

    def _from_spans(self, text: str, spans: Any, line: int) -> tuple[list[str], list[str]]:
        places = word_spans(text)
        tags = [OUTSIDE] * len(places) if spans is not None else []
        for span in spans if isinstance(spans, list) else filter(None, [spans]):
            parts = (
                [span.get(x) for x in ("start", "end", "label")] if isinstance(span, dict) else span
            )
            if not (isinstance(parts, list) and list(map(type, parts)) == [int, int, str]):
                raise self.table.error(
                    line,
                    "an entity is not [start, end, label]. Write each as two character offsets "
                    'and a type, such as [0, 4, "LOC"].',
                )
            start, end, kind = parts
            inside = [n for n, (first, last) in enumerate(places) if first < end and start < last]
            whole = text[places[inside[0]][0] : places[inside[-1]][1]] if inside else None
            if (
                whole != text[start:end].strip()
                or end > len(text)
                or any(tags[n] != OUTSIDE for n in inside)
            ):
                raise self.table.error(
                    line,
                    f"the entity {text[start:end][:40]!r} at characters {start} to {end} cuts a "
                    "word, or overlaps another entity. Correct its start and end offsets.",
                )
            for n in inside:
                tags[n] = f"{'B' if n == inside[0] else 'I'}-{kind.strip()}"
        return [text[first:last] for first, last in places], tags


def _is_renumbered(row: Row, first: Row, column: int | None) -> bool:
    """Returns whether `row` begins a new sentence, judging by its sentence number.

    `first` is the first row of the current sentence, and `column` is the index of the sentence
    number column, or None if there is none. An empty cell continues the sentence.
    """
    return column is not None and row.cells[column] not in ("", first.cells[column])


def _usual_spelling(tag: str) -> str:
    """Returns `tag` with its prefix letter in upper case and a hyphen after it: b_per gives B-per.

    The tag o becomes O, and a tag without such a prefix is unchanged.
    """
    if re.match(r"[bieslu](?:[-_].|$)", tag, re.IGNORECASE):
        return tag[0].upper() + (f"-{tag[2:]}" if tag[1:] else "")
    return OUTSIDE if split(tag)[0] == OUTSIDE else tag


def _find(cells: Sequence[str], given: str | None, usual: Sequence[str]) -> int | None:
    places = (tables.find_columns(cells, [name]) for name in ([given] if given else usual))
    return next((found[0] for found in places if found), None)


def _value(content: Mapping[str, Any], given: str | None, usual: Sequence[str]) -> Any:
    place = _find(list(content), given, usual)
    return None if place is None else list(content.values())[place]


def _is_flat(values: Any) -> bool:
    return isinstance(values, list) and all(isinstance(x, str | int | float) for x in values)
