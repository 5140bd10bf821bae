"""The tokenizer of a model that was imported from Hugging Face, with that model's own settings.

It differs from Google's: it finds added tokens such as `[SEP]` inside a text, and it may keep
accents or leave Chinese unsplit. The settings are stored in the model's config, under `KEY`.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from harness.checkpoints.info import HfCheckpoint
from harness.errors import InputError
from harness.models.bert.tokenization import (
    MAX_VOCABULARY_BYTES,
    SPECIAL_TOKENS,
    Tokenizer,
    read_vocabulary,
)
from harness.storage import files

log = logging.getLogger(__name__)

KEY = "hf_tokenizer"
# These classes build BERT's tokenizer from tokenizer_config.json, whatever tokenizer.json says.
_BERTS_CLASSES = ("Bert", "ConvBert", "DistilBert", "Electra", "MobileBert", "SqueezeBert")
# These take it from tokenizer.json as it is.
_GENERAL_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
_ROLES = ("pad_token", "unk_token", "cls_token", "sep_token", "mask_token")
_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class HfTokenizer(Tokenizer):
    """BERT's WordPiece tokenizer as `transformers` runs it, for a model imported from Hugging Face.

    Args:
        vocabulary: The id of each token, including the added tokens.
        lower_case: Whether to lowercase text.
        settings: The tokenizer options and added tokens that `read` stored under `KEY`.
    """

    def __init__(
        self, vocabulary: dict[str, int], lower_case: bool, settings: Mapping[str, Any]
    ) -> None:
        from tokenizers import AddedToken, normalizers, pre_tokenizers

        # Added tokens come last in the vocabulary, and are never pieces of a word.
        pieces = {token: n for token, n in vocabulary.items() if n < settings["pieces"]}
        super().__init__(pieces, lower_case, longest_word=100)
        self.vocabulary = vocabulary
        self._library.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=settings["tokenize_chinese_chars"],
            strip_accents=settings["strip_accents"],
            lowercase=lower_case,
        )
        self._library.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        self._library.add_tokens([AddedToken(x, normalized=False) for x in SPECIAL_TOKENS])
        self._library.add_tokens([AddedToken(**token) for token in settings["added_tokens"]])

    def words(self, text: str) -> list[str]:
        """Returns the words of `text`, normalized and split as `transformers` does."""
        plain = self._library.normalizer.normalize_str(text)
        return [word for word, _ in self._library.pre_tokenizer.pre_tokenize_str(plain)]

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Returns the token ids of each text, without adding [CLS] or [SEP].

        A special or added token that is written in a text, such as "[SEP]", becomes its own id.
        """
        return [list(encoding.ids) for encoding in self._library.encode_batch(list(texts))]


def read(source: HfCheckpoint, adds_lower_case: bool) -> tuple[bytes | None, dict[str, Any]]:
    """Converts the tokenizer of the Hugging Face model `source`, for importing that model.

    Returns the content of a `vocab.txt`, and the tokenizer settings to add to the model's config.
    If the model has no tokenizer, or one that harness cannot reproduce, it logs a warning and
    returns None for the vocabulary. In the second case the settings give the reason. The weights
    can then still be used, with token ids made elsewhere.

    `adds_lower_case` says that the model lowercases text before its tokenizer runs, as a
    `sentence-transformers` model may.
    """
    stated, whole = (read_json(source, x) for x in ("tokenizer_config.json", "tokenizer.json"))
    if not (whole or stated or "vocab.txt" in source.files):
        log.warning("%s has no tokenizer files. To run it on text, pass --vocab_file.", source.name)
        return None, {}
    try:
        options = _options(stated, whole, source.config)
        pieces = _pieces(source, whole)
        added = _added_tokens(source, stated, whole, pieces)
    except _Unsupported as cause:
        log.warning(
            "%s: %s. harness cannot tokenize text for this model, so its input must be token ids.",
            source.name,
            cause,
        )
        return None, {KEY: {"unsupported": str(cause)}}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{source.name}: the model's tokenizer files are not valid ({error!r}). Download the "
            "model again, or save its tokenizer again with save_pretrained()."
        ) from None
    lower_case, strips_accents = bool(options["do_lower_case"]), options["strip_accents"]
    if adds_lower_case and not lower_case:
        lower_case, strips_accents = True, bool(strips_accents)
    settings = {
        "pieces": len(pieces),
        "strip_accents": None if strips_accents is None else bool(strips_accents),
        "tokenize_chinese_chars": bool(options["tokenize_chinese_chars"]),
        "added_tokens": list(added.values()),
    }
    tokens = [*pieces, *(token["content"] for n, token in added.items() if n >= len(pieces))]
    content = "".join(f"{token}\n" for token in tokens).encode()
    return content, {"do_lower_case": lower_case, KEY: settings}


def require_supported(settings: Mapping[str, Any] | None) -> None:
    """Raises `InputError` if an imported model has a tokenizer that harness cannot reproduce.

    `settings` is the tokenizer's entry in the model's saved config, or None if there is no entry.
    """
    if cause := (settings or {}).get("unsupported"):
        raise InputError(
            f"harness cannot tokenize text for the imported model, because {cause}. Make token "
            "ids with the model's own tokenizer, and pass them as TFRecords or an .npz file."
        )


def published(vocabulary: bytes, config: Mapping[str, Any]) -> tuple[bytes, dict[str, Any]]:
    """Returns the bytes of `vocab.txt` and the dict for `tokenizer_config.json`, for Hugging Face.

    Args:
        vocabulary: The content of the model's own `vocab.txt`. Any added tokens at its end are
            moved into the dict.
        config: The model's saved config, with `do_lower_case` and any imported tokenizer settings.
    """
    stated = {"tokenizer_class": "BertTokenizer", "do_lower_case": config["do_lower_case"]}
    if "pieces" not in (settings := config.get(KEY, {})):
        return vocabulary, stated
    tokens = vocabulary.decode().split("\n")
    ids = {token: number for number, token in enumerate(tokens)}
    stated |= {key: settings[key] for key in ("strip_accents", "tokenize_chinese_chars")}
    stated["added_tokens_decoder"] = {ids[x["content"]]: x for x in settings["added_tokens"]}
    return "".join(f"{token}\n" for token in tokens[: settings["pieces"]]).encode(), stated


def length(source: HfCheckpoint, positions: int) -> int:
    """Returns the `model_max_length` of the tokenizer of the Hugging Face model `source`.

    `positions` is the model's `max_position_embeddings`, and is both the default and the limit.
    """
    stated = read_json(source, "tokenizer_config.json").get("model_max_length")
    return min(stated, positions) if isinstance(stated, int) and stated > 2 else positions


def read_json(source: HfCheckpoint, name: str) -> dict[str, Any]:
    """Returns the parsed JSON file `name` of a Hugging Face model, or {} if it has no such file."""
    path = source.files.get(name)
    return files.read_json_object(path, source.name, MAX_VOCABULARY_BYTES) if path else {}


class _Unsupported(Exception):
    """Raised for a tokenizer that is not BERT's. The message says how it differs."""


def _options(
    stated: Mapping[str, Any], whole: Mapping[str, Any], config: Mapping[str, Any]
) -> dict[str, Any]:
    kind = stated.get("tokenizer_class") or config.get("tokenizer_class") or "BertTokenizer"
    normalizer = whole.get("normalizer") or {}
    options = {
        "do_lower_case": normalizer.get("lowercase", True),
        "strip_accents": normalizer.get("strip_accents"),
        "tokenize_chinese_chars": normalizer.get("handle_chinese_chars", True),
    }
    if kind in _GENERAL_CLASSES:
        parts = [(whole.get(x) or {}).get("type") for x in ("normalizer", "pre_tokenizer", "model")]
        if parts != ["BertNormalizer", "BertPreTokenizer", "WordPiece"]:
            raise _Unsupported("its tokenizer.json is not BERT's WordPiece tokenizer")
    elif kind.removesuffix("Fast").removesuffix("Tokenizer") in _BERTS_CLASSES:
        options = {key: stated.get(key, value) for key, value in options.items()}
    else:
        raise _Unsupported(f"its tokenizer is a {kind[:60]}, and not BERT's")
    for role, usual in zip(_ROLES, SPECIAL_TOKENS, strict=True):
        token = stated.get(role) or usual
        if (token["content"] if isinstance(token, dict) else token) != usual:
            raise _Unsupported(f"its tokenizer's {role} is not {usual}")
    if "left" in (stated.get("truncation_side"), stated.get("padding_side")):
        raise _Unsupported("its tokenizer truncates or pads texts on the left")
    return options


def _pieces(source: HfCheckpoint, whole: Mapping[str, Any]) -> list[str]:
    if path := source.files.get("vocab.txt"):
        count = max(read_vocabulary(path).values()) + 1
        return [line.strip(" \t") for line in files.read_lines(path, source.name)][:count]
    model = whole.get("model") or {}
    ids = model["vocab"] if model.get("type") == "WordPiece" else {}
    if not ids or sorted(ids.values()) != list(range(len(ids))):
        raise _Unsupported("it has no WordPiece vocabulary")
    return sorted(ids, key=ids.__getitem__)


def _added_tokens(
    source: HfCheckpoint, stated: Mapping[str, Any], whole: Mapping[str, Any], pieces: list[str]
) -> dict[int, dict[str, Any]]:
    """Returns the `AddedToken` arguments of each token that was added to a tokenizer, by token id.

    BERT's five special tokens are left out. Three files are read, because versions of
    `transformers` store the tokens in different ones. Raises `_Unsupported` if a token neither
    matches `pieces` at its id nor can be appended to them as the next line of a `vocab.txt`.

    Args:
        source: The Hugging Face model, which may have an `added_tokens.json`.
        stated: Its parsed `tokenizer_config.json`.
        whole: Its parsed `tokenizer.json`.
        pieces: Its WordPiece vocabulary, in the order of the ids.
    """
    found = {n: {"content": x} for x, n in read_json(source, "added_tokens.json").items()}
    found |= {token["id"]: token for token in whole.get("added_tokens") or ()}
    found |= {int(n): token for n, token in (stated.get("added_tokens_decoder") or {}).items()}
    added, following = {}, len(pieces)
    for number, token in sorted(found.items()):
        content = token["content"]
        is_storable = content.strip() == content and len(content.splitlines()) == 1
        if number == following and is_storable:
            following += 1
        elif pieces[number : number + 1] != [content]:
            raise _Unsupported(f"its added token {content[:40]!r} does not fit its vocabulary")
        if content not in SPECIAL_TOKENS:
            options = {key: bool(token[key]) for key in _TOKEN_OPTIONS if key in token}
            added[number] = {"content": content, **options}
    return added
