"""Extracts named entities from tag sequences, and scores them as the CoNLL evaluation does."""

import collections
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

OUTSIDE = "O"
_PREFIXED = re.compile(r"(?P<letter>[BIESLUMW])(?:[-_](?P<kind>.+))?", re.IGNORECASE)
_SUFFIXED = re.compile(r"(?P<kind>.+)[-_](?P<letter>[BIESM])")
# Maps the letters of BILOU, BMES and BMEWO to those of IOBES.
_ALIASES = {"L": "E", "U": "S", "M": "I", "W": "S"}


class Entity(NamedTuple):
    """A named entity of type `kind`, covering the words from index `first` up to but not `end`."""

    kind: str
    first: int
    end: int


def split(tag: str) -> tuple[str, str]:
    """Splits a tag into its IOBES letter and entity type: B-PER gives ("B", "PER").

    A tag without a letter, such as PER, gets the letter I.
    """
    if tag.upper() == OUTSIDE:
        return OUTSIDE, ""
    if not (found := _PREFIXED.fullmatch(tag) or _SUFFIXED.fullmatch(tag)):
        return "I", tag
    letter = found["letter"].upper()
    return _ALIASES.get(letter, letter), found["kind"] or ""


def has_letter(tag: str) -> bool:
    """Returns whether `tag` is O, or marks a place in an entity with a letter such as B or I.

    So it is true for B-PER, PER-B and B, and false for a bare PER.
    """
    return split(tag)[1] != tag


def entities(tags: Sequence[str]) -> list[Entity]:
    """Returns the entities that a sentence's IOB1, IOB2, IOBES, BILOU or BMES tags mark.

    An I tag that does not continue an entity begins a new one.
    """
    found: list[Entity] = []
    is_open = False
    for place, (letter, kind) in enumerate(map(split, tags)):
        if is_open and letter in "IE" and kind == found[-1].kind:
            found[-1] = found[-1]._replace(end=place + 1)
        elif letter != OUTSIDE:
            found.append(Entity(kind, place, place + 1))
        is_open = letter in "BI"
    return found


@dataclass
class Counts:
    """Counts of true (`present`), predicted (`found`) and `correct` entities, by entity type."""

    present: collections.Counter[str] = field(default_factory=collections.Counter)
    found: collections.Counter[str] = field(default_factory=collections.Counter)
    correct: collections.Counter[str] = field(default_factory=collections.Counter)
    words: int = 0
    correct_words: int = 0

    @classmethod
    def of(cls, sentences: Iterable[tuple[Sequence[str], Sequence[str]]]) -> "Counts":
        """Counts the entities in (true tags, predicted tags) pairs, one pair per sentence."""
        counts = cls()
        for true, predicted in sentences:
            present, found = set(entities(true)), set(entities(predicted))
            counts.present.update(x.kind for x in present)
            counts.found.update(x.kind for x in found)
            counts.correct.update(x.kind for x in present & found)
            counts.words += len(true)
            counts.correct_words += sum(map(str.__eq__, true, predicted))
        return counts

    def scores(self, kind: str | None = None) -> dict[str, float]:
        """Returns precision, recall and F1 for the entity type `kind`, or over all types."""
        present, found, correct = (
            x.total() if kind is None else x[kind] for x in (self.present, self.found, self.correct)
        )
        return {
            "precision": correct / max(found, 1),
            "recall": correct / max(present, 1),
            "f1": 2 * correct / max(present + found, 1),
        }

    @property
    def accuracy(self) -> float:
        """The fraction of words whose predicted tag is correct."""
        return self.correct_words / max(self.words, 1)

    def report(self) -> str:
        """Returns the scores as text, in the format of the `conlleval` script."""

        def row(kind: str | None) -> str:
            precision, recall, f1 = (f"{100 * x:6.2f}" for x in self.scores(kind).values())
            return f"precision: {precision}%; recall: {recall}%; FB1: {f1}"

        kinds = sorted(self.present | self.found)
        lines = [
            f"processed {self.words} tokens with {self.present.total()} phrases; "
            f"found: {self.found.total()} phrases; correct: {self.correct.total()}.",
            f"accuracy: {100 * self.accuracy:6.2f}%; {row(None)}",
            *(f"{kind:>17}: {row(kind)}  {self.found[kind]}" for kind in kinds),
        ]
        return "".join(f"{line}\n" for line in lines)
