"""The entities that a sentence's tags mark, and their scores as CoNLL's evaluation counts them."""

import collections
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

OUTSIDE = "O"
_PREFIXED = re.compile(r"(?P<letter>[BIESLUMW])(?:[-_](?P<kind>.+))?", re.IGNORECASE)
_SUFFIXED = re.compile(r"(?P<kind>.+)[-_](?P<letter>[BIESM])")
# The letters of BILOU, BMES and BMEWO, as IOBES has them.
_ALIASES = {"L": "E", "U": "S", "M": "I", "W": "S"}


class Entity(NamedTuple):
    """The words from `first` up to, but without, `end`."""

    kind: str
    first: int
    end: int


def split(tag: str) -> tuple[str, str]:
    """Its letter and its kind. A bare kind, such as PER, is inside one."""
    if tag.upper() == OUTSIDE:
        return OUTSIDE, ""
    if not (found := _PREFIXED.fullmatch(tag) or _SUFFIXED.fullmatch(tag)):
        return "I", tag
    letter = found["letter"].upper()
    return _ALIASES.get(letter, letter), found["kind"] or ""


def has_letter(tag: str) -> bool:
    """Whether it is O, or says where in an entity its word is, as B-PER and PER-B do."""
    return split(tag)[1] != tag


def entities(tags: Sequence[str]) -> list[Entity]:
    """In IOB1, IOB2, IOBES, BILOU or BMES. An I that continues nothing begins an entity."""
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
    """Entities by kind: those that are there, those that were found, and those that are both."""

    present: collections.Counter[str] = field(default_factory=collections.Counter)
    found: collections.Counter[str] = field(default_factory=collections.Counter)
    correct: collections.Counter[str] = field(default_factory=collections.Counter)
    words: int = 0
    correct_words: int = 0

    @classmethod
    def of(cls, sentences: Iterable[tuple[Sequence[str], Sequence[str]]]) -> "Counts":
        """Given each sentence's true tags, and those that were predicted."""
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
        return self.correct_words / max(self.words, 1)

    def report(self) -> str:
        """In the layout of conlleval."""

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
