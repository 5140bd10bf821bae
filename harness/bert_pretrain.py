"""Pretrains and evaluates BERT or ALBERT, alone or under horovodrun.

    horovodrun -np 8 python -m harness.bert_pretrain --flagfile=flags/bert_tiny.flags \\
        --input_files_dir=records --output_dir=run
"""

from harness.cli import program
from harness.cli.flagset import Flags
from harness.models.bert.pretrain import MODEL
from harness.models.bert.pretrain_flags import define as define_flags
from harness.training import entry


def main(flags: Flags) -> None:
    entry.run(MODEL, flags)


if __name__ == "__main__":
    program.run(main, define_flags)
