"""The tasks of NVIDIA's `run_ner.py`: their files, their tags, and how their sentences are cut."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from harness.errors import InputError
from harness.models.bert.tag.entities import OUTSIDE
from harness.models.bert.tag.sentences import Sentence

# Its head has a row for padding, before the tags, and after them for these other positions.
PADDING, CONTINUATION, FIRST, LAST = "[PAD]", "X", "[CLS]", "[SEP]"


class Task(NamedTuple):
    """Each role's files in --data_dir, and the most words in a sentence."""

    files: Mapping[str, Sequence[str]]
    tags: Sequence[str]
    most_words: int | None = None

    @property
    def rows(self) -> list[str]:
        return [PADDING, *self.tags, CONTINUATION, FIRST, LAST]

    def pieces(self, sentence: Sentence) -> Iterator[Sentence]:
        """A long one is cut after the last word that is outside any entity, or else the first."""
        words, tags, most = sentence.words, sentence.tags, self.most_words or len(sentence.words)
        while words:
            outside = [place for place, tag in enumerate(tags[:most]) if tag == OUTSIDE]
            end = len(words) if len(words) <= most else max(outside, default=0) + 1
            yield sentence._replace(words=words[:end], tags=tags[:end])
            words, tags = words[end:], tags[end:]


def _files(train: str, held_out: str, test: str) -> dict[str, list[str]]:
    """It trains on the held-out file too."""
    return {"train": [train, held_out], "eval": [held_out], "predict": [test]}


_CLINICAL = _files("Training.tsv", "Development.tsv", "Test.tsv")
_EVENTS = ("CLINICAL_DEPT", "EVIDENTIAL", "OCCURRENCE", "PROBLEM", "TEST", "TREATMENT")
TASKS = {
    "bc5cdr": Task(_files("train.tsv", "devel.tsv", "test.tsv"), "BIO", most_words=30),
    "clefe": Task(_CLINICAL, "BIO"),
    "i2b2": Task(_CLINICAL, [*(f"{x}-{kind}" for x in "BI" for kind in _EVENTS), OUTSIDE]),
}


def find_task(name: str) -> Task:
    if name.lower() not in TASKS:
        raise InputError(
            f"--task_name={name} is not one of {', '.join(TASKS)}. For your own files, drop it and "
            "give --train_file."
        )
    return TASKS[name.lower()]
