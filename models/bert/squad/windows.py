"""Tokenizes a SQuAD question, and splits its context into overlapping windows."""

import functools
import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from harness.data.formats import example
from harness.models.bert.squad.questions import Context, Question
from harness.models.bert.text import Text

FIRST_ID = 10**9
_SHUFFLE_SEED = 12345


@dataclass(frozen=True)
class Windowing:
    """The flags that control how a long context is split into overlapping windows of tokens."""

    max_seq_length: int
    doc_stride: int
    max_query_length: int


@dataclass(frozen=True)
class Reading:
    """A tokenized question (`query`) and context (`tokens`), and the context's windows."""

    question: Question
    query: list[int]
    tokens: list[int]
    # For each context token, the index of the word that it belongs to.
    word_of: list[int]
    windows: list[range]

    def offset(self, window: range) -> int:
        """Returns what to add to a context token's index to get its position in the model's input.

        That input is [CLS], the question, [SEP], and then the context tokens in the range `window`.
        """
        return len(self.query) + 2 - window.start

    def best_window(self, token: int) -> range:
        """Returns the window in which the context token with the index `token` is most central.

        As in BERT's code, that is the range in which the token is farthest from the nearer edge.
        """
        holding = (window for window in self.windows if token in window)
        return max(holding, key=lambda x: min(token - x[0], x[-1] - token) + 0.01 * len(x))


class Reader:
    """Tokenizes SQuAD questions, and converts their context windows to model inputs and records."""

    def __init__(self, text: Text, windowing: Windowing) -> None:
        self.text, self._windowing = text, windowing
        self._tokenized = functools.lru_cache(maxsize=1 << 15)(self._tokenize)

    def read(self, question: Question) -> Reading:
        """Tokenizes a question and its context, and splits the context into windows."""
        sizes = self._windowing
        query = self.text.tokenizer.encode([question.text])[0][: sizes.max_query_length]
        tokens, word_of = self._tokenized(question.context)
        room = sizes.max_seq_length - len(query) - 3
        windows = []
        for start in range(0, len(tokens), min(room, sizes.doc_stride)):
            windows.append(range(start, min(start + room, len(tokens))))
            if windows[-1].stop == len(tokens):
                break
        return Reading(question, query, tokens, word_of, windows)

    def inputs(self, reading: Reading, window: range) -> dict[str, list[int]]:
        """Returns the padded `input_ids`, `input_mask` and `segment_ids` for one context window.

        `reading` is the tokenized question and context, and `window` is a range of context tokens.
        """
        segments = (reading.query, reading.tokens[window.start : window.stop])
        return self.text.inputs(segments, self._windowing.max_seq_length)

    def records(self, questions: Sequence[Question], for_training: bool) -> Iterator[bytes]:
        """Yields a serialized `tf.train.Example` for each window of each question.

        With `for_training`, the questions are shuffled and the records have the answer's position.
        """
        ordered, ids = list(questions), itertools.count(FIRST_ID)
        if for_training:
            random.Random(_SHUFFLE_SEED).shuffle(ordered)
        for reading in map(self.read, ordered):
            answer = self._answer(reading) if for_training else None
            for window in reading.windows:
                features = {"unique_ids": [next(ids)], **self.inputs(reading, window)}
                if for_training:
                    # A window without the whole answer is trained to point at [CLS].
                    is_whole = answer and answer[0] in window and answer[-1] in window
                    ends = (
                        [x + reading.offset(window) for x in answer or ()] if is_whole else [0, 0]
                    )
                    features.update(
                        start_positions=ends[:1],
                        end_positions=ends[1:],
                        is_impossible=[int(not reading.question.answers)],
                    )
                yield example.encode(features, {})

    def _tokenize(self, context: Context) -> tuple[list[int], list[int]]:
        pieces = self.text.tokenizer.encode(context.words)
        word_of = [number for number, word in enumerate(pieces) for _ in word]
        return list(itertools.chain.from_iterable(pieces)), word_of

    def _answer(self, reading: Reading) -> tuple[int, int] | None:
        """Returns the indices of the context tokens at which the reference answer begins and ends.

        `reading` is the tokenized question and context. The result is None if the question has no
        answer. The answer may be part of a word, as 1895 is in "(1895-1943)".
        """
        span, answers = reading.question.span, reading.question.answers
        inside = [
            n for n, word in enumerate(reading.word_of) if span and span[0] <= word <= span[1]
        ]
        if not (inside and answers):
            return None
        wanted = self.text.tokenizer.encode(answers[:1])[0]
        for first in inside[: max(0, len(inside) - len(wanted) + 1)]:
            if wanted and reading.tokens[first : first + len(wanted)] == wanted:
                return first, first + len(wanted) - 1
        return inside[0], inside[-1]
