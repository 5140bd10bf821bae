"""Fine-tunes BERT on SQuAD 1.1 or 2.0 and answers questions, alone or under horovodrun.

python -m harness.bert_squad --init_checkpoint=hf://google-bert/bert-base-uncased \\
    --do_train --train_file=train.json --do_predict --predict_file=dev.json --output_dir=run
"""

from harness import app
from harness.cli.flagset import Flags
from harness.models.bert.squad.spec import MODEL
from harness.training import runner


def main(flags: Flags) -> None:
    """Fine-tunes BERT on SQuAD, or answers questions with it, as the parsed flags say."""
    runner.run(MODEL, flags)


if __name__ == "__main__":
    app.run(main, MODEL.define_flags)
