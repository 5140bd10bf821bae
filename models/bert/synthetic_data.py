"""Synthetic data for each BERT program, with which `harness.benchmark` trains it."""

import json
from pathlib import Path

from harness.cli.flagset import Flags

_WORDS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "word")


def for_pretraining(flags: Flags, directory: Path) -> None:
    """Points pretraining's input flags at `directory`, unless the user named records."""
    # Which of the two flags names the records decides the dialect.
    if not (flags.input_file or flags.input_files_dir):
        flags["input_files_dir"].parse(str(directory))


def for_classifying(flags: Flags, directory: Path) -> None:
    """Points --train_file into `directory`, and sets two classes unless the flags give some."""
    flags["train_file"].parse(str(directory / "records"))
    if not (flags.task_name or flags.labels or flags.num_labels or flags.regression):
        flags["num_labels"].parse("2")


def for_answering(flags: Flags, directory: Path) -> None:
    """Writes a one-question SQuAD file in `directory`, and points --train_file at it."""
    question = {"id": "0", "question": "word", "answers": [{"text": "word", "answer_start": 0}]}
    article = {"paragraphs": [{"context": "word", "qas": [question]}]}
    _train_on(flags, directory / "questions.json", json.dumps({"data": [article]}))


def for_tagging(flags: Flags, directory: Path) -> None:
    """Writes a one-sentence CoNLL file in `directory`, and points --train_file at it."""
    _train_on(flags, directory / "sentences.conll", "word O\nword B\n")


def _train_on(flags: Flags, path: Path, content: str) -> None:
    """Writes the training file, and a vocabulary beside it unless the flags supply one."""
    path.write_text(content)
    flags["train_file"].parse(str(path))
    if not (flags.vocab_file or flags.init_checkpoint or flags.model_name):
        (vocabulary := path.with_name("vocab.txt")).write_text("\n".join(_WORDS))
        flags["vocab_file"].parse(str(vocabulary))
