"""The flags of Google's `extract_features.py`, and those for sentence embeddings."""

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
    """Defines the flags of `harness.bert_features`."""
    flags.input_file("input_file", "A file with one text per line, or two separated by ' ||| '.")
    flags.output_file(
        "output_file", None, "A JSON Lines file, or with --pooling also an .npy file."
    )
    flags.text(
        "layers",
        None,
        "Comma-separated encoder layers to output: 0 is the first and -1 the last. Default: the "
        "last four, or only the last with --pooling.",
    )
    flags.text("init_checkpoint", None, "A checkpoint's prefix or directory, or hf://OWNER/MODEL.")
    from_checkpoint.define_config_flags(flags)
    text.define_flags(flags)
    flags.integer(
        "max_seq_length",
        None,
        "The maximum number of tokens in an input. Default: the model's limit.",
        low=5,
    )
    flags.integer("batch_size", 32, "Texts in a batch.")
    embeddings.define_flags(flags)
    flags.group("Old flags")
    flags.ignored(("use_tpu", "master", "num_tpu_cores"), "TPUs are not supported.")
    flags.ignored(("use_one_hot_embeddings",), "it does not affect the results.")


@dataclass(frozen=True)
class Extraction:
    """A validated feature extraction job: its model, vocabulary, layers, pooling and output."""

    flags: Flags
    config: BertConfig
    text: Text
    length: int
    layers: list[int]
    pooling: Mapping[str, Any]
    output: Path

    @classmethod
    def read(cls, flags: Flags) -> "Extraction":
        """Validates the flags and returns the job that they describe. It imports no TensorFlow."""
        require(flags, "input_file", "output_file", "init_checkpoint")
        output = text.output_path(flags.output_file, [flags.input_file])
        files.require_local_directory(output.parent, "--output_file")
        if not any(map(str.strip, files.read_lines(flags.input_file, "--input_file"))):
            raise text.no_text(flags.input_file)
        saved = SavedConfig(flags)
        config = from_checkpoint.read_config(flags, saved)
        stored = next((manifest.serving for manifest in saved.manifests()), {})
        # --layers alone is Google's command line, which asks for each token's features.
        pooling = embeddings.settings(flags, stored if flags.pooling or not flags.layers else {})
        pooling = pooling if embeddings.modes(pooling) else {}
        if output.suffix == ".npy" and not pooling:
            raise InputError(
                "--output_file: an .npy file holds one embedding per line of text, which needs "
                "pooling. Add --pooling=mean, or write a .jsonl file for per-token features."
            )
        own_length = stored.get("max_seq_length") if pooling and stored.get("pooling") else None
        length = flags.max_seq_length or own_length or config.max_position_embeddings
        from_checkpoint.require_positions(config, length)
        if (found := Text.resolve(flags, saved, nvidia=False)) is None:
            raise text.missing_vocabulary(saved.stated(hf_tokenizer.KEY))
        found.require_fit(config)
        layers = _layers(flags, len(config.blocks()), bool(pooling))
        return cls(flags, config, found, length, layers, pooling, output)


def _layers(flags: Flags, count: int, is_pooled: bool) -> list[int]:
    if not flags.layers:
        return [-1, -2, -3, -4][: 1 if is_pooled else count]
    valid = {str(number): number for number in range(-count, count)}
    given = [part.strip() for part in flags.layers.split(",")]
    if not valid.keys() >= set(given):
        raise InputError(
            f"--layers={flags.layers} is not valid. The model has {count} layers, so pass "
            f"comma-separated numbers from {-count} to {count - 1}."
        )
    return [valid[part] for part in given]
