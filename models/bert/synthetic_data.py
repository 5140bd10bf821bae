"""Sets the flags with which `harness.benchmark` trains each BERT program without real data.

Where a program reads raw text, a tiny training file is written too.
"""

import json
from pathlib import Path

from harness.cli.flagset import Flags

_WORDS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "word")


def for_pretraining(flags: Flags, directory: Path) -> None:
    """Sets --input_files_dir to the scratch `directory`, unless it or --input_file is already set.

    This only satisfies pretraining's flag checks. `harness.benchmark` generates the records later.
    """
    # Which of the two flags names the records decides the dialect.
    if not (flags.input_file or flags.input_files_dir):
        flags["input_files_dir"].parse(str(directory))


def for_classifying(flags: Flags, directory: Path) -> None:
    """Sets the classifier's flags so that `harness.benchmark` can train it on generated records.

    --train_file gets a placeholder path in the scratch `directory`, where nothing is written yet.
    --num_labels becomes 2, unless another flag already defines the labels.
    """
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
    """Writes `content` to `path`, and sets --train_file to that path.

    If no flag supplies a vocabulary, it also writes a tiny one beside it and sets --vocab_file.
    """
    path.write_text(content)
    flags["train_file"].parse(str(path))
    if not (flags.vocab_file or flags.init_checkpoint or flags.model_name):
        (vocabulary := path.with_name("vocab.txt")).write_text("\n".join(_WORDS))
        flags["vocab_file"].parse(str(vocabulary))
