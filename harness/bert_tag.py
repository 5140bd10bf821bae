"""Fine-tunes BERT or ALBERT to tag named entities, alone or under horovodrun.

python -m harness.bert_tag --init_checkpoint=hf://google-bert/bert-base-cased \\
    --train_file=train.conll --eval_file=dev.conll --do_train --do_eval --output_dir=run
"""

from harness import app
from harness.cli.flagset import Flags
from harness.models.bert.tag.spec import MODEL
from harness.training import runner


def main(flags: Flags) -> None:
    """Fine-tunes, evaluates or predicts with a BERT named-entity tagger, as the flags say."""
    runner.run(MODEL, flags)


if __name__ == "__main__":
    app.run(main, MODEL.define_flags)
