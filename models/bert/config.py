"""Reads and validates the model architecture in `bert_config.json` or `albert_config.json`."""

import dataclasses
import difflib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from harness.errors import InputError
from harness.storage import files

_ACTIVATIONS = ("gelu", "gelu_erf", "relu", "tanh", "linear")
# The config keys of DistilBERT, GPT-2, XLNet and T5. Without a check for them, such a config would
# be read as BERT-Base.
_OTHER_SPELLINGS = {
    "hidden_size": {"dim", "d_model", "n_embd", "emb_dim"},
    "num_hidden_layers": {"n_layers", "n_layer", "num_layers", "encoder_layers"},
    "num_attention_heads": {"n_heads", "n_head", "num_heads"},
}
MAX_LAYERS = 1000
MAX_TENSOR_VALUES = 2**31 - 1


class Block(NamedTuple):
    """The variable scope names of the layers in one Transformer block."""

    attention: str
    attention_norm: str
    intermediate: str
    output: str
    output_norm: str


@dataclass(frozen=True)
class BertConfig:
    """BERT's architecture, with the keys and defaults of Google's `bert_config.json`."""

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
    # The originals have no such key, and ignore Hugging Face's `layer_norm_eps`.
    norm_epsilon: float = 1e-12

    @property
    def embedding_width(self) -> int:
        """The size of a token embedding. In BERT it equals the hidden size."""
        return self.hidden_size

    def blocks(self) -> list["Block"]:
        """Returns the variable scopes of each Transformer block, in the order that they run."""
        return [
            Block(
                f"{layer}/attention",
                f"{layer}/attention/output/LayerNorm",
                f"{layer}/intermediate/dense",
                f"{layer}/output/dense",
                f"{layer}/output/LayerNorm",
            )
            for layer in map("bert/encoder/layer_{}".format, range(self.num_hidden_layers))
        ]

    def forward_flops(self, length: int) -> float:
        """Returns the FLOPs of the encoder's forward matmuls for a sequence of `length` tokens.

        Padding counts in full, even where the implementation skips it.
        """
        hidden = self.hidden_size
        per_token = hidden * (4 * hidden + 2 * self.intermediate_size + 2 * length)
        return 2.0 * len(self.blocks()) * length * per_token

    @classmethod
    def read(cls, path: str | Path, flag: str = "--bert_config_file") -> "BertConfig":
        """Reads and validates a JSON config file. Error messages name the file and `flag`."""
        return cls.checked(files.read_json_object(path, flag), f"{flag}: {path}")

    @classmethod
    def checked(cls, content: Mapping[str, Any], where: str) -> "BertConfig":
        """Returns parsed JSON as a config, or raises `InputError` if it is not a valid one.

        Unknown keys are ignored, unless they look like typos or like another architecture's keys.

        Args:
            content: The keys and values of a config file.
            where: Describes where `content` came from, for error messages.
        """
        kinds = {field.name: field.type for field in dataclasses.fields(cls)}
        for ours, others in _OTHER_SPELLINGS.items():
            if ours not in content and (theirs := content.keys() & others):
                raise InputError(
                    f"{where} is the config of another kind of model "
                    f"({str(content.get('model_type', 'not BERT'))[:40]}): it has the key "
                    f"{min(theirs)!r} in place of {ours!r}. Use a BERT or ALBERT config."
                )
        for key in content.keys() - kinds.keys():
            # Released configs have extra keys, so only a near match is reported as a typo.
            absent = kinds.keys() - content.keys()
            if nearest := difflib.get_close_matches(key.lower(), absent, 1, cutoff=0.85):
                raise InputError(
                    f"{where} has the unknown key {key!r} and lacks {nearest[0]!r}, which looks "
                    "like a typo. Correct the spelling. If the key is intended, add "
                    f"{nearest[0]!r} too."
                )
        if "vocab_size" not in content:
            raise InputError(f"{where} has no 'vocab_size'. Add it, as the number of tokens.")
        given = {key: content[key] for key in kinds if key in content}
        config = cls(**{key: _value(key, x, kinds[key], where) for key, x in given.items()})
        if config.hidden_size % config.num_attention_heads:
            raise InputError(
                f"{where}: hidden_size {config.hidden_size} is not a multiple of "
                f"num_attention_heads {config.num_attention_heads}. Change one of the two."
            )
        widest = max(value for value in vars(config).values() if isinstance(value, int))
        layers = config.num_hidden_layers * getattr(config, "inner_group_num", 1)
        width = max(config.hidden_size, config.embedding_width)
        if layers > MAX_LAYERS or widest * width > MAX_TENSOR_VALUES:
            raise InputError(
                f"{where} describes a model over the limit of {MAX_LAYERS} layers or "
                f"{MAX_TENSOR_VALUES:,} values in one weight matrix. Reduce its sizes."
            )
        return config


@dataclass(frozen=True)
class AlbertConfig(BertConfig):
    """ALBERT's architecture: BERT with smaller embeddings and weights shared across layers."""

    hidden_size: int = 4096
    num_attention_heads: int = 64
    intermediate_size: int = 16384
    hidden_dropout_prob: float = 0.0
    attention_probs_dropout_prob: float = 0.0
    type_vocab_size: int = 2
    embedding_size: int = 128
    num_hidden_groups: int = 1
    inner_group_num: int = 1

    @property
    def embedding_width(self) -> int:
        return self.embedding_size

    def blocks(self) -> list[Block]:
        """Returns the variable scopes of each block. Blocks that share weights repeat a scope."""
        count = self.num_hidden_layers
        # Divide in floating point, as the original does. Integer division would assign other groups
        # at some depths.
        groups = (int(layer / count * self.num_hidden_groups) for layer in range(count))
        scopes = (
            f"bert/encoder/transformer/group_{group}/inner_group_{inner}"
            for group in groups
            for inner in range(self.inner_group_num)
        )
        return [
            Block(
                f"{scope}/attention_1",
                f"{scope}/LayerNorm",
                f"{scope}/ffn_1/intermediate/dense",
                f"{scope}/ffn_1/intermediate/output/dense",
                f"{scope}/LayerNorm_1",
            )
            for scope in scopes
        ]


def from_manifest(content: Mapping[str, Any]) -> BertConfig:
    """Returns a validated `BertConfig` or `AlbertConfig`, whichever the keys of `content` imply.

    `content` is the config dict from a manifest, the JSON file that is saved with each checkpoint.
    """
    kind = AlbertConfig if "num_hidden_groups" in content else BertConfig
    return kind.checked(content, "the checkpoint's manifest")


def _value(key: str, value: Any, kind: object, where: str) -> Any:
    """Validates the `value` of the config entry `key`, and returns it converted to the type `kind`.

    An int must be positive, a float must be in [0, 1), and a str must name an activation function.
    Otherwise it raises `InputError`, with `where` as the name of the config's file.
    """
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
    raise InputError(f"{where}: {key} must be {expected}, but is {repr(value)[:60]}. Correct it.")
