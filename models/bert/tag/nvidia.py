"""The tasks of NVIDIA's `run_ner.py`: their files, their tags, and how long sentences are split."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from harness.errors import InputError
from harness.models.bert.tag.entities import OUTSIDE
from harness.models.bert.tag.sentences import Sentence

# NVIDIA's extra labels: padding, a word's later pieces, and the two special tokens.
PADDING, CONTINUATION, FIRST, LAST = "[PAD]", "X", "[CLS]", "[SEP]"


class Task(NamedTuple):
    """One task of NVIDIA's `run_ner.py`: its files in --data_dir, tags and sentence length
    limit.
    """

    files: Mapping[str, Sequence[str]]
    tags: Sequence[str]
    most_words: int | None = None

    @property
    def rows(self) -> list[str]:
        """The labels of the output layer in NVIDIA's order: [PAD], the tags, X, [CLS] and [SEP]."""
        return [PADDING, *self.tags, CONTINUATION, FIRST, LAST]

    def pieces(self, sentence: Sentence) -> Iterator[Sentence]:
        """Splits a sentence into parts of at most `most_words` words, as NVIDIA's code does.

        Each part ends at its last word tagged O, or after one word if it has none.
        """
        words, tags, most = sentence.words, sentence.tags, self.most_words or len(sentence.words)
        while words:
            outside = [place for place, tag in enumerate(tags[:most]) if tag == OUTSIDE]
            end = len(words) if len(words) <= most else max(outside, default=0) + 1
            yield sentence._replace(words=words[:end], tags=tags[:end])
            words, tags = words[end:], tags[end:]


def _files(train: str, held_out: str, test: str) -> dict[str, list[str]]:
    """Returns the train, eval and predict files. As in NVIDIA's code, training includes
    `held_out`.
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
