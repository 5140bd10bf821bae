"""Collects the set of tags from training data, and checks a file's tags against a model's."""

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
    """Returns the distinct tags in the training `sentences`: O first, and then by entity type.

    Likely mistakes raise `InputError`, such as numeric tags, two spellings of a tag, or only one
    tag.
    """
    first: dict[str, tuple[str, str]] = {}
    for sentence in sentences:
        for tag in sentence.tags:
            known, place = first.setdefault(tag.casefold(), (tag, sentence.place))
            if known != tag:
                raise InputError(
                    f"{sentence.place}: the tag {tag!r} is spelt {known!r} in the sentence on "
                    f"{place.rpartition(', ')[2]}. Use one spelling throughout the file."
                )
            if tag.isdecimal() or len(first) > MAX_TAGS:
                raise InputError(
                    f"{sentence.place}: the tag {tag[:40]!r} is a number, or there are over "
                    f"{MAX_TAGS:,} different tags. If tags are numbered, list their names in "
                    "--labels. A word outside any entity is tagged with the letter O, not a zero."
                )
    if len(first) < 2:
        raise InputError(
            "the training data has only one tag, and a tagger needs at least two. Add sentences "
            "with entities to --train_file, or check --label_column."
        )
    kinds = {split(tag)[1] for tag, _ in first.values() if has_letter(tag)}
    for tag, place in first.values():
        if not has_letter(tag) and (found := _LETTERED.fullmatch(tag)) and found[1] in kinds:
            raise InputError(
                f"{place}: the first letter of the tag {tag[:40]!r} belongs to no known scheme, "
                "so its entities cannot be scored. Convert the tags to IOB, IOBES, BILOU or BMES."
            )
    return sorted((tag for tag, _ in first.values()), key=lambda x: (x != OUTSIDE, *split(x)[::-1]))


def named(
    sentences: Sequence[Sentence], tags: Sequence[str], must_be_known: bool
) -> list[Sentence]:
    """Returns copies of `sentences` whose tags are spelt as in `tags`, the model's list of tags.

    Case is ignored, and a numeric tag is an index into `tags`. An unknown tag raises `InputError`
    if `must_be_known`, if it is a number, or if the distinct unknown tags outnumber `tags`.
    Otherwise it is kept, with a warning.
    """
    names = {str(number): tag for number, tag in enumerate(tags)} | {x.casefold(): x for x in tags}
    unknown = {t: x.place for x in reversed(sentences) for t in x.tags if t.casefold() not in names}
    for tag, place in unknown.items():
        if must_be_known or tag.isdecimal() or len(unknown) > len(tags):
            raise InputError(
                f"{place}: the tag {tag[:40]!r} is not one of {', '.join(tags[:20])}. Correct the "
                "tag, or train in a new --output_dir with all tags listed in --labels."
            )
        log.warning(
            "%s: the model has no tag %r, so every entity with that tag counts as missed.",
            place,
            tag,
        )
    return [x._replace(tags=[names.get(t.casefold(), t) for t in x.tags]) for x in sentences]


def require_tags(sentences: Iterable[Sentence]) -> None:
    """Raises `InputError` if a sentence has no tags, which training and evaluation need."""
    if bare := next((x for x in sentences if not x.tags), None):
        raise InputError(
            f"{bare.place}: the sentence has no tags, which training and evaluation need. Give "
            "each word a tag."
        )
