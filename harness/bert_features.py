"""Writes BERT's features for each token, as extract_features.py does, or each line's embedding.

python -m harness.bert_features --init_checkpoint=hf://google-bert/bert-base-uncased \\
    --input_file=lines.txt --output_file=features.jsonl --layers=-1,-2
python -m harness.bert_features --init_checkpoint=hf://sentence-transformers/all-MiniLM-L6-v2 \\
    --input_file=lines.txt --output_file=embeddings.npy --pooling=mean --normalize_embeddings
"""

from harness import app
from harness.cli.flagset import Flags
from harness.host import process
from harness.models.bert.features.flags import Extraction, define_flags


def main(flags: Flags) -> None:
    """Runs BERT on --input_file, and writes token features or line embeddings to --output_file."""
    extraction = Extraction.read(flags)
    process.prepare()
    from harness.models.bert.features import extracting  # It imports TensorFlow.

    extracting.extract(extraction)


if __name__ == "__main__":
    app.run(main, define_flags)
