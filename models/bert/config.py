"""`bert_config.json`."""

import dataclasses
import difflib
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from harness import files
from harness.errors import InputError

log = logging.getLogger(__name__)

_ACTIVATIONS = ("gelu", "relu", "tanh", "linear")
MAX_LAYERS = 1000
MAX_TENSOR_VALUES = 2**31 - 1


@dataclass(frozen=True)
class BertConfig:
    vocab_size: int
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: str = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    max_position_embeddings: int = 512
    type_vocab_size: int = 16
    initializer_range: float = 0.02

    @classmethod
    def read(cls, path: str) -> "BertConfig":
        content = files.read_json_object(path, "--bert_config_file")
        return cls.checked(content, f"--bert_config_file: {path}")

    @classmethod
    def checked(cls, content: Mapping[str, Any], where: str) -> "BertConfig":
        kinds = {field.name: field.type for field in dataclasses.fields(cls)}
        for key in content.keys() - kinds.keys():
            # Released configs carry other keys, so only a near miss is worth a warning.
            absent = kinds.keys() - content.keys()
            if nearest := difflib.get_close_matches(key.lower(), absent, 1, cutoff=0.85):
                log.warning("%s: %r is ignored. Did you mean %r?", where, key, nearest[0])
        if "vocab_size" not in content:
            raise InputError(f"{where} has no 'vocab_size'. Add the size of the vocabulary.")
        given = {key: content[key] for key in kinds if key in content}
        config = cls(**{key: _value(key, x, kinds[key], where) for key, x in given.items()})
        if config.hidden_size % config.num_attention_heads:
            raise InputError(
                f"{where}: hidden_size {config.hidden_size} is not a multiple of "
                f"num_attention_heads {config.num_attention_heads}. Change one of them."
            )
        widest = max(value for value in vars(config).values() if isinstance(value, int))
        if config.num_hidden_layers > MAX_LAYERS or widest * config.hidden_size > MAX_TENSOR_VALUES:
            raise InputError(
                f"{where} is over the limit of {MAX_LAYERS} layers or {MAX_TENSOR_VALUES:,} "
                "values in a matrix. Check its sizes."
            )
        return config


def _value(key: str, value: Any, kind: object, where: str) -> Any:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if kind is int:
        expected = "a whole number above 0"
        if is_number and value >= 1 and value % 1 == 0:
            return int(value)
    elif kind is float:
        expected = "a number from 0 to below 1"
        if is_number and 0 <= value < 1:
            return float(value)
    else:
        expected = f"one of {', '.join(_ACTIVATIONS)}"
        if (name := str(value or "linear").lower()) in _ACTIVATIONS:
            return name
    raise InputError(f"{where}: {key} is {repr(value)[:60]}. Give {expected}.")
