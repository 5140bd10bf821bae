"""What an export needs to know of a BERT checkpoint, whoever wrote it."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.bundle import Found
from harness.cli.flagset import Flags, FlagSet
from harness.errors import InputError
from harness.models.bert import config as configs
from harness.models.bert import starting, text
from harness.models.bert.config import BertConfig

_USUAL_LENGTH = 128


@dataclass(frozen=True)
class Stored:
    """`Job.config` and `Job.serving`, checked."""

    config: BertConfig
    length: int
    stated: Mapping[str, Any]

    @classmethod
    def read(cls, config: Mapping[str, Any], settings: Mapping[str, Any]) -> "Stored":
        checked, length = configs.from_manifest(config), settings.get("max_seq_length")
        if not isinstance(length, int) or not 0 < length <= checked.max_position_embeddings:
            raise InputError("the checkpoint's manifest has no valid max_seq_length. Restore it.")
        return cls(checked, length, {**config, **settings})


def define_flags(flags: FlagSet) -> None:
    flags.group("BERT")
    starting.define_config_flags(flags)
    text.define_flags(flags)
    flags.integer("max_seq_length", None, "Tokens in an input. Default: the run's, or 128.")


def describe(found: Found, flags: Flags) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """The config and the serving settings that all of BERT's heads share."""
    if "bert/embeddings/word_embeddings" not in found.shapes:
        return None
    config = _config(found, flags)
    most = config.max_position_embeddings
    if (flags.max_seq_length or 0) > most:
        raise InputError(f"--max_seq_length exceeds the model's {most} positions. Lower it.")
    length = flags.max_seq_length or found.serving.get("max_seq_length", min(_USUAL_LENGTH, most))
    stated = {**found.config, **dataclasses.asdict(config)}
    cases = (flags.do_lower_case, stated.get("do_lower_case"), text.release_case(found.prefix))
    stated["do_lower_case"] = next(case for case in (*cases, True) if case is not None)
    settings = {**found.serving, "max_seq_length": length}
    if given := text.Text.given(flags, stated["do_lower_case"]):
        given.require_fit(config)
        stated.update(given.stated)
        settings["asset_files"] = {given.asset: str(given.path)}
    if not found.model:
        # Nothing says what such a checkpoint was frozen for, so it gets the encoder's outputs too.
        settings["encoder_outputs"] = True
    return stated, settings


def _config(found: Found, flags: Flags) -> BertConfig:
    is_albert = any(name.startswith("bert/encoder/transformer/") for name in found.shapes)
    if given := starting.given_config(flags, is_albert):
        return given
    if found.config:
        return configs.from_manifest(found.config)
    for name in starting.CONFIG_FILES:
        if (beside := Path(found.prefix).with_name(name)).exists():
            return starting.config_in(beside)
    raise InputError(
        f"{found.prefix} is a BERT, but shapes cannot tell its attention heads or its activation. "
        f"Give --{'albert' if is_albert else 'bert'}_config_file."
    )
