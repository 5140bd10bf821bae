"""Cuts a sentence into inputs of the model's length. Each word is tagged in exactly one of them."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from harness.models.bert.text import Text


class Window(NamedTuple):
    """One input, and the words that it answers for."""

    inputs: dict[str, list[int]]
    # Their numbers in the sentence, and the position of each one's first token in the input.
    words: range
    positions: list[int]
    # The same for all the words in it, which its neighbours may answer for.
    all_positions: dict[int, int]


def windows(words: Sequence[str], text: Text, length: int) -> Iterator[Window]:
    """They overlap by half, and meet where a word has about as much around it in either."""
    vocabulary, room = text.tokenizer.vocabulary, length - 2
    unknown = vocabulary.get("[UNK]", vocabulary.get("<unk>", 0))
    # A word is tagged by its first token, so it must have one, and may lose its last ones.
    pieces = [(ids or [unknown])[:room] for ids in text.tokenizer.encode(words)]
    starts = [0, *itertools.accumulate(map(len, pieces))]
    first = answered = 0
    while answered < len(words):
        end = bisect.bisect_right(starts, starts[first] + room) - 1
        following = bisect.bisect_left(starts, (starts[first] + starts[end] + 1) // 2)
        # The next one must reach the word that this one does not.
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
