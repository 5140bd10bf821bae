"""Reads BERT's config and weight names from the checkpoint that a job or an export starts from."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.checkpoints import assets
from harness.checkpoints.info import CheckpointInfo
from harness.checkpoints.saved_config import SavedConfig
from harness.cli.flagset import Flags, FlagSet
from harness.errors import InputError
from harness.export import labels
from harness.models.bert import embeddings, hf_tokenizer, stored_head, text
from harness.models.bert.config import AlbertConfig, BertConfig, from_manifest
from harness.models.manifests import invalid_manifest

CONFIG_FILES = {"bert_config.json": BertConfig, "albert_config.json": AlbertConfig}


def define_config_flags(flags: FlagSet) -> None:
    """Defines --bert_config_file and --albert_config_file."""
    flags.input_file("bert_config_file", "BERT's JSON config. Default: the checkpoint's.")
    flags.input_file("albert_config_file", "ALBERT's JSON config, in place of --bert_config_file.")


def define_flags(flags: FlagSet) -> None:
    """Defines the config file flags and --init_from_group0, for the training programs."""
    define_config_flags(flags)
    flags.switch(
        "init_from_group0",
        False,
        "For ALBERT: initialize the layer groups that --init_checkpoint lacks from its group 0.",
    )


def _given_config(flags: Flags, is_albert: bool) -> BertConfig | None:
    if flags.bert_config_file and flags.albert_config_file:
        raise InputError(
            "--bert_config_file and --albert_config_file are both given. Pass only the one that "
            "matches your model."
        )
    if flags.albert_config_file:
        return AlbertConfig.read(flags.albert_config_file, "--albert_config_file")
    if flags.bert_config_file:
        return (AlbertConfig if is_albert else BertConfig).read(flags.bert_config_file)
    return None


def _config_in(path: Path) -> BertConfig:
    return CONFIG_FILES[path.name].read(path, "the checkpoint's config")


def read_config(flags: Flags, saved: SavedConfig) -> BertConfig:
    """Returns the BERT or ALBERT config for a job, or raises `InputError` if there is none.

    It comes from --bert_config_file or --albert_config_file, or else from `saved`, which looks up
    what was saved with the checkpoints in --output_dir and --init_checkpoint.
    """
    if given := _given_config(flags, "dialect" in flags and flags.dialect == "albert"):
        # On resuming, the runner refuses any change to the config.
        heads = None if saved.has_run else saved.stated("num_attention_heads")
        return _with_heads_as_trained(given, heads)
    for manifest in saved.manifests():
        if manifest.model.startswith("bert."):
            return from_manifest(manifest.config)
    if beside := saved.file(*CONFIG_FILES):
        return _config_in(beside)
    raise InputError(
        "--bert_config_file is required, because no checkpoint supplies the model's config. Pass "
        "--bert_config_file or --albert_config_file, or start from a model that has a config, "
        "such as --init_checkpoint=hf://google-bert/bert-base-uncased."
    )


def _with_heads_as_trained(config: BertConfig, trained_heads: int | None) -> BertConfig:
    """Returns `config` unchanged, or raises `InputError` if its attention head count is wrong.

    `trained_heads` is the count that the checkpoint was trained with, or None if that is unknown.
    The weights have the same shapes for any count, so a mismatch would otherwise go unnoticed and
    give wrong outputs.
    """
    if trained_heads not in (None, config.num_attention_heads):
        raise InputError(
            f"num_attention_heads is {config.num_attention_heads} in the config file, but the "
            f"checkpoint was trained with {trained_heads}. Correct the file, or omit "
            "--bert_config_file and --albert_config_file to use the checkpoint's own config."
        )
    return config


def require_positions(config: BertConfig, length: int) -> None:
    """Raises `InputError` if the sequence length `length` exceeds `max_position_embeddings`."""
    if length > config.max_position_embeddings:
        raise InputError(
            f"--max_seq_length={length} exceeds max_position_embeddings, which is "
            f"{config.max_position_embeddings} in the model's config. Lower --max_seq_length."
        )


def init_name(flags: Flags, found: CheckpointInfo | None) -> Callable[[str], str]:
    """Returns a function that maps a variable's name to the name to warm-start it from.

    Names are unchanged, with one exception. With --init_from_group0, a variable of an ALBERT layer
    group that the checkpoint lacks maps to the same variable of group 0. `found` describes that
    checkpoint, and is None if the job has none.
    """

    def stored(name: str) -> str:
        if found and flags.init_from_group0 and name not in found.shapes:
            return re.sub(r"/group_\d+/", "/group_0/", name)
        return name

    return stored


def require_encoder(config: BertConfig, flags: Flags, found: CheckpointInfo | None) -> None:
    """Raises `InputError` if the checkpoint `found` lacks an encoder layer that `config` has.

    Fine-tuning would otherwise run on randomly initialized layers and produce a useless model. If
    `found` is None, nothing is checked. `flags` supplies --init_from_group0, which lets ALBERT's
    group 0 stand in for missing groups.
    """
    stored = init_name(flags, found)
    for block in config.blocks():
        if found and stored(f"{block.output}/kernel") not in found.shapes:
            raise InputError(
                f"the checkpoint {found.prefix} has no weights for {block.output}, so it does not "
                "cover the encoder that the config describes. Pass the config file that the "
                "checkpoint was trained with, or another --init_checkpoint."
            )


def require_no_more_layers(config: BertConfig, found: CheckpointInfo) -> None:
    """Raises `InputError` if the checkpoint `found` has more encoder layers than `config`.

    Feature extraction would otherwise take an inner layer for the last one, as with --layers=-1.
    """
    if f"bert/encoder/layer_{config.num_hidden_layers}/output/dense/kernel" in found.shapes:
        raise InputError(
            f"the checkpoint {found.prefix} has more than the config's {config.num_hidden_layers} "
            "layers. Set --bert_config_file to the config that the checkpoint was trained with."
        )


_USUAL_LENGTH = 128


@dataclass(frozen=True)
class ServingConfig:
    """The validated settings from which a BERT inference graph is built.

    Attributes:
        config: The model's architecture.
        length: The sequence length of the inputs.
        stated: All settings that were saved with the checkpoint, such as the labels and the
            pooling, in one dict.
    """

    config: BertConfig
    length: int
    stated: Mapping[str, Any]

    @classmethod
    def read(cls, config: Mapping[str, Any], settings: Mapping[str, Any]) -> "ServingConfig":
        """Returns a `ServingConfig` from the two dicts that are saved with a checkpoint.

        `config` describes the architecture, and `settings` holds the inference settings, such as
        `max_seq_length`. Raises `InputError` if the architecture or the length is invalid.
        """
        checked, length = from_manifest(config), settings.get("max_seq_length")
        if not isinstance(length, int) or not 0 < length <= checked.max_position_embeddings:
            raise invalid_manifest("max_seq_length")
        return cls(checked, length, {**config, **settings})


def define_export_flags(flags: FlagSet) -> None:
    """Defines BERT's flags for the programs that export a checkpoint or run an export."""
    flags.group("BERT")
    define_config_flags(flags)
    text.define_flags(flags)
    flags.integer(
        "max_seq_length",
        None,
        "Tokens in an input sequence. Default: the length saved with the checkpoint, or else 128.",
    )
    stored_head.define_flags(flags)
    embeddings.define_flags(flags)


def describe(found: CheckpointInfo, flags: Flags) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """Returns the two dicts from which an inference graph for the checkpoint `found` is built.

    The first has the architecture and the vocabulary's settings. The second has inference settings,
    such as `max_seq_length` and the pooling. The values come from the flags, and from what was
    saved with the checkpoint. Each task then adds the settings of its own output layer.

    Returns None if the checkpoint is not of a BERT or an ALBERT.
    """
    if "bert/embeddings/word_embeddings" not in found.shapes:
        return None
    if found.model and flags.bert_head:
        raise InputError(
            f"--bert_head is only for checkpoints of other programs. {found.prefix} was written "
            "by harness, which recorded its head. Remove --bert_head."
        )
    config = _config(found, flags)
    require_positions(config, flags.max_seq_length or 0)
    usual = min(_USUAL_LENGTH, config.max_position_embeddings)
    length = flags.max_seq_length or found.serving.get("max_seq_length", usual)
    stated = {**found.config, **dataclasses.asdict(config)}
    cases = [flags.do_lower_case, stated.get("do_lower_case"), text.release_case(found.prefix)]
    if all(case is None for case in cases):
        beside = assets.find(Path(found.prefix).parent, text.WORD_PIECES)
        cases += [text.vocabulary_case(flags, beside), True]
    stated["do_lower_case"] = next(case for case in cases if case is not None)
    pooling = embeddings.settings(flags, found.serving)
    settings = {**found.serving, "max_seq_length": length, **pooling}
    if given := text.Text.given(flags, stated["do_lower_case"]):
        given = given.as_used_by(found.config)
        stated.pop(hf_tokenizer.KEY, None)
        given.require_fit(config)
        stated.update(given.stated)
        settings["asset_files"] = {given.asset: str(given.path)}
    if not found.model:
        # The purpose of a checkpoint without a manifest is unknown, so also export the encoder's
        # outputs.
        settings["encoder_outputs"] = True
    return stated, settings


def row_names(flags: Flags, count: int, otherwise: list[str] | None = None) -> list[str]:
    """Returns a name for each of the `count` classes of an output layer.

    The names come from --labels_file, or else from the list `otherwise`, or else they are the class
    numbers. Raises `InputError` if the file does not have exactly `count` names.
    """
    if not flags.labels_file:
        return otherwise or list(map(str, range(count)))
    if len(names := labels.read(flags.labels_file)) != count:
        raise InputError(
            f"--labels_file: {flags.labels_file} has {len(names)} names, but the model's output "
            f"layer has {count} classes. List exactly {count} names, one per line."
        )
    return names


def _config(found: CheckpointInfo, flags: Flags) -> BertConfig:
    is_albert = any(name.startswith("bert/encoder/transformer/") for name in found.shapes)
    if given := _given_config(flags, is_albert):
        return _with_heads_as_trained(given, found.config.get("num_attention_heads"))
    if found.config:
        return from_manifest(found.config)
    for name in CONFIG_FILES:
        if (beside := Path(found.prefix).with_name(name)).exists():
            return _config_in(beside)
    raise InputError(
        f"{found.prefix} is a BERT checkpoint with no config beside it, and its weights do not "
        "reveal the number of attention heads or the activation function. Pass "
        f"--{'albert' if is_albert else 'bert'}_config_file."
    )
