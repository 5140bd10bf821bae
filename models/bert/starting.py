"""The model that a job starts from: its config, and its weights' names."""

import re
from collections.abc import Callable
from pathlib import Path

from harness.bundle import Found
from harness.checkpoints.heritage import Heritage
from harness.cli.flagset import Flags, FlagSet
from harness.errors import InputError
from harness.models.bert import config as configs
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


def read_config(flags: Flags, heritage: Heritage) -> BertConfig:
    if given := given_config(flags, flags.dialect == "albert"):
        return given
    for manifest in heritage.manifests():
        if manifest.model.startswith("bert."):
            return configs.from_manifest(manifest.config)
    if beside := heritage.file(*CONFIG_FILES):
        return config_in(beside)
    raise InputError(
        "--bert_config_file is required, since no checkpoint supplies the model's config. Give it, "
        "--albert_config_file, or --init_checkpoint=hf://google-bert/bert-base-uncased."
    )


def require_positions(config: BertConfig, length: int) -> None:
    if length > config.max_position_embeddings:
        raise InputError(
            f"--max_seq_length={length} exceeds max_position_embeddings, which is "
            f"{config.max_position_embeddings} in the model's config. Lower the flag."
        )


def init_name(flags: Flags, found: Found | None) -> Callable[[str], str]:
    def stored(name: str) -> str:
        if found and flags.init_from_group0 and name not in found.shapes:
            return re.sub(r"/group_\d+/", "/group_0/", name)
        return name

    return stored


def require_encoder(config: BertConfig, flags: Flags, found: Found | None) -> None:
    """Fine-tuning on random layers would run to its end, and be useless."""
    stored = init_name(flags, found)
    for block in config.blocks():
        if found and stored(f"{block.output}/kernel") not in found.shapes:
            raise InputError(
                f"{found.prefix} has no {block.output}, so it does not cover the encoder. Give "
                "the config that it was trained with, or another checkpoint."
            )
