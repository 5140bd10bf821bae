"""Turns text into BERT or ALBERT pretraining TFRecords. At the same seed, BERT's are Google's.

    python -m harness.bert_data --input_file='text/*.txt' --vocab_file=vocab.txt \\
        --output_file=records/train/part --num_shards=64
"""

from harness import app
from harness.cli.flagset import Flags
from harness.models.bert.pretrain.data import create, define_flags


def main(flags: Flags) -> None:
    create(flags)


if __name__ == "__main__":
    app.run(main, define_flags)
