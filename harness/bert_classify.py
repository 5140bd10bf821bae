"""Fine-tunes BERT or ALBERT to classify or score texts and pairs, alone or under horovodrun.

python -m harness.bert_classify --init_checkpoint=hf://google-bert/bert-base-uncased \\
    --task_name=mrpc --data_dir=glue/MRPC --do_train --do_eval --output_dir=run
python -m harness.bert_classify --model_name=bert-base-uncased --train_file=reviews.csv \\
    --text_columns=review --label_column=stars --do_train --output_dir=run
"""

from harness import app
from harness.cli.flagset import Flags
from harness.models.bert.classify.spec import MODEL
from harness.training import runner


def main(flags: Flags) -> None:
    """Fine-tunes, evaluates or predicts with a BERT text classifier, as the parsed flags say."""
    runner.run(MODEL, flags)


if __name__ == "__main__":
    app.run(main, MODEL.define_flags)
