"""Computes SQuAD's exact match and F1 scores."""

import collections
import logging
import re
import string
from collections.abc import Sequence

from harness.models.bert.squad.questions import Question

log = logging.getLogger(__name__)

NAMES = ("f1", "exact_match")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def score(answered: Sequence[tuple[Question, str]], allows_none: bool) -> dict[str, float]:
    """Returns a dict of `f1` and `exact_match`, in percent, for (question, predicted answer) pairs.

    Questions whose `answers` is None are skipped, and the result is empty if all are. `allows_none`
    selects SQuAD 2.0's rules, under which "" is the right answer to an unanswerable question.
    """
    pairs = [_best(x.answers, said, allows_none) for x, said in answered if x.answers is not None]
    if 0 < len(pairs) < len(answered):
        log.warning(
            "only %d of %d questions have reference answers, so the scores cover only those.",
            len(pairs),
            len(answered),
        )
    totals = zip(NAMES, map(sum, zip(*pairs, strict=True)), strict=False)
    return {name: 100 * total / len(pairs) for name, total in totals}


def _best(answers: Sequence[str], said: str, allows_none: bool) -> tuple[float, float]:
    words, golden = _words(said), [_words(answer) for answer in answers]
    if allows_none:
        golden = list(filter(None, golden))
        if not (golden and words):
            return float(not golden and not words), float(not golden and not words)
    return max(_f1(words, gold) for gold in golden), float(words in golden)


def _f1(words: list[str], gold: list[str]) -> float:
    shared = (collections.Counter(words) & collections.Counter(gold)).total()
    return 2 * shared / (len(words) + len(gold)) if shared else 0.0


def _words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()
