"""The tasks of NVIDIA's `run_ner.py`: their files, their tags, and how long sentences are split."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from harness.errors import InputError
from harness.models.bert.tag.entities import OUTSIDE
from harness.models.bert.tag.sentences import Sentence

# NVIDIA's extra labels: padding, a word's later pieces, and the two special tokens.
PADDING, CONTINUATION, FIRST, LAST = "[PAD]", "X", "[CLS]", "[SEP]"


class Task(NamedTuple):
    """One named entity recognition task of NVIDIA's `run_ner.py`.

    Attributes:
        files: The names of its files in --data_dir, under "train", "eval" and "predict".
        tags: The tags that a word can get.
        most_words: Longer sentences are split. None means no limit.
    """

    files: Mapping[str, Sequence[str]]
    tags: Sequence[str]
    most_words: int | None = None

    @property
    def rows(self) -> list[str]:
        """The labels of the output layer in NVIDIA's order: [PAD], the tags, X, [CLS] and [SEP]."""
        return [PADDING, *self.tags, CONTINUATION, FIRST, LAST]

    def pieces(self, sentence: Sentence) -> Iterator[Sentence]:
        """Yields a sentence in parts of at most `most_words` words, as NVIDIA's code splits it.

        To keep entities whole, each cut comes after the last word within the limit that is tagged
        O, or after one word if there is none. A sentence within the limit is yielded whole.
        """
        words, tags, most = sentence.words, sentence.tags, self.most_words or len(sentence.words)
        while words:
            outside = [place for place, tag in enumerate(tags[:most]) if tag == OUTSIDE]
            end = len(words) if len(words) <= most else max(outside, default=0) + 1
            yield sentence._replace(words=words[:end], tags=tags[:end])
            words, tags = words[end:], tags[end:]


def _files(train: str, held_out: str, test: str) -> dict[str, list[str]]:
    """Returns a task's lists of file names, under "train", "eval" and "predict".

    `held_out` is the evaluation file. As in NVIDIA's code, it is also part of the training data.
    """
    return {"train": [train, held_out], "eval": [held_out], "predict": [test]}


_CLINICAL = _files("Training.tsv", "Development.tsv", "Test.tsv")
_EVENTS = ("CLINICAL_DEPT", "EVIDENTIAL", "OCCURRENCE", "PROBLEM", "TEST", "TREATMENT")
TASKS = {
    "bc5cdr": Task(_files("train.tsv", "devel.tsv", "test.tsv"), "BIO", most_words=30),
    "clefe": Task(_CLINICAL, "BIO"),
    "i2b2": Task(_CLINICAL, [*(f"{x}-{kind}" for x in "BI" for kind in _EVENTS), OUTSIDE]),
}


def find_task(name: str) -> Task:
    """Returns NVIDIA's tagging task called `name`, ignoring case, or raises `InputError`."""
    if name.lower() not in TASKS:
        raise InputError(
            f"--task_name={name} is not one of {', '.join(TASKS)}. For your own data, remove "
            "--task_name and pass --train_file."
        )
    return TASKS[name.lower()]
