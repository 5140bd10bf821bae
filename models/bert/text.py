"""A model's vocabulary, and texts as its three inputs."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from harness.checkpoints import hub
from harness.checkpoints.saved_config import SavedConfig
from harness.cli.flagset import Flags, FlagSet
from harness.data.schema import Bound, Feature
from harness.errors import HarnessError, InputError
from harness.models.bert import hf_tokenizer
from harness.models.bert.config import BertConfig
from harness.models.bert.sentence_pieces import SentencePieces
from harness.models.bert.tokenization import (
    MAX_VOCABULARY_BYTES,
    Tokenizer,
    is_cased,
    read_vocabulary,
)
from harness.storage import files

INPUTS = ("input_ids", "input_mask", "segment_ids")
WORD_PIECES, SENTENCE_PIECES = "vocab.txt", "spiece.model"
# The first that is given counts: ALBERT's scripts name both.
FLAG_OF_ASSET = {SENTENCE_PIECES: "spm_model_file", WORD_PIECES: "vocab_file"}
_ALBERTS_NAME = "30k-clean.model"
_RELEASE = re.compile(r"(uncased|multilingual|chinese|cased|multi_cased)_L-\d+_H-\d+_A-\d+")
_TEXTS_AT_ONCE = 1024


def define_flags(flags: FlagSet) -> None:
    flags.input_file(
        "vocab_file", "The WordPiece vocabulary, or hf://OWNER/MODEL. Default: the checkpoint's."
    )
    flags.input_file("spm_model_file", "A SentencePiece model to use in its place.")
    flags.switch(
        "do_lower_case",
        None,
        "Lower the case. Default: as the checkpoint or the vocabulary implies, or else on.",
    )


class Encoded(NamedTuple):
    """A text or a pair as the model's inputs, and the number of its tokens that did not fit."""

    inputs: dict[str, list[int]]
    truncated: int


@dataclass(frozen=True)
class Text:
    """A model's vocabulary and tokenizer. `asset` is WORD_PIECES or SENTENCE_PIECES."""

    asset: str
    path: Path
    lower_case: bool
    nvidia: bool = False
    # The settings of an imported model's own tokenizer. They take the place of Google's rules.
    hf_settings: Mapping[str, Any] | None = None

    @classmethod
    def given(cls, flags: Flags, lower_case: bool, nvidia: bool = False) -> "Text | None":
        for asset, flag in FLAG_OF_ASSET.items():
            if path := flags[flag].value:
                is_on_hub = path.startswith(hub.SCHEME)
                path = hub.fetch_file(path, asset, f"--{flag}") if is_on_hub else path
                return cls(asset, Path(path).expanduser(), lower_case, nvidia)
        return None

    @classmethod
    def inherited(
        cls, saved: SavedConfig, lower_case: bool | None = None, nvidia: bool = False
    ) -> "Text | None":
        """Without `lower_case`, there is one only if a manifest says which case it has."""
        lower_case = saved.stated("do_lower_case") if lower_case is None else lower_case
        path = saved.file(SENTENCE_PIECES, _ALBERTS_NAME, WORD_PIECES)
        if path is None or lower_case is None:
            return None
        asset = WORD_PIECES if path.name == WORD_PIECES else SENTENCE_PIECES
        return cls(asset, path, lower_case, nvidia).as_used_by(_config_of_text(saved))

    @classmethod
    def resolve(
        cls, flags: Flags, saved: SavedConfig, nvidia: bool, usual_case: bool = True
    ) -> "Text | None":
        """`usual_case` is --do_lower_case where nothing says."""
        lower_case = _lower_case(flags, saved, usual_case)
        if given := cls.given(flags, lower_case, nvidia):
            return given.as_used_by(_config_of_text(saved))
        return cls.inherited(saved, lower_case, nvidia)

    def as_used_by(self, config: Mapping[str, Any]) -> "Text":
        """With the tokenizer settings in a stored config, if that is of this vocabulary."""
        hf_tokenizer.require_supported(config)
        settings = config.get(hf_tokenizer.KEY)
        is_its_own = settings and config.get("vocabulary") == self.stated["vocabulary"]
        return dataclasses.replace(self, hf_settings=settings) if is_its_own else self

    @functools.cached_property
    def assets(self) -> dict[str, bytes]:
        if self.asset == SENTENCE_PIECES:
            return {
                self.asset: files.read_bytes(self.path, "--spm_model_file", MAX_VOCABULARY_BYTES)
            }
        read_vocabulary(self.path)
        lines = files.read_lines(self.path, "--vocab_file")
        clean = "\n".join(line.strip(" \t") for line in lines).rstrip("\n")
        return {self.asset: f"{clean}\n".encode()}

    @property
    def stated(self) -> dict[str, Any]:
        """For `Job.config`, so that a run is never continued with other ids."""
        settings = {hf_tokenizer.KEY: self.hf_settings} if self.hf_settings else {}
        return {**describe(self.assets[self.asset], self.lower_case), **settings}

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | SentencePieces:
        if self.asset == SENTENCE_PIECES:
            where = f"--spm_model_file: {self.path}"
            return SentencePieces(self.assets[self.asset], self.lower_case, where)
        vocabulary = read_vocabulary(self.path)
        if self.hf_settings:
            return hf_tokenizer.HfTokenizer(vocabulary, self.lower_case, self.hf_settings)
        return Tokenizer(vocabulary, self.lower_case, self.nvidia)

    def require_fit(self, config: BertConfig) -> None:
        if max(self.tokenizer.vocabulary.values()) >= config.vocab_size:
            raise InputError(
                f"--{FLAG_OF_ASSET[self.asset]}: {self.path} has more than the model's "
                f"{config.vocab_size} tokens. Give the vocabulary that it was trained with."
            )

    def inputs(self, segments: Sequence[Sequence[int]], length: int) -> dict[str, list[int]]:
        """[CLS], then each segment and a [SEP], then padding."""
        vocabulary = self.tokenizer.vocabulary
        ids, types = [vocabulary["[CLS]"]], [0]
        for number, segment in enumerate(segments):
            ids += [*segment, vocabulary["[SEP]"]]
            types += [number] * (len(segment) + 1)
        padding = [0] * (length - len(ids))
        rows = (ids, [1] * len(ids), types)
        return {name: row + padding for name, row in zip(INPUTS, rows, strict=True)}

    def encode(self, examples: Iterable[Sequence[str]], length: int) -> Iterator[Encoded]:
        """For each text or pair. What is too long loses the end of its longer text."""
        remaining = iter(examples)
        while batch := list(itertools.islice(remaining, _TEXTS_AT_ONCE)):
            encoded = iter(self.tokenizer.encode([text for texts in batch for text in texts]))
            for texts in batch:
                kept = _cut(whole := [next(encoded) for _ in texts], length)
                yield Encoded(self.inputs(kept, length), sum(map(len, whole)) - sum(map(len, kept)))


def describe(content: bytes, lower_case: bool) -> dict[str, Any]:
    return {"vocabulary": hashlib.sha256(content).hexdigest()[:16], "do_lower_case": lower_case}


def token_features(config: BertConfig, length: int) -> tuple[Feature, ...]:
    tokens = Bound(length, "--max_seq_length")
    words = Bound(config.vocab_size, "vocab_size in --bert_config_file")
    types = Bound(config.type_vocab_size, "type_vocab_size in --bert_config_file")
    limits = zip(INPUTS, (words, Bound(2), types), strict=True)
    return tuple(Feature(name, "int64", tokens, limit) for name, limit in limits)


def for_export(flags: Flags, stated: Mapping[str, Any], config: BertConfig) -> Text:
    """The vocabulary for `harness.predict`."""
    lower_case = stated.get("do_lower_case", True)
    lower_case = lower_case if flags.do_lower_case is None else flags.do_lower_case
    text = Text.given(flags, lower_case, stated.get("tokenizer") == "nvidia")
    if text is None:
        hf_tokenizer.require_supported(stated)
        raise InputError("--vocab_file is required, since none lies beside the export. Give it.")
    text = text.as_used_by(stated)
    text.require_fit(config)
    if stated.get("vocabulary") not in (None, text.stated["vocabulary"]):
        raise InputError(
            f"{text.path} is not the vocabulary that the model was trained with. Give that."
        )
    return text


def release_case(checkpoint: str) -> bool | None:
    """Whether the directory of one of Google's releases holds an uncased model."""
    path = Path(checkpoint)
    names = (path.name, path.parent.name)
    release = next(filter(None, map(_RELEASE.fullmatch, names)), None)
    return release[1] not in ("cased", "multi_cased") if release else None


def vocabulary_case(flags: Flags, inherited: Path | None = None) -> bool | None:
    """The --do_lower_case that the vocabulary implies, if it implies any.

    One on the hub has its model's setting, and one with capitals is for cased text. `inherited`
    is the WordPiece file that counts if no flag names a vocabulary.
    """
    name = flags.spm_model_file or flags.vocab_file or str(inherited or "")
    if name.startswith(hub.SCHEME):
        with contextlib.suppress(HarnessError):  # Not every model has that file.
            path = hub.fetch_file("/".join(name.split("/")[:4]), "tokenizer_config.json", name)
            stated = files.read_json_object(path, name, MAX_VOCABULARY_BYTES)
            return bool(stated.get("do_lower_case", True))
    if flags.spm_model_file:
        return None
    given = Text.given(flags, lower_case=True)
    path = given.path if given else Path(name)
    return False if path.is_file() and is_cased(path) else None


def _config_of_text(saved: SavedConfig) -> Mapping[str, Any]:
    """The stored config that says how text is tokenized. A run's own comes before its source's."""
    configs = (manifest.config for manifest in saved.manifests())
    return next((x for x in configs if x.keys() & {"vocabulary", hf_tokenizer.KEY}), {})


def _lower_case(flags: Flags, saved: SavedConfig, usual: bool) -> bool:
    given: bool | None = flags.do_lower_case
    known = release_case(flags.init_checkpoint or "")
    if None not in (given, known) and given != known:
        raise InputError(
            f"--do_lower_case={given} contradicts {flags.init_checkpoint}, which is "
            f"{'uncased' if known else 'cased'}. Drop the flag."
        )
    if given is None and known is None:
        known = saved.stated("do_lower_case")
        known = vocabulary_case(flags, saved.file(WORD_PIECES)) if known is None else known
    return next(choice for choice in (given, known, usual) if choice is not None)


def _cut(segments: list[list[int]], length: int) -> list[list[int]]:
    first, *rest = segments
    if not any(rest):  # As in the originals, an empty second text is none.
        return [first[: length - 2]]
    room, second = length - 3, rest[0]
    kept = min(len(second), max(room // 2, room - len(first)))
    return [first[: room - kept], second[:kept]]
