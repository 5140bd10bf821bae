"""Pretrains and evaluates BERT or ALBERT, alone or under horovodrun.

    horovodrun -np 8 python -m harness.bert_pretrain --flagfile=flags/bert_tiny.flags \\
        --input_files_dir=records --output_dir=run
"""

from harness import app
from harness.cli.flagset import Flags
from harness.models.bert.pretrain.spec import MODEL
from harness.training import runner


def main(flags: Flags) -> None:
    """Pretrains or evaluates BERT or ALBERT, as the parsed flags say."""
    runner.run(MODEL, flags)


if __name__ == "__main__":
    app.run(main, MODEL.define_flags)
