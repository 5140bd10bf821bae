"""Splits a long sentence into overlapping model inputs, of which exactly one tags each word."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from harness.models.bert.text import Text


class Window(NamedTuple):
    """One model input cut from a sentence, and the words whose tags are taken from it."""

    inputs: dict[str, list[int]]
    # Those words' indices in the sentence, and the input position of each one's first token.
    words: range
    positions: list[int]
    # The first token's position for every word in the input, including words that a neighboring
    # window tags.
    all_positions: dict[int, int]


def windows(words: Sequence[str], text: Text, length: int) -> Iterator[Window]:
    """Yields a `Window` for each model input of `length` tokens that a sentence's `words` need.

    `text` is the vocabulary and tokenizer. A sentence that fits gives one window. Otherwise
    consecutive windows overlap by about half, and each word is tagged in only one of them, where it
    has more context.
    """
    vocabulary, room = text.tokenizer.vocabulary, length - 2
    unknown = vocabulary.get("[UNK]", vocabulary.get("<unk>", 0))
    # A word is tagged by its first token, so it needs at least one. A very long word is truncated.
    pieces = [(ids or [unknown])[:room] for ids in text.tokenizer.encode(words)]
    starts = [0, *itertools.accumulate(map(len, pieces))]
    first = answered = 0
    while answered < len(words):
        end = bisect.bisect_right(starts, starts[first] + room) - 1
        following = bisect.bisect_left(starts, (starts[first] + starts[end] + 1) // 2)
        # The next window must include the first word that does not fit in this one.
        if end < len(words):
            following = max(following, bisect.bisect_left(starts, starts[end + 1] - room))
        own = range(
            answered, end if end == len(words) else max(answered, (following + end + 1) // 2)
        )
        positions = {word: 1 + starts[word] - starts[first] for word in range(first, end)}
        if own:
            inputs = text.inputs([list(itertools.chain(*pieces[first:end]))], length)
            yield Window(inputs, own, [positions[word] for word in own], positions)
        first, answered = following, own.stop
