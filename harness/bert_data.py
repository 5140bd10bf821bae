"""Creates TFRecords for BERT or ALBERT pretraining from plain text.

For BERT, the same seed gives the same records as Google's create_pretraining_data.py.

    python -m harness.bert_data --input_file='text/*.txt' --vocab_file=vocab.txt \\
        --output_file=records/train/part --num_shards=64
"""

from harness import app
from harness.cli.flagset import Flags
from harness.models.bert.pretrain.data import create, define_flags


def main(flags: Flags) -> None:
    """Creates the pretraining TFRecords that the flags describe."""
    create(flags)


if __name__ == "__main__":
    app.run(main, define_flags)
