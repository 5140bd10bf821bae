"""Finds the words and the tags among the columns of a CoNLL file that has no header.

The word usually comes first and the tag last. Some corpora number their words or put the tag first.
Reading the usual columns of those would train a useless model, without any error.
"""

import collections
import itertools
import re
from collections.abc import Sequence

from harness.data.formats.tables import SPREADSHEET_ERROR, Row, Table
from harness.errors import InputError
from harness.models.bert.tag.entities import OUTSIDE, has_letter, split

_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")
# CoNLL-U's ids for a multiword token (1-2) and for an empty node (1.1). Neither row is a word.
_NO_WORD = re.compile(r"\d+[-.]\d+")


def usual_width(rows: Sequence[Row]) -> int:
    """Returns the most common number of columns among the rows that are not blank."""
    widths = collections.Counter(len(row.cells) for row in rows if row.cells)
    return max(widths, key=widths.__getitem__, default=0)


def numbered(flag_value: str | None) -> int | None:
    """Converts a flag's 1-based column number to an index. Returns None if it is not a number."""
    found = re.fullmatch(r"[1-9]\d{0,3}", flag_value or "")
    return int(found[0]) - 1 if found else None


def without_header(
    table: Table, rows: list[Row], word: int | None, tag: int | None
) -> tuple[int, int | None, list[Row]]:
    """Infers which columns of a CoNLL file without a header hold the words and the tags.

    Returns the word column's index, the tag column's index or None, and the rows that are words or
    sentence breaks. Raises `InputError` if a column that the user did not choose is ambiguous.

    Args:
        table: The file, for error messages.
        rows: Its lines, split into cells.
        word: The index of the word column if the user chose it, or else None.
        tag: The same for the tag column.
    """
    is_numbered = 0 not in (word, tag) and (words := _numbered_words(rows)) is not None
    rows = words if is_numbered and words else rows
    width = usual_width(rows)
    whole = [row for row in rows if len(row.cells) == width]
    if max(word or 0, tag or 0) >= width > 0:
        raise table.error(
            whole[0].line,
            f"the file has only {width} column(s), but --text_columns or --label_column is a "
            f"higher number. Pass numbers from 1 to {width}.",
        )
    if width < 2 or (word is not None and tag is not None):
        return word or 0, tag, rows
    values = [set(column) for column in zip(*(row.cells for row in whole), strict=True)]
    free = [n for n in range(is_numbered, width) if n not in (word, tag)]
    # One line is too little to go by: its word may be "I" or "O".
    tagged = [n for n in free if all(map(has_letter, values[n])) and (n or len(whole) > 1)]
    with_entities = [n for n in tagged if any(split(x)[0] != OUTSIDE for x in values[n])]

    def doubt(cause: str) -> InputError:
        return table.error(
            whole[0].line,
            f"cannot tell which columns hold the words and the tags: {cause}. Pass their numbers, "
            "counted from 1, as --text_columns and --label_column.",
        )

    if tag is None and len(free) > (word is None):
        tag = free[-1]
        if is_numbered and len(free) > 1 + (word is None):
            if len(with_entities or tagged) != 1:
                raise doubt("the words are numbered, and several columns could be their tags")
            (tag,) = with_entities or tagged
        elif with_entities and tag not in tagged:
            if len(free) > 2:
                raise doubt(f"column {with_entities[0] + 1} looks like tags, and the last does not")
            tag = with_entities[0]
    if word is None:
        if not (left := [n for n in free if n != tag]):
            raise doubt("no column is left for the words")
        word = left[0]
        if len(whole) > 1 and all(map(_NUMBER.fullmatch, values[word])):
            raise doubt(f"column {word + 1} holds only numbers, so it may not be the words")
        # Words are more varied than their tags, their lemmas or the names of their documents.
        for other in (n for n in free if n not in tagged):
            is_text = not all(map(_NUMBER.fullmatch, values[other]))
            if is_text and len(values[other]) > len(values[word]):
                raise doubt(f"column {other + 1} looks more like words than column {word + 1} does")
    return word, tag, rows


def _numbered_words(rows: Sequence[Row]) -> list[Row] | None:
    """Returns a CoNLL file's `rows` if their first column numbers the words, or else None.

    Comments and CoNLL-U's rows for multiword tokens and empty nodes are left out. Blank rows, which
    separate sentences, are kept, and one is inserted wherever the numbering restarts without one.
    """
    found: list[Row] = []
    for row in rows:
        first = row.cells[0] if row.cells else ""
        is_comment = first.startswith("#") and not SPREADSHEET_ERROR.fullmatch(first)
        if is_comment or _NO_WORD.fullmatch(first):
            continue
        if row.cells and not (first.isdecimal() and len(first) < 10 and len(row.cells) > 1):
            return None
        found.append(row)
    parted, steps = found[:1], 0
    for before, row in itertools.pairwise(found):
        if before.cells and row.cells:
            if int(row.cells[0]) == int(before.cells[0]) + 1:
                steps += 1
            elif int(row.cells[0]) <= 1 and len(row.cells) > 2:
                parted.append(Row(row.line, []))
            else:
                return None
        parted.append(row)
    # A first column of 0/1 tags would restart more often than it counts up.
    is_pair_of_word_and_tag = all(has_letter(x.cells[1]) for x in found if x.cells)
    return parted if steps > len(parted) - len(found) and not is_pair_of_word_and_tag else None
