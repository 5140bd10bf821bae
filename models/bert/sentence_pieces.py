"""ALBERT's tokenizer, which normalizes text and converts it to SentencePiece ids."""

import string
import unicodedata
from collections.abc import Sequence

from harness.errors import InputError

_WORD_START = "\u2581"
_REQUIRED_TOKENS = ("[CLS]", "[SEP]", "[MASK]")
_MARKS = frozenset(string.punctuation) - frozenset("'<=>")


def plain(text: str, lower_case: bool) -> str:
    """Returns `text` with whitespace collapsed, accents removed and, optionally, in lower case."""
    parts = unicodedata.normalize("NFKD", " ".join(text.split()))
    bare = "".join(part for part in parts if not unicodedata.combining(part))
    return bare.lower() if lower_case else bare


class SentencePieces:
    """ALBERT's SentencePiece tokenizer.

    Args:
        model: The content of a SentencePiece `.model` file.
        lower_case: Whether to lowercase text first.
        where: Names the model's file in error messages.
    """

    def __init__(self, model: bytes, lower_case: bool, where: str) -> None:
        import sentencepiece

        self._lower_case = lower_case
        self._model = sentencepiece.SentencePieceProcessor()
        try:
            self._model.LoadFromSerializedProto(model)
        except RuntimeError:
            raise InputError(
                f"{where} is not a SentencePiece model. Pass a .model file, such as ALBERT's "
                "30k-clean.model."
            ) from None
        self._pieces: list[str] = self._model.id_to_piece(list(range(self._model.vocab_size())))
        self.vocabulary = {piece: number for number, piece in enumerate(self._pieces)}
        if missing := [token for token in _REQUIRED_TOKENS if token not in self.vocabulary]:
            raise InputError(
                f"{where} lacks {', '.join(missing)}, which ALBERT needs. Train the SentencePiece "
                "model with these as control symbols, as harness.bert_vocab does."
            )

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Returns the token ids of each text, without [CLS] or [SEP]."""
        return [
            [
                part
                for number in self._model.encode(plain(text, self._lower_case))
                for part in self._split(number)
            ]
            for text in texts
        ]

    def starts_word(self, token: str) -> bool:
        """Returns whether the piece `token` begins a new word, for whole-word masking.

        As in ALBERT, a piece continues a word only if it consists of ASCII letters and punctuation,
        and is not a single punctuation mark. So a piece with SentencePiece's word-start mark always
        begins one.
        """
        is_english = all(x in string.ascii_letters or x in _MARKS for x in token)
        return token in _MARKS or not is_english

    def _split(self, number: int) -> list[int]:
        """Returns the ids that stand for the piece with the id `number`, usually just `[number]`.

        As in ALBERT, a piece that ends in a digit and a comma, such as "2019,", is tokenized again
        without the comma, and the comma's own id is appended.
        """
        piece = self._pieces[number]
        if not (piece.endswith(",") and piece[-2:-1].isdigit()):
            return [number]
        # The digits begin a word even if they did not before, as in the original.
        digits = self._model.encode(piece[:-1].replace(_WORD_START, ""))
        return [*digits, self._model.piece_to_id(",")]
