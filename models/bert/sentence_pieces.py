"""Text to SentencePiece ids, as ALBERT prepares it."""

import string
import unicodedata
from collections.abc import Sequence

from harness.errors import InputError

_WORD_START = "\u2581"
_REQUIRED_TOKENS = ("[CLS]", "[SEP]", "[MASK]")
_MARKS = frozenset(string.punctuation) - frozenset("'<=>")


def plain(text: str, lower_case: bool) -> str:
    """With single spaces, and without accents."""
    parts = unicodedata.normalize("NFKD", " ".join(text.split()))
    bare = "".join(part for part in parts if not unicodedata.combining(part))
    return bare.lower() if lower_case else bare


class SentencePieces:
    """ALBERT's tokenizer."""

    def __init__(self, model: bytes, lower_case: bool, where: str) -> None:
        import sentencepiece

        self._lower_case = lower_case
        self._model = sentencepiece.SentencePieceProcessor()
        try:
            self._model.LoadFromSerializedProto(model)
        except RuntimeError:
            raise InputError(
                f"{where} is not a SentencePiece model. Give one, such as 30k-clean.model."
            ) from None
        self._pieces: list[str] = self._model.id_to_piece(list(range(self._model.vocab_size())))
        self.vocabulary = {piece: number for number, piece in enumerate(self._pieces)}
        if missing := [token for token in _REQUIRED_TOKENS if token not in self.vocabulary]:
            raise InputError(
                f"{where} lacks {', '.join(missing)}. Train it with those as control symbols."
            )

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [
            [
                part
                for number in self._model.encode(plain(text, self._lower_case))
                for part in self._split(number)
            ]
            for text in texts
        ]

    def starts_word(self, token: str) -> bool:
        """Only English letters and marks can continue one."""
        is_english = all(x in string.ascii_letters or x in _MARKS for x in token)
        return token in _MARKS or not is_english

    def _split(self, number: int) -> list[int]:
        """A comma after a digit is a token of its own."""
        piece = self._pieces[number]
        if not (piece.endswith(",") and piece[-2:-1].isdigit()):
            return [number]
        # The digits begin a word even if they did not before, as in the original.
        digits = self._model.encode(piece[:-1].replace(_WORD_START, ""))
        return [*digits, self._model.piece_to_id(",")]
