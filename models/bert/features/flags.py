"""The flags of Google's `extract_features.py`, and those for sentence embeddings."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.checkpoints.saved_config import SavedConfig
from harness.cli.flagset import Flags, FlagSet, require
from harness.errors import InputError
from harness.models.bert import embeddings, from_checkpoint, hf_tokenizer, text
from harness.models.bert.config import BertConfig
from harness.models.bert.text import Text
from harness.storage import files


def define_flags(flags: FlagSet) -> None:
    flags.input_file("input_file", "A text on each line, or two with ' ||| ' between them.")
    flags.output_file("output_file", None, "JSON lines. With --pooling, it may be an .npy file.")
    flags.text(
        "layers",
        None,
        "Counted from 0, or back from -1. Default: the last four, or one with --pooling.",
    )
    flags.text("init_checkpoint", None, "A checkpoint's prefix or directory, or hf://OWNER/MODEL.")
    from_checkpoint.define_config_flags(flags)
    text.define_flags(flags)
    flags.integer(
        "max_seq_length", None, "Most tokens in an input. Default: all that the model takes.", low=5
    )
    flags.integer("batch_size", 32, "Texts in a batch.")
    embeddings.define_flags(flags)
    flags.group("Old flags")
    flags.ignored(("use_tpu", "master", "num_tpu_cores"), "TPUs are not supported.")
    flags.ignored(("use_one_hot_embeddings",), "it changes no result.")


@dataclass(frozen=True)
class Extraction:
    """The flags, checked."""

    flags: Flags
    config: BertConfig
    text: Text
    length: int
    layers: list[int]
    pooling: Mapping[str, Any]
    output: Path

    @classmethod
    def read(cls, flags: Flags) -> "Extraction":
        require(flags, "input_file", "output_file", "init_checkpoint")
        output = _output(flags)
        if not any(map(str.strip, files.read_lines(flags.input_file, "--input_file"))):
            raise InputError(f"--input_file: {flags.input_file} holds no text. Check the file.")
        saved = SavedConfig(flags)
        config = from_checkpoint.read_config(flags, saved)
        stored = next((manifest.serving for manifest in saved.manifests()), {})
        # --layers alone is Google's command line, which asks for each token's features.
        pooling = embeddings.settings(flags, stored if flags.pooling or not flags.layers else {})
        pooling = pooling if embeddings.modes(pooling) else {}
        if output.suffix == ".npy" and not pooling:
            raise InputError("--output_file: an .npy file has a row for each line. Add --pooling.")
        own_length = stored.get("max_seq_length") if pooling and stored.get("pooling") else None
        length = flags.max_seq_length or own_length or config.max_position_embeddings
        from_checkpoint.require_positions(config, length)
        if (found := Text.resolve(flags, saved, nvidia=False)) is None:
            hf_tokenizer.require_supported({hf_tokenizer.KEY: saved.stated(hf_tokenizer.KEY)})
            raise InputError("--vocab_file is required, since no checkpoint supplies one. Give it.")
        found.require_fit(config)
        layers = _layers(flags, len(config.blocks()), bool(pooling))
        return cls(flags, config, found, length, layers, pooling, output)


def _output(flags: Flags) -> Path:
    output = Path(flags.output_file).expanduser()
    if output.is_dir() or os.path.realpath(output) == os.path.realpath(flags.input_file):
        raise InputError(f"--output_file: {output} is the input or a directory. Name a new file.")
    files.require_local_directory(output.parent, "--output_file")
    return output


def _layers(flags: Flags, count: int, is_pooled: bool) -> list[int]:
    if not flags.layers:
        return [-1, -2, -3, -4][: 1 if is_pooled else count]
    valid = {str(number): number for number in range(-count, count)}
    given = [part.strip() for part in flags.layers.split(",")]
    if not valid.keys() >= set(given):
        raise InputError(
            f"--layers={flags.layers} must list numbers from {-count} to {count - 1}, since the "
            f"model has {count} layers. Correct it."
        )
    return [valid[part] for part in given]
