"""Converts tagged sentences to TFRecord examples, and scores a tagger's predictions for them."""

import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.data.formats import example
from harness.data.input import Scorer
from harness.data.schema import Bound, Feature, Schema
from harness.models.bert.config import BertConfig
from harness.models.bert.tag import nvidia
from harness.models.bert.tag.config import IGNORED, Head
from harness.models.bert.tag.entities import OUTSIDE, Counts
from harness.models.bert.tag.sentences import Sentence
from harness.models.bert.tag.windows import Window, windows
from harness.models.bert.text import Text, token_features
from harness.storage import atomic

log = logging.getLogger(__name__)

METRICS = ("precision", "recall", "f1", "eval_accuracy")


def schema(config: BertConfig, length: int, head: Head) -> Schema:
    """Returns the `Schema` of a tagging TFRecord: BERT's inputs, `label_ids` and `starts_word`.

    Each feature has `length` values. `config` limits the token ids, and `head`, which describes the
    output layer, limits the label ids.
    """
    tokens = Bound(length, "--max_seq_length")
    labels = Feature("label_ids", "int64", tokens, Bound(len(head.rows) + 1), first=IGNORED)
    starts = Feature("starts_word", "int64", tokens, Bound(2))
    return Schema((*token_features(config, length), labels, starts))


def records(sentences: Sequence[Sentence], head: Head, text: Text, length: int) -> Iterator[bytes]:
    """Yields a serialized `tf.train.Example` for each sentence, or for each window of a long one.

    Args:
        sentences: The words, and any tags.
        head: Describes the output layer, whose order of labels gives the label ids.
        text: The vocabulary and tokenizer.
        length: The number of tokens in a record. Longer sentences become overlapping windows.
    """
    numbers, long = {tag: number for number, tag in enumerate(head.rows)}, 0
    for sentence in sentences:
        found = list(windows(sentence.words, text, length))
        long += len(found) > 1
        labels = [numbers.get(tag, IGNORED) for tag in sentence.tags] or [IGNORED] * len(
            sentence.words
        )
        for window in found:
            starts = [int(place in window.positions) for place in range(length)]
            own = {"label_ids": _labels(window, labels, head, numbers), "starts_word": starts}
            yield example.encode({**window.inputs, **own}, {})
    if long:
        log.info("%d sentence(s) exceed --max_seq_length, and are tagged in windows.", long)


def _labels(
    window: Window, of_words: list[int], head: Head, numbers: Mapping[str, int]
) -> list[int]:
    mask = window.inputs["input_mask"]
    labels = [IGNORED] * len(mask)
    if head.is_nvidias:
        labels = [numbers[nvidia.CONTINUATION if real else nvidia.PADDING] for real in mask]
        labels[0], labels[sum(mask) - 1] = numbers[nvidia.FIRST], numbers[nvidia.LAST]
    for word, position in window.all_positions.items():
        labels[position] = of_words[word] if word in window.words else IGNORED
    return labels


def scorer(sentences: Sequence[Sentence], head: Head, role: str) -> Scorer:
    """Returns the `Scorer` that computes entity precision, recall and F1, and word accuracy.

    If the scorer is given a directory, it also writes the true and predicted tags there, and a
    report in the format of `conlleval`.

    Args:
        sentences: The sentences with their true tags, in the order of their records.
        head: Describes the output layer, and so gives the tags' names.
        role: "eval" or "predict". For "predict", the scores appear only in the report, so that they
            do not replace the evaluation's metrics.
    """

    def rows(predictions: Mapping[str, Any]) -> list[Any]:
        return list(predictions["tag_ids"][predictions["starts_word"] > 0].tolist())

    def conclude(found: list[Any], directory: Path | None) -> dict[str, float]:
        remaining = map(head.tags.__getitem__, found)
        tagged = ((x, list(itertools.islice(remaining, len(x.words)))) for x in sentences)
        # With --max_eval_steps, the last sentences get no predictions.
        pairs = [(x, tags) for x, tags in tagged if len(tags) == len(x.words)]
        counts = Counts.of((x.tags, tags) for x, tags in pairs if x.tags)
        name = "test" if role == "predict" else role
        if directory:
            atomic.write_text(
                directory / f"{name}_labels.txt", "".join(itertools.starmap(_lines, pairs))
            )
        if directory and counts.words:
            atomic.write_text(directory / f"{name}_results_conlleval.txt", counts.report())
            log.info("%s", counts.report().rstrip())
        return {} if role == "predict" else {**counts.scores(), "eval_accuracy": counts.accuracy}

    return Scorer(rows, conclude, METRICS * (role != "predict"))


def _lines(sentence: Sentence, predicted: Sequence[str]) -> str:
    """Formats a sentence for `conlleval`: one line per word, with its true and `predicted` tag.

    A blank line follows. If the sentence is untagged, O stands for each true tag.
    """
    columns = (sentence.words, sentence.tags or [OUTSIDE] * len(predicted), predicted)
    rows = (" ".join("_".join(x.split()) or "_" for x in row) for row in zip(*columns, strict=True))
    return "".join(f"{row}\n" for row in rows) + "\n"
