"""The records and the commands of the BERT pretraining jobs that several sections time."""

import random
from collections.abc import Sequence
from pathlib import Path

from benchmarks import contest, synthetic
from benchmarks.bench import FLAGFILES, Bench
from benchmarks.processes import Command, as_flags
from harness.models.bert.config import BertConfig

BASE_CONFIG, TINY_CONFIG = FLAGFILES / "bert_base.json", FLAGFILES / "bert_tiny.json"
# After the flags of another size of BERT, this makes the model tiny.
TINY = f"--bert_config_file={TINY_CONFIG}"
PUBLISHED = "hf://google-bert/bert-base-uncased"
BATCH, LENGTH = 8, 128
# The largest number of masked tokens, by sequence length.
PREDICTIONS = {128: 20, 512: 80}
_RECORDS = 512


def config_file(setup: Bench) -> Path:
    """Returns the config file of BERT-Base, or that of a tiny BERT with `--quick`."""
    return TINY_CONFIG if setup.quick else BASE_CONFIG


def half_padded(length: int) -> list[int]:
    """Returns a number of real tokens for each record, from 1/4 to 3/4 of the sequence length."""
    return random.Random(0).choices(range(length // 4, 3 * length // 4 + 1), k=_RECORDS)


def random_records(setup: Bench, length: int = LENGTH, real: Sequence[int] = ()) -> Path:
    """Writes records of random tokens, and returns their file.

    `real` gives the number of real tokens in each record. By default no record has padding.
    """
    path, lengths = setup.directory() / "records", real or [length] * _RECORDS
    vocabulary = BertConfig.read(str(config_file(setup))).vocab_size
    path.write_bytes(synthetic.records(lengths, length, PREDICTIONS[length], vocabulary))
    return path


def flags(setup: Bench, records: Path, length: int = LENGTH, batch: int = BATCH) -> list[str]:
    """Returns the flags of a pretraining job of 100,000 steps, for our program or Google's."""
    files = as_flags(bert_config_file=config_file(setup), input_file=records)
    sizes = as_flags(max_seq_length=length, max_predictions_per_seq=PREDICTIONS[length])
    return [*files, *sizes, f"--train_batch_size={batch}", "--do_train"]


def ours(run: Path, *words: str, first_core: int | None = None) -> Command:
    """Returns the command that runs `bert_pretrain` as a contestant, with its output in `run`.

    With `first_core`, rank N runs only on the usable core with the index `first_core` + N.
    """
    own = (f"--output_dir={run}", "--benchmark", "--seed=1")
    pinning = () if first_core is None else ("--pin", str(first_core))
    return contest.ours(*pinning, "bert_pretrain", *own, *words)


def google(setup: Bench, program: str, *words: str) -> Command:
    """Returns the command that runs one of Google's training programs as a contestant."""
    return setup.original("original_bert.py", program, *words, f"--output_dir={setup.directory()}")
