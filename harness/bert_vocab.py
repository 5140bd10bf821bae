"""Learns a WordPiece vocabulary for BERT, or a SentencePiece model for ALBERT, from text.

python -m harness.bert_vocab --input_file='text/*.txt' --vocab_size=30522 --output_file=vocab.txt
python -m harness.bert_vocab --input_file=corpus.txt --vocab_size=30000 --output_file=spiece.model
"""

from harness import app
from harness.cli.flagset import Flags
from harness.models.bert.vocabulary import define_flags, learn


def main(flags: Flags) -> None:
    """Learns a WordPiece or SentencePiece vocabulary from --input_file, into --output_file."""
    learn(flags)


if __name__ == "__main__":
    app.run(main, define_flags)
