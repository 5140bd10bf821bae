"""Fine-tunes BERT on SQuAD 1.1 or 2.0 and answers questions, alone or under horovodrun.

python -m harness.bert_squad --init_checkpoint=hf://google-bert/bert-base-uncased \\
    --do_train --train_file=train.json --do_predict --predict_file=dev.json --output_dir=run
"""

from harness.cli import program
from harness.cli.flagset import Flags
from harness.models.bert.squad import MODEL
from harness.models.bert.squad_flags import define as define_flags
from harness.training import entry


def main(flags: Flags) -> None:
    entry.run(MODEL, flags)


if __name__ == "__main__":
    program.run(main, define_flags)
