"""BERT's WordPiece tokenizer, which gives exactly the ids of the original implementations.

The `tokenizers` library splits words into pieces. Its normalizer treats rare characters differently
from the originals, so text is normalized here, with translation tables.
"""

import collections
import re
import string
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from harness.errors import InputError
from harness.storage import files

MAX_VOCABULARY_BYTES = 64 << 20
SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")

_REQUIRED_TOKENS = SPECIAL_TOKENS[1:]
# A vocabulary is cased if more than this fraction of its tokens have capitals. An uncased one may
# have a few that were added by hand.
_FEWEST_CAPITALS = 0.01
_ENDINGS = ("##ed", "##ing", "##ly", "##es", "##er")
_IDEOGRAPHS = (
    (0x3400, 0x4DBF),
    (0x4E00, 0x9FFF),
    (0xF900, 0xFAFF),
    (0x20000, 0x2A6DF),
    (0x2A700, 0x2CEAF),
    (0x2F800, 0x2FA1F),
)


def read_vocabulary(path: str | Path) -> dict[str, int]:
    """Reads a WordPiece `vocab.txt`, and returns each token's id: its line number from 0."""
    lines = list(files.read_lines(path, "--vocab_file", MAX_VOCABULARY_BYTES))
    while lines and not lines[-1].strip(" \t"):
        lines.pop()
    for number, line in enumerate(lines, 1):
        if not line.strip(" \t"):
            raise InputError(
                f"--vocab_file: {path}, line {number} is blank. Token ids are line numbers, so it "
                "would shift the ids after it. Delete the line, or write [unused] on it to keep "
                "those ids."
            )
    vocabulary = {line.strip(): number for number, line in enumerate(lines)}
    if missing := [token for token in _REQUIRED_TOKENS if token not in vocabulary]:
        raise InputError(
            f"--vocab_file: {path} lacks {', '.join(missing)}, which BERT needs. Pass a WordPiece "
            "vocab.txt with one token per line."
        )
    return vocabulary


def is_cased(path: str | Path) -> bool:
    """Returns whether a vocabulary file is for cased text, judging by its tokens with capitals."""
    words = [token for token in read_vocabulary(path) if not token.startswith(("[", "<"))]
    return sum(word != word.lower() for word in words) > _FEWEST_CAPITALS * len(words)


def learn_vocabulary(lines: Iterable[str], size: int, lower_case: bool) -> list[str]:
    """Builds a simple WordPiece vocabulary of at most `size` tokens from lines of text.

    It has the special tokens, the most frequent characters, a few English endings, and then the
    most frequent words.
    """
    tokenizer = Tokenizer({"[UNK]": 0}, lower_case)
    words = collections.Counter(word for line in lines for word in tokenizer.words(line))
    letters = collections.Counter("".join(words)).most_common(size // 8)
    pieces = [*(mark + letter for letter, _ in letters for mark in ("", "##")), *_ENDINGS]
    tokens = [*SPECIAL_TOKENS, *pieces, *(word for word, _ in words.most_common())]
    return list(dict.fromkeys(tokens))[:size]


class _Table(dict[int, str]):
    """A table for `str.translate` that calls `rule` once per character to get its replacement."""

    def __init__(self, rule: Callable[[str], str]) -> None:
        self._rule = rule

    def __missing__(self, code: int) -> str:
        self[code] = self._rule(chr(code))
        return self[code]


class Tokenizer:
    """BERT's WordPiece tokenizer.

    Args:
        vocabulary: The id of each token.
        lower_case: Whether to lowercase text and strip its accents.
        nvidia: Whether to follow NVIDIA's variant, which drops more kinds of control character and
            limits words to 100 characters.
        longest_word: A word with more characters than this becomes [UNK].
    """

    def __init__(
        self,
        vocabulary: dict[str, int],
        lower_case: bool,
        nvidia: bool = False,
        longest_word: int = 200,
    ) -> None:
        from tokenizers import Tokenizer as Library
        from tokenizers import models, pre_tokenizers

        self.vocabulary, self._lower_case = vocabulary, lower_case
        self._dropped = ("C",) if nvidia else ("Cc", "Cf")
        self._cleaning, self._splitting = _Table(self._clean), _Table(self._split)
        longest = 100 if nvidia else longest_word
        pieces = models.WordPiece(vocabulary, unk_token="[UNK]", max_input_chars_per_word=longest)
        self._library = Library(pieces)
        self._library.pre_tokenizer = pre_tokenizers.WhitespaceSplit()

    def words(self, text: str) -> list[str]:
        """Normalizes `text` and splits it into words and punctuation marks, before WordPiece."""
        text = text.translate(self._cleaning)
        if self._lower_case:
            text = unicodedata.normalize("NFD", text.lower())
        return text.translate(self._splitting).split()

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Returns the token ids of each text, without [CLS] or [SEP]."""
        prepared = [" ".join(self.words(text)) for text in texts]
        return [list(encoding.ids) for encoding in self._library.encode_batch(prepared)]

    def starts_word(self, token: str) -> bool:
        """Returns whether `token` begins a word, which means that it has no ## prefix."""
        return not token.startswith("##")

    def _clean(self, character: str) -> str:
        category = unicodedata.category(character)
        if character in "\t\n\r" or category == "Zs":
            return " "
        if character == "\ufffd" or category.startswith(self._dropped):
            return ""
        return f" {character} " if _is_ideograph(character) else character

    def _split(self, character: str) -> str:
        category = unicodedata.category(character)
        if self._lower_case and category == "Mn":
            return ""
        return f" {character} " if _is_punctuation(character) else character


def word_spans(text: str) -> list[tuple[int, int]]:
    """Returns the (start, end) character offsets in `text` of each word that BERT splits off."""
    return [word.span() for word in re.finditer("p|w(?:-*w)*", text.translate(_KINDS))]


def _kind(character: str) -> str:
    """Returns a one-character code for the role of `character` in BERT's splitting into words.

    The code is " " for whitespace, "p" for punctuation or a CJK ideograph, which is a word by
    itself, "w" for a part of a word, and "-" for a character that the tokenizer drops.
    """
    if character in "\t\n\r" or unicodedata.category(character).startswith("Z"):
        return " "
    if character == "\ufffd" or unicodedata.category(character) in ("Cc", "Cf"):
        return "-"
    return "p" if _is_ideograph(character) or _is_punctuation(character) else "w"


_KINDS = _Table(_kind)


def _is_ideograph(character: str) -> bool:
    return any(low <= ord(character) <= high for low, high in _IDEOGRAPHS)


def _is_punctuation(character: str) -> bool:
    return character in string.punctuation or unicodedata.category(character).startswith("P")
