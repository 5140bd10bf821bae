"""The BERT pretraining jobs that several sections time."""

import random
from collections.abc import Sequence
from pathlib import Path

from benchmarks import bench, common
from benchmarks.bench import Bench, Command

BATCH, LENGTH = 8, 128
PREDICTIONS = {128: 20, 512: 80}
_RECORDS = 512


def half_padded(length: int) -> list[int]:
    """Numbers of real tokens, from a quarter to three quarters of the length."""
    return random.Random(0).choices(range(length // 4, 3 * length // 4 + 1), k=_RECORDS)


def random_records(setup: Bench, length: int = LENGTH, real: Sequence[int] = ()) -> Path:
    """Without `real`, none has padding."""
    path, lengths = setup.directory() / "records", real or [length] * _RECORDS
    path.write_bytes(common.records(lengths, length, PREDICTIONS[length], setup.bert.vocab_size))
    return path


def flags(setup: Bench, records: Path, length: int = LENGTH, batch: int = BATCH) -> list[str]:
    """Google's program takes the same ones. The job is of the default length, 100,000 steps."""
    return [
        f"--bert_config_file={setup.bert_file}",
        f"--input_file={records}",
        f"--max_seq_length={length}",
        f"--max_predictions_per_seq={PREDICTIONS[length]}",
        f"--train_batch_size={batch}",
        "--do_train",
    ]


def ours(run: Path, *words: str, first_core: int | None = None) -> Command:
    own = (f"--output_dir={run}", "--benchmark", "--seed=1")
    pinning = () if first_core is None else ("--pin", str(first_core))
    return bench.ours(*pinning, "bert_pretrain", *own, *words)
