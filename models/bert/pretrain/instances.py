"""Creates BERT's pretraining examples, which are masked sentence pairs, from token ids."""

import functools
import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from harness.data.formats import example
from harness.models.bert.sentence_pieces import SentencePieces
from harness.models.bert.tokenization import Tokenizer

Sentence = list[int]
Document = list[Sentence]

_SPECIAL_TOKENS = 3
_TRIES_FOR_ANOTHER_DOCUMENT = 10


@dataclass(frozen=True)
class Sampling:
    """The flags that control how sentence pairs and masked tokens are sampled."""

    max_seq_length: int
    max_predictions_per_seq: int
    masked_lm_prob: float
    short_seq_prob: float
    dupe_factor: int
    do_whole_word_mask: bool


class InstanceMaker:
    """Makes BERT's pretraining examples from documents."""

    # Whether a negative pair is two swapped segments (ALBERT), not segments of two documents.
    _swaps = False

    def __init__(self, tokenizer: Tokenizer | SentencePieces, sampling: Sampling) -> None:
        self._sampling, vocabulary = sampling, tokenizer.vocabulary
        self._room = sampling.max_seq_length - _SPECIAL_TOKENS
        self._cls, self._sep, self._mask = (vocabulary[t] for t in ("[CLS]", "[SEP]", "[MASK]"))
        self._slots = sampling.max_predictions_per_seq
        self._all_ids = list(vocabulary.values())
        self._singles = [[position] for position in range(sampling.max_seq_length)]
        self._continuations = {
            number
            for token, number in vocabulary.items()
            if sampling.do_whole_word_mask and not tokenizer.starts_word(token)
        }

    def make(self, documents: list[Document], rng: random.Random) -> Iterator[list[bytes]]:
        """Yields a list of serialized examples for each document, `dupe_factor` times over.

        `documents` is first shuffled in place.
        """
        rng.shuffle(documents)
        for _ in range(self._sampling.dupe_factor):
            for number in range(len(documents)):
                yield [self._example(*pair, rng) for pair in self._pairs(documents, number, rng)]

    def _pairs(
        self, documents: list[Document], number: int, rng: random.Random
    ) -> Iterator[tuple[Sentence, Sentence, bool]]:
        document = documents[number]
        is_short = rng.random() < self._sampling.short_seq_prob
        target = rng.randint(2, self._room) if is_short else self._room
        start = 0
        while start < len(document):
            run = _run_of(document, start, target)
            split = rng.randint(1, len(run) - 1) if len(run) > 1 else 1
            first = _joined(run[:split])
            is_random = len(run) == 1 or rng.random() < 0.5
            if is_random and self._swaps and len(run) > 1:
                first, rest = _joined(run[split:]), run[:split]
                start += len(run)
            elif is_random:
                other = documents[_another(number, len(documents), rng)]
                rest = _run_of(other, rng.randint(0, len(other) - 1), target - len(first))
                start += split  # The sentences that were not used go into the next pair.
            else:
                rest = run[split:]
                start += len(run)
            yield *self._trimmed(first, _joined(rest), rng), is_random

    def _trimmed(
        self, first: Sentence, second: Sentence, rng: random.Random
    ) -> tuple[Sentence, Sentence]:
        """Drops tokens from a random end of the longer segment, until the pair fits."""
        uniform, first_start, second_start = rng.random, 0, 0
        first_length, second_length = len(first), len(second)
        for _ in range(first_length + second_length - self._room):
            if first_length > second_length:
                first_length -= 1
                first_start += uniform() < 0.5
            else:
                second_length -= 1
                second_start += uniform() < 0.5
        return (
            first[first_start : first_start + first_length],
            second[second_start : second_start + second_length],
        )

    def _example(
        self, first: Sentence, second: Sentence, is_random: bool, rng: random.Random
    ) -> bytes:
        ids = [self._cls, *first, self._sep, *second, self._sep]
        extras = self._extra_features(ids)
        answers = self._mask_tokens(ids, self._words(ids, len(first) + 1), rng)
        positions = sorted(answers)
        padding = [0] * (self._sampling.max_seq_length - len(ids))
        unused = [0] * (self._slots - len(positions))
        integers = {
            "input_ids": ids + padding,
            "masked_lm_positions": positions + unused,
            "masked_lm_ids": [answers[position] for position in positions] + unused,
        }
        for name, values in extras.items():
            integers[name] = values + padding
        layout = _layout(
            len(first), len(second), len(padding), len(positions), len(unused), is_random
        )
        return example.encode(integers, {}, beside=layout)

    def _extra_features(self, ids: list[int]) -> dict[str, list[int]]:
        return {}

    def _words(self, ids: list[int], separator: int) -> list[list[int]]:
        """Returns the groups of positions that are masked together: whole words, or single tokens.

        `ids` is [CLS] A [SEP] B [SEP], and `separator` is the index of the first [SEP]. The three
        special tokens are in no group.
        """
        if not self._continuations:
            return self._singles[1:separator] + self._singles[separator + 1 : len(ids) - 1]
        words: list[list[int]] = []
        for position in itertools.chain(range(1, separator), range(separator + 1, len(ids) - 1)):
            if words and ids[position] in self._continuations:
                words[-1].append(position)
            else:
                words.append([position])
        return words

    def _count_to_mask(self, ids: list[int]) -> int:
        wanted = max(1, round(len(ids) * self._sampling.masked_lm_prob))
        return min(wanted, self._sampling.max_predictions_per_seq)

    def _mask_tokens(
        self, ids: list[int], words: list[list[int]], rng: random.Random
    ) -> dict[int, int]:
        """Masks random tokens of `ids` in place, and returns their original ids by position.

        `words` are the groups of positions that are masked together, and are shuffled in place. As
        in BERT, a chosen token becomes [MASK] 80% of the time, and otherwise stays or becomes
        random.
        """
        shuffle(words, rng)
        missing = self._count_to_mask(ids)
        answers: dict[int, int] = {}
        for word in words:
            if not missing:
                break
            if len(word) <= missing:
                for position in word:
                    answers[position] = token = ids[position]
                    ids[position] = self._replacement(token, rng)
                    missing -= 1
        return answers

    def _replacement(self, token: int, rng: random.Random) -> int:
        if rng.random() < 0.8:
            return self._mask
        return (
            token if rng.random() < 0.5 else self._all_ids[rng.randint(0, len(self._all_ids) - 1)]
        )


def shuffle(items: list[Any], rng: random.Random) -> None:
    """Shuffles `items` in place exactly as `rng.shuffle` does, but faster.

    It uses the same random numbers, and avoids two Python function calls per item.
    """
    random_bits = rng.getrandbits
    for bits in range(len(items).bit_length(), 1, -1):
        # The indices whose number of candidates needs this many random bits.
        for last in range(min(len(items), 2**bits - 1) - 1, 2 ** (bits - 1) - 2, -1):
            while (other := random_bits(bits)) > last:
                pass
            items[last], items[other] = items[other], items[last]


@functools.lru_cache(maxsize=4096)
def _layout(first: int, second: int, padding: int, hidden: int, unused: int, label: bool) -> bytes:
    """Returns the serialized features of a pretraining example that do not depend on its token ids.

    They are `input_mask`, `segment_ids`, `masked_lm_weights` and `next_sentence_labels`. Many
    examples share them, so they are cached.

    Args:
        first: The number of tokens in the first segment, without special tokens.
        second: The same for the second segment.
        padding: The number of padding tokens.
        hidden: The number of masked tokens.
        unused: The number of masked-LM prediction slots that stay empty.
        label: The next-sentence label: True if the second segment does not follow the first.
    """
    integers = {
        "input_mask": [1] * (first + second + _SPECIAL_TOKENS) + [0] * padding,
        "segment_ids": [0] * (first + 2) + [1] * (second + 1) + [0] * padding,
        "next_sentence_labels": [int(label)],
    }
    return example.encode(integers, {"masked_lm_weights": [1] * hidden + [0] * unused})


def _run_of(document: Document, start: int, tokens: int) -> list[Sentence]:
    """Returns consecutive sentences of `document` from the index `start`, and at least one.

    It stops as soon as they hold `tokens` tokens or more, or at the end of the document.
    """
    stop = start
    while stop < len(document) and (stop == start or tokens > 0):
        tokens -= len(document[stop])
        stop += 1
    return document[start:stop]


def _joined(sentences: list[Sentence]) -> Sentence:
    return list(itertools.chain.from_iterable(sentences))


def _another(number: int, count: int, rng: random.Random) -> int:
    """Returns a random document index below `count` that differs from the index `number`.

    If ten tries find none, it returns `number`.
    """
    tries = (rng.randint(0, count - 1) for _ in range(_TRIES_FOR_ANOTHER_DOCUMENT))
    return next((other for other in tries if other != number), number)
