"""The tags that a model tells apart, and the check of a file's tags against them."""

import logging
import re
from collections.abc import Iterable, Sequence

from harness.errors import InputError
from harness.models.bert.tag.entities import OUTSIDE, has_letter, split
from harness.models.bert.tag.sentences import Sentence

log = logging.getLogger(__name__)

MAX_TAGS = 1000
_LETTERED = re.compile(r"[A-Za-z]\d?[-_](.+)")


def found_in(sentences: Iterable[Sentence]) -> list[str]:
    """O comes first, and then each kind's tags."""
    first: dict[str, tuple[str, str]] = {}
    for sentence in sentences:
        for tag in sentence.tags:
            known, place = first.setdefault(tag.casefold(), (tag, sentence.place))
            if known != tag:
                raise InputError(
                    f"{sentence.place}: the tag {tag!r} is spelt {known!r} in the sentence on "
                    f"{place.rpartition(', ')[2]}. Use one spelling."
                )
            if tag.isdecimal() or len(first) > MAX_TAGS:
                raise InputError(
                    f"{sentence.place}: the tag {tag[:40]!r} is a number, or there are over "
                    f"{MAX_TAGS:,} tags. For numbers, list their names in --labels. Outside an "
                    "entity, the tag is the letter O."
                )
    if len(first) < 2:
        raise InputError("the training data has only one tag. Add sentences with entities.")
    kinds = {split(tag)[1] for tag, _ in first.values() if has_letter(tag)}
    for tag, place in first.values():
        if not has_letter(tag) and (found := _LETTERED.fullmatch(tag)) and found[1] in kinds:
            raise InputError(
                f"{place}: the first letter of the tag {tag[:40]!r} belongs to no known scheme, so "
                "its entities cannot be counted. Use IOB, IOBES, BILOU or BMES."
            )
    return sorted((tag for tag, _ in first.values()), key=lambda x: (x != OUTSIDE, *split(x)[::-1]))


def named(
    sentences: Sequence[Sentence], tags: Sequence[str], must_be_known: bool
) -> list[Sentence]:
    """With the tags' names in place of their numbers. An unknown tag can never be predicted."""
    names = {str(number): tag for number, tag in enumerate(tags)} | {x.casefold(): x for x in tags}
    unknown = {t: x.place for x in reversed(sentences) for t in x.tags if t.casefold() not in names}
    for tag, place in unknown.items():
        if must_be_known or tag.isdecimal() or len(unknown) > len(tags):
            raise InputError(
                f"{place}: the tag {tag[:40]!r} is not one of {', '.join(tags[:20])}. Correct it, "
                "or list all tags in --labels, with a new --output_dir."
            )
        log.warning("%s: the model has no tag %r, so it misses every such entity.", place, tag)
    return [x._replace(tags=[names.get(t.casefold(), t) for t in x.tags]) for x in sentences]


def require_tags(sentences: Iterable[Sentence]) -> None:
    if bare := next((x for x in sentences if not x.tags), None):
        raise InputError(f"{bare.place}: the sentence has no tags. Give each word one.")
