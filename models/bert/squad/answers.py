"""Converts SQuAD start and end logits into answers, quoted from the original context."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from harness.errors import InputError
from harness.models.bert.squad.windows import Reading
from harness.models.bert.text import Text
from harness.models.bert.tokenization import Tokenizer

# The null odds (the score of "no answer" minus the best answer's) if there is no other candidate.
_CERTAIN = 1e6


@dataclass(frozen=True)
class Decoding:
    """The flags that control how the best answer is chosen from start and end logits."""

    n_best_size: int = 20
    max_answer_length: int = 30
    version_2_with_negative: bool = False
    null_score_diff_threshold: float = 0.0


class Peaks(NamedTuple):
    """The highest start and end logits of one window, which is all that decoding needs.

    `starts` and `ends` hold (position, logit) pairs. `null` holds the two logits of [CLS], which
    stand for "no answer".
    """

    starts: list[Any]
    ends: list[Any]
    null: list[float]

    @classmethod
    def of(cls, start_logits: Any, end_logits: Any, count: int) -> "Peaks":
        """Returns the `Peaks` of one context window: its `count` highest start and end logits.

        Both arguments are 1-D arrays, with a logit for each position of the model's input.
        """

        def best(logits: Any) -> list[Any]:
            return [[int(n), float(logits[n])] for n in np.argsort(-logits, kind="stable")[:count]]

        return cls(
            best(start_logits), best(end_logits), [float(start_logits[0]), float(end_logits[0])]
        )


class Answer(NamedTuple):
    """The predicted answer to one SQuAD question.

    Attributes:
        text: The answer, or "" for no answer.
        candidates: The n-best answers, each with its text, probability and logits.
        null_odds: The score of "no answer" minus that of the best other answer. It is 0 in SQuAD
            1.1.
    """

    text: str
    candidates: list[dict[str, Any]]
    null_odds: float


class _Span(NamedTuple):
    """A candidate answer: a range of context tokens, with its start and end logits."""

    tokens: range
    start_logit: float
    end_logit: float

    @property
    def score(self) -> float:
        return self.start_logit + self.end_logit


class Decoder:
    """Chooses a question's answer from the start and end logits of its context windows."""

    def __init__(self, tokenizer: Tokenizer, decoding: Decoding) -> None:
        self._tokenizer, self._decoding = tokenizer, decoding
        self._pieces = {number: piece for piece, number in tokenizer.vocabulary.items()}

    def answer(self, reading: Reading, peaks: Sequence[Peaks]) -> Answer:
        """Returns the `Answer` to one question: the best span of its context, or no answer.

        Args:
            reading: The tokenized question, and its context split into overlapping windows.
            peaks: The model's highest start and end logits for each of those windows, in order.
        """
        settings = self._decoding
        nulls = [_Span(range(0), *window.null) for window in peaks] or [_Span(range(0), 0.0, 0.0)]
        null = min(nulls, key=lambda span: span.score)
        spans = [*self._spans(reading, peaks), *[null] * settings.version_2_with_negative]
        best: dict[str, _Span] = {}
        for span in sorted(spans, key=lambda span: -span.score):
            if len(best) == settings.n_best_size:
                break
            best.setdefault(self._words(reading, span.tokens), span)
        if not settings.version_2_with_negative:
            best = best or {"empty": _Span(range(0), 0.0, 0.0)}
            return Answer(next(iter(best)), _candidates(best), 0.0)
        best.setdefault("", null)
        text = next(filter(None, best), "")
        odds = null.score - best[text].score if text else _CERTAIN
        return Answer(
            "" if odds > settings.null_score_diff_threshold else text, _candidates(best), odds
        )

    def _spans(self, reading: Reading, peaks: Sequence[Peaks]) -> Iterator[_Span]:
        for window, found in zip(reading.windows, peaks, strict=True):
            offset = reading.offset(window)
            for start, start_logit in found.starts:
                first = start - offset
                if first not in window or reading.best_window(first) != window:
                    continue
                for end, end_logit in found.ends:
                    if (
                        end - offset in window
                        and 0 <= end - start < self._decoding.max_answer_length
                    ):
                        yield _Span(range(first, end - offset + 1), start_logit, end_logit)

    def _words(self, reading: Reading, tokens: range) -> str:
        """Returns the original text of an answer, with the case and spacing that its context has.

        `reading` is the tokenized question and context, and `tokens` is a range of indices of
        context tokens. If the tokens cannot be aligned with the original characters, the result is
        the whole words that contain them. An empty range gives "".
        """
        if not tokens:
            return ""
        first, last = reading.word_of[tokens[0]], reading.word_of[tokens[-1]]
        original = " ".join(reading.question.context.words[first : last + 1])
        pieces = " ".join(self._pieces[reading.tokens[place]] for place in tokens)
        wanted = " ".join(pieces.replace(" ##", "").replace("##", "").split())
        plain = " ".join(self._tokenizer.words(original))
        # Normalization nearly always maps the non-space characters one to one.
        places = [place for place, character in enumerate(original) if character != " "]
        start = plain.find(wanted)
        if start < 0 or not wanted or len(places) != _printing(plain):
            return original
        skipped = _printing(plain[:start])
        return original[places[skipped] : places[skipped + _printing(wanted) - 1] + 1]


def _printing(text: str) -> int:
    return len(text) - text.count(" ")


def _candidates(best: Mapping[str, _Span]) -> list[dict[str, Any]]:
    top = max(span.score for span in best.values())
    total = sum(math.exp(span.score - top) for span in best.values())
    return [
        {
            "text": text,
            "probability": math.exp(span.score - top) / total,
            "start_logit": span.start_logit,
            "end_logit": span.end_logit,
        }
        for text, span in best.items()
    ]


def word_pieces(text: Text) -> Tokenizer:
    """Returns the WordPiece tokenizer of the vocabulary `text`, which is a `Text` object.

    Raises `InputError` for a SentencePiece vocabulary, which question answering does not support.
    """
    if not isinstance(text.tokenizer, Tokenizer):
        raise InputError(
            "question answering needs a WordPiece vocabulary, but this one is a SentencePiece "
            "model. Pass --vocab_file in place of --spm_model_file."
        )
    return text.tokenizer
