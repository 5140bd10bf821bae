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
from harness.models.bert import config as configs
from harness.models.bert import embeddings, hf_tokenizer, stored_head, text
from harness.models.bert.config import AlbertConfig, BertConfig

CONFIG_FILES = {"bert_config.json": BertConfig, "albert_config.json": AlbertConfig}


def define_config_flags(flags: FlagSet) -> None:
    flags.input_file("bert_config_file", "BERT's JSON config. Default: the checkpoint's.")
    flags.input_file("albert_config_file", "The same for ALBERT.")


def define_flags(flags: FlagSet) -> None:
    define_config_flags(flags)
    flags.switch(
        "init_from_group0", False, "ALBERT: groups that --init_checkpoint lacks copy the first."
    )


def given_config(flags: Flags, is_albert: bool) -> BertConfig | None:
    if flags.bert_config_file and flags.albert_config_file:
        raise InputError("--bert_config_file and --albert_config_file are both given. Drop one.")
    if flags.albert_config_file:
        return AlbertConfig.read(flags.albert_config_file, "--albert_config_file")
    if flags.bert_config_file:
        return (AlbertConfig if is_albert else BertConfig).read(flags.bert_config_file)
    return None


def config_in(path: Path) -> BertConfig:
    return CONFIG_FILES[path.name].read(path, "the checkpoint's config")


def read_config(flags: Flags, saved: SavedConfig) -> BertConfig:
    if given := given_config(flags, "dialect" in flags and flags.dialect == "albert"):
        # On resuming, the runner refuses any change to the config.
        heads = None if saved.has_run else saved.stated("num_attention_heads")
        return _with_heads_as_trained(given, heads)
    for manifest in saved.manifests():
        if manifest.model.startswith("bert."):
            return configs.from_manifest(manifest.config)
    if beside := saved.file(*CONFIG_FILES):
        return config_in(beside)
    raise InputError(
        "--bert_config_file is required, since no checkpoint supplies the model's config. Give it, "
        "--albert_config_file, or --init_checkpoint=hf://google-bert/bert-base-uncased."
    )


def _with_heads_as_trained(config: BertConfig, trained_heads: int | None) -> BertConfig:
    """Weights fit any number of attention heads, and compute something else with another."""
    if trained_heads not in (None, config.num_attention_heads):
        raise InputError(
            f"num_attention_heads is {config.num_attention_heads} in the config file, but the "
            f"checkpoint was trained with {trained_heads}. Correct the file, or leave it out to "
            "use the checkpoint's own config."
        )
    return config


def require_positions(config: BertConfig, length: int) -> None:
    if length > config.max_position_embeddings:
        raise InputError(
            f"--max_seq_length={length} exceeds max_position_embeddings, which is "
            f"{config.max_position_embeddings} in the model's config. Lower the flag."
        )


def init_name(flags: Flags, found: CheckpointInfo | None) -> Callable[[str], str]:
    def stored(name: str) -> str:
        if found and flags.init_from_group0 and name not in found.shapes:
            return re.sub(r"/group_\d+/", "/group_0/", name)
        return name

    return stored


def require_encoder(config: BertConfig, flags: Flags, found: CheckpointInfo | None) -> None:
    """Fine-tuning on random layers would run to its end, and be useless."""
    stored = init_name(flags, found)
    for block in config.blocks():
        if found and stored(f"{block.output}/kernel") not in found.shapes:
            raise InputError(
                f"{found.prefix} has no {block.output}, so it does not cover the encoder. Give "
                "the config that it was trained with, or another checkpoint."
            )


def require_no_more_layers(config: BertConfig, found: CheckpointInfo) -> None:
    """With a config of fewer, "the last layer" would be another one."""
    if f"bert/encoder/layer_{config.num_hidden_layers}/output/dense/kernel" in found.shapes:
        raise InputError(
            f"{found.prefix} has more than the config's {config.num_hidden_layers} layers. Give "
            "the config that it was trained with."
        )


_USUAL_LENGTH = 128


@dataclass(frozen=True)
class ServingConfig:
    """What BERT's inference graphs are built from: `Job.config` and `Job.serving`, checked."""

    config: BertConfig
    length: int
    stated: Mapping[str, Any]

    @classmethod
    def read(cls, config: Mapping[str, Any], settings: Mapping[str, Any]) -> "ServingConfig":
        checked, length = configs.from_manifest(config), settings.get("max_seq_length")
        if not isinstance(length, int) or not 0 < length <= checked.max_position_embeddings:
            raise InputError("the checkpoint's manifest has no valid max_seq_length. Restore it.")
        return cls(checked, length, {**config, **settings})


def define_export_flags(flags: FlagSet) -> None:
    flags.group("BERT")
    define_config_flags(flags)
    text.define_flags(flags)
    flags.integer(
        "max_seq_length", None, "Tokens in an input. Default: the run's or the model's, or 128."
    )
    stored_head.define_flags(flags)
    embeddings.define_flags(flags)


def describe(found: CheckpointInfo, flags: Flags) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """The config and the serving settings that all of BERT's heads share."""
    if "bert/embeddings/word_embeddings" not in found.shapes:
        return None
    if found.model and flags.bert_head:
        raise InputError(f"--bert_head: {found.prefix} has a manifest that says. Drop the flag.")
    config = _config(found, flags)
    most = config.max_position_embeddings
    if (flags.max_seq_length or 0) > most:
        raise InputError(f"--max_seq_length exceeds the model's {most} positions. Lower it.")
    length = flags.max_seq_length or found.serving.get("max_seq_length", min(_USUAL_LENGTH, most))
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
        # Nothing says what such a checkpoint was frozen for, so it gets the encoder's outputs too.
        settings["encoder_outputs"] = True
    return stated, settings


def row_names(flags: Flags, count: int, otherwise: list[str] | None = None) -> list[str]:
    """A name for each row of a head: from --labels_file, or `otherwise`, or else its number."""
    if not flags.labels_file:
        return otherwise or list(map(str, range(count)))
    if len(names := labels.read(flags.labels_file)) != count:
        raise InputError(
            f"--labels_file: {flags.labels_file} has {len(names)} names, and the model's head has "
            f"{count} rows. Give one name a line for each row."
        )
    return names


def _config(found: CheckpointInfo, flags: Flags) -> BertConfig:
    is_albert = any(name.startswith("bert/encoder/transformer/") for name in found.shapes)
    if given := given_config(flags, is_albert):
        return _with_heads_as_trained(given, found.config.get("num_attention_heads"))
    if found.config:
        return configs.from_manifest(found.config)
    for name in CONFIG_FILES:
        if (beside := Path(found.prefix).with_name(name)).exists():
            return config_in(beside)
    raise InputError(
        f"{found.prefix} is a BERT, but shapes cannot tell its attention heads or its activation. "
        f"Give --{'albert' if is_albert else 'bert'}_config_file."
    )
