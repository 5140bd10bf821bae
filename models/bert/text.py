"""Finds a model's vocabulary, and converts text to `input_ids`, `input_mask` and `segment_ids`."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import os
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
# The flag for each kind of vocabulary. ALBERT's scripts pass both, and then the first is used.
FLAG_OF_ASSET = {SENTENCE_PIECES: "spm_model_file", WORD_PIECES: "vocab_file"}
_ALBERTS_NAME = "30k-clean.model"
_RELEASE = re.compile(r"(uncased|multilingual|chinese|cased|multi_cased)_L-\d+_H-\d+_A-\d+")
_TEXTS_AT_ONCE = 1024


def define_flags(flags: FlagSet) -> None:
    """Defines the flags that choose the vocabulary and whether text is lowercased."""
    flags.input_file(
        "vocab_file", "The WordPiece vocabulary, or hf://OWNER/MODEL. Default: the checkpoint's."
    )
    flags.input_file("spm_model_file", "A SentencePiece model, in place of --vocab_file.")
    flags.switch(
        "do_lower_case",
        None,
        "Lowercase the text. Default: what the checkpoint or the vocabulary implies, or else true.",
    )


class Encoded(NamedTuple):
    """The model inputs for one text or text pair, and the number of tokens that were truncated."""

    inputs: dict[str, list[int]]
    truncated: int


@dataclass(frozen=True)
class Text:
    """A model's vocabulary file, and the tokenizer that converts text to model inputs with it.

    Attributes:
        asset: The kind of vocabulary: WORD_PIECES or SENTENCE_PIECES.
        path: The vocabulary file.
        lower_case: Whether to lowercase text.
        nvidia: Whether to use NVIDIA's variant of the WordPiece rules.
    """

    asset: str
    path: Path
    lower_case: bool
    nvidia: bool = False
    # The settings of an imported model's own tokenizer. They take the place of Google's rules.
    hf_settings: Mapping[str, Any] | None = None

    @classmethod
    def given(cls, flags: Flags, lower_case: bool, nvidia: bool = False) -> "Text | None":
        """Returns a `Text` for the vocabulary in --spm_model_file or --vocab_file, or else None.

        An hf:// name is downloaded. `nvidia` selects NVIDIA's variant of the WordPiece rules.
        """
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
        """Returns a `Text` for the vocabulary saved with the job's checkpoint, or else None.

        Args:
            saved: Looks up what was saved with the checkpoints in --output_dir and
                --init_checkpoint.
            lower_case: Whether to lowercase text. If None, the saved setting is used, and without a
                saved setting the result is None.
            nvidia: Whether to use NVIDIA's variant of the WordPiece rules.
        """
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
        """Returns a `Text` for the vocabulary in the flags, or else the checkpoint's, or else None.

        Args:
            flags: The parsed flags.
            saved: Looks up what was saved with the checkpoints in --output_dir and
                --init_checkpoint.
            nvidia: Whether to use NVIDIA's variant of the WordPiece rules.
            usual_case: The value of --do_lower_case if no flag, checkpoint or vocabulary implies
                one.
        """
        lower_case = _lower_case(flags, saved, usual_case)
        if given := cls.given(flags, lower_case, nvidia):
            return given.as_used_by(_config_of_text(saved))
        return cls.inherited(saved, lower_case, nvidia)

    def as_used_by(self, config: Mapping[str, Any]) -> "Text":
        """Returns a copy that tokenizes as a model imported from Hugging Face does, or else `self`.

        `config` is the dict saved with the model's checkpoint. The copy is made only if it has
        Hugging Face tokenizer settings for this same vocabulary. Raises `InputError` if it marks
        the model's tokenizer as one that harness cannot reproduce.
        """
        hf_tokenizer.require_supported(settings := config.get(hf_tokenizer.KEY))
        is_its_own = settings and config.get("vocabulary") == self.stated["vocabulary"]
        return dataclasses.replace(self, hf_settings=settings) if is_its_own else self

    @functools.cached_property
    def assets(self) -> dict[str, bytes]:
        """The vocabulary's file name and content, to save beside the checkpoints."""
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
        """A dict of the vocabulary's hash and the tokenizer settings, to save with checkpoints.

        It goes into `Job.config`, so that a run cannot be resumed with different token ids.
        """
        settings = {hf_tokenizer.KEY: self.hf_settings} if self.hf_settings else {}
        return {**describe(self.assets[self.asset], self.lower_case), **settings}

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | SentencePieces:
        """The WordPiece or SentencePiece tokenizer for this vocabulary, built on first use."""
        if self.asset == SENTENCE_PIECES:
            where = f"--spm_model_file: {self.path}"
            return SentencePieces(self.assets[self.asset], self.lower_case, where)
        vocabulary = read_vocabulary(self.path)
        if self.hf_settings:
            return hf_tokenizer.HfTokenizer(vocabulary, self.lower_case, self.hf_settings)
        return Tokenizer(vocabulary, self.lower_case, self.nvidia)

    def require_fit(self, config: BertConfig) -> None:
        """Raises `InputError` if the vocabulary has a token id of `config.vocab_size` or above."""
        if max(self.tokenizer.vocabulary.values()) >= config.vocab_size:
            raise InputError(
                f"--{FLAG_OF_ASSET[self.asset]}: {self.path} has more than the model's "
                f"{config.vocab_size} tokens (vocab_size in its config). Pass the vocabulary that "
                "the model was trained with."
            )

    def inputs(self, segments: Sequence[Sequence[int]], length: int) -> dict[str, list[int]]:
        """Returns a dict of `input_ids`, `input_mask` and `segment_ids`, each padded to `length`.

        `segments` is one or two lists of token ids. The sequence is [CLS], and then each segment
        followed by [SEP]. Nothing is truncated.
        """
        vocabulary = self.tokenizer.vocabulary
        ids, types = [vocabulary["[CLS]"]], [0]
        for number, segment in enumerate(segments):
            ids += [*segment, vocabulary["[SEP]"]]
            types += [number] * (len(segment) + 1)
        padding = [0] * (length - len(ids))
        rows = (ids, [1] * len(ids), types)
        return {name: row + padding for name, row in zip(INPUTS, rows, strict=True)}

    def encode(self, examples: Iterable[Sequence[str]], length: int) -> Iterator[Encoded]:
        """Yields an `Encoded` for each example: its inputs of `length` tokens, and the tokens lost.

        Each example is a sequence of one or two strings. One that is too long is truncated at the
        end of its longer text.
        """
        remaining = iter(examples)
        while batch := list(itertools.islice(remaining, _TEXTS_AT_ONCE)):
            encoded = iter(self.tokenizer.encode([text for texts in batch for text in texts]))
            for texts in batch:
                kept = _cut(whole := [next(encoded) for _ in texts], length)
                yield Encoded(self.inputs(kept, length), sum(map(len, whole)) - sum(map(len, kept)))


def describe(content: bytes, lower_case: bool) -> dict[str, Any]:
    """Returns the config entries that identify a vocabulary: its hash and `do_lower_case`.

    `content` is the bytes of the vocabulary file.
    """
    return {"vocabulary": hashlib.sha256(content).hexdigest()[:16], "do_lower_case": lower_case}


def token_features(config: BertConfig, length: int) -> tuple[Feature, ...]:
    """Returns the `Feature`s for `input_ids`, `input_mask` and `segment_ids` in a TFRecord.

    Each has `length` values, which must lie within the limits that `config` sets.
    """
    tokens = Bound(length, "--max_seq_length")
    words = Bound(config.vocab_size, "vocab_size in --bert_config_file")
    types = Bound(config.type_vocab_size, "type_vocab_size in --bert_config_file")
    limits = zip(INPUTS, (words, Bound(2), types), strict=True)
    return tuple(Feature(name, "int64", tokens, limit) for name, limit in limits)


def missing_vocabulary(hf_settings: Mapping[str, Any] | None) -> InputError:
    """Returns the error for a job that must tokenize text but has no vocabulary.

    Raises a more specific error if `hf_settings` say that an imported tokenizer is unsupported.
    """
    hf_tokenizer.require_supported(hf_settings)
    return InputError(
        "--vocab_file is required, because no vocabulary was saved with the checkpoint or export. "
        "Pass the vocab.txt that the model was trained with."
    )


def no_text(input_file: str) -> InputError:
    """Returns the error for an --input_file that has only blank lines."""
    return InputError(f"--input_file: {input_file} holds no text. Pass a file that is not blank.")


def output_path(output_file: str, inputs: Iterable[str]) -> Path:
    """Returns `output_file` as a `Path`, or raises `InputError` if it is a directory or an input.

    `inputs` are the paths of the files that the program reads.
    """
    output = Path(output_file).expanduser()
    if output.is_dir() or os.path.realpath(output) in map(os.path.realpath, inputs):
        raise InputError(
            f"--output_file: {output} is an input file or a directory. Pass the path of a new file."
        )
    return output


def for_export(flags: Flags, stated: Mapping[str, Any], config: BertConfig) -> Text:
    """Returns the `Text` (vocabulary and tokenizer) that `harness.predict` uses with an export.

    Raises `InputError` if there is no vocabulary, or if it is not the one used in training.

    Args:
        flags: The parsed flags, in which --vocab_file or --spm_model_file names the vocabulary.
        stated: The settings saved with the export, including the training vocabulary's hash.
        config: The model's architecture, whose `vocab_size` the vocabulary must fit.
    """
    lower_case = stated.get("do_lower_case", True)
    lower_case = lower_case if flags.do_lower_case is None else flags.do_lower_case
    text = Text.given(flags, lower_case, stated.get("tokenizer") == "nvidia")
    if text is None:
        raise missing_vocabulary(stated.get(hf_tokenizer.KEY))
    text = text.as_used_by(stated)
    text.require_fit(config)
    if stated.get("vocabulary") not in (None, text.stated["vocabulary"]):
        raise InputError(
            f"{text.path} is not the vocabulary that the model was trained with, so the token ids "
            f"would be wrong. Pass the training vocabulary as --{FLAG_OF_ASSET[text.asset]}."
        )
    return text


def release_case(checkpoint: str) -> bool | None:
    """Returns the `do_lower_case` implied by the directory name of a Google BERT release.

    `checkpoint` is the path of that directory, or a checkpoint prefix in it. For example,
    `uncased_L-12_H-768_A-12` gives True. Any other kind of name gives None.
    """
    path = Path(checkpoint)
    names = (path.name, path.parent.name)
    release = next(filter(None, map(_RELEASE.fullmatch, names)), None)
    return release[1] not in ("cased", "multi_cased") if release else None


def vocabulary_case(flags: Flags, inherited: Path | None = None) -> bool | None:
    """Returns the value of --do_lower_case that the vocabulary implies, or None if it is unclear.

    An hf:// vocabulary has its model's setting, and a WordPiece file with many capital letters
    implies False. The vocabulary is the one that the flags name, or else `inherited`, the path of
    the checkpoint's `vocab.txt`.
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
    """Returns the first saved model config that records a vocabulary or tokenizer, or else {}.

    `saved` looks at the checkpoint in --output_dir first, and then at --init_checkpoint.
    """
    configs = (manifest.config for manifest in saved.manifests())
    return next((x for x in configs if x.keys() & {"vocabulary", hf_tokenizer.KEY}), {})


def _lower_case(flags: Flags, saved: SavedConfig, usual: bool) -> bool:
    given: bool | None = flags.do_lower_case
    known = release_case(flags.init_checkpoint or "")
    if None not in (given, known) and given != known:
        raise InputError(
            f"--do_lower_case={given} contradicts {flags.init_checkpoint}, which is "
            f"{'uncased' if known else 'cased'} according to its directory name. Remove "
            "--do_lower_case to use the model's own setting."
        )
    if given is None and known is None:
        known = saved.stated("do_lower_case")
        known = vocabulary_case(flags, saved.file(WORD_PIECES)) if known is None else known
    return next(choice for choice in (given, known, usual) if choice is not None)


def _cut(segments: list[list[int]], length: int) -> list[list[int]]:
    """Truncates one or two token lists to fit in `length` tokens with [CLS] and each [SEP].

    It returns new lists. Tokens are dropped from the end of the longer list first.
    """
    first, *rest = segments
    if not any(rest):  # As in the originals, an empty second text is dropped.
        return [first[: length - 2]]
    room, second = length - 3, rest[0]
    kept = min(len(second), max(room // 2, room - len(first)))
    return [first[: room - kept], second[:kept]]
