"""Pretrains and evaluates BERT, alone or under horovodrun.

    horovodrun -np 8 python -m harness.bert_pretrain --flagfile=flags/bert_tiny.flags \\
        --input_files_dir=records --output_dir=run
"""

from harness.cli import program, run_flags
from harness.cli.flagset import Flags, FlagSet
from harness.models.bert import pretrain_flags
from harness.models.bert.pretrain import MODEL
from harness.training import entry


def define_flags(flags: FlagSet) -> None:
    pretrain_flags.define(flags)
    run_flags.define(flags)
    pretrain_flags.define_old_spellings(flags)


def main(flags: Flags) -> None:
    entry.run(MODEL, flags)


if __name__ == "__main__":
    program.run(main, define_flags)
