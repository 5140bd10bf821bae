"""The settings that turn BERT's token outputs into one embedding for each text.

They come from the flags, or from the files that `sentence-transformers` saves with a model.
"""

from collections.abc import Mapping
from typing import Any

from harness.checkpoints import hub
from harness.checkpoints.info import HfCheckpoint
from harness.cli.flagset import Flags, FlagSet
from harness.errors import InputError
from harness.models.bert import hf_tokenizer
from harness.storage import files

# The value of --pooling that asks for the encoder's own outputs, with no head.
NONE = "none"
# The serving setting that holds the reason why an imported model's outputs cannot be reproduced.
UNSUPPORTED = "unsupported"
# Each pooling mode and its key in older sentence-transformers configs, in the order that their
# results are concatenated.
_MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_MODULES = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
_MAX_MODULES_BYTES = 1 << 20


def define_flags(flags: FlagSet) -> None:
    """Defines --pooling and --normalize_embeddings."""
    flags.choice(
        "pooling",
        None,
        (*_MODES, NONE),
        "How to combine the token outputs of a text into one embedding. 'none' returns the "
        "encoder's outputs unpooled. Default: the setting of an imported sentence-transformers "
        "model.",
    )
    flags.switch(
        "normalize_embeddings",
        None,
        "Scale each embedding to an L2 norm of 1. Default: the setting of an imported "
        "sentence-transformers model.",
    )


def settings(flags: Flags, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a dict of `pooling` and `normalize_embeddings`, or {} if pooling is not specified.

    Each value comes from the flag of that name, or else from `stored`, the inference settings that
    were saved with the checkpoint. Raises `InputError` if `stored` marks an imported model as not
    reproducible and --pooling is unset, or if --normalize_embeddings is given without pooling.
    """
    if stored.get(UNSUPPORTED) and not flags.pooling:
        raise InputError(
            f"the imported model {stored[UNSUPPORTED]}. harness cannot reproduce that, so its "
            "outputs would differ from the original model's. To use only the model's encoder, "
            "pass --pooling, for example --pooling=mean."
        )
    pooling, normalizes = flags.pooling or stored.get("pooling"), flags.normalize_embeddings
    if normalizes and pooling in (None, NONE):
        raise InputError(
            "--normalize_embeddings has no effect without pooling. Add --pooling=mean or "
            "--pooling=cls, or remove --normalize_embeddings."
        )
    normalizes = stored.get("normalize_embeddings", False) if normalizes is None else normalizes
    return {"pooling": pooling, "normalize_embeddings": normalizes} if pooling else {}


def modes(pooling: Mapping[str, Any]) -> list[str]:
    """Returns the pooling modes, such as ["cls", "mean"], whose results make up an embedding.

    `pooling` is a dict of settings, whose "pooling" entry lists the modes with commas. The result
    is empty if that entry is missing or "none".
    """
    return [mode for mode in str(pooling.get("pooling") or NONE).split(",") if mode != NONE]


def read(source: HfCheckpoint, positions: int) -> dict[str, Any]:
    """Returns the pooling and length settings of `source`, a `sentence-transformers` model.

    The result is empty for any other Hugging Face model, and for one that has only a Transformer
    module. If harness cannot reproduce the model's embeddings, the reason is under the key
    `UNSUPPORTED`. The length is capped at `positions`, the model's `max_position_embeddings`.
    """
    if hub.MODULES not in source.files:
        return {}
    modules = _modules(source)
    kinds = [kind for kind, _ in modules]
    if kinds == ["Transformer"]:
        return {}
    encoder, pooling, whole = (
        hf_tokenizer.read_json(source, name)
        for name in (hub.ENCODER_CONFIG, hub.POOLING_CONFIG, hub.SENTENCE_CONFIG)
    )
    length = encoder.get("max_seq_length")
    if not (isinstance(length, int) and length > 2):
        length = hf_tokenizer.length(source, positions)
    found: dict[str, Any] = {"max_seq_length": min(length, positions)}
    named = pooling.get("pooling_mode") or [x for x, key in _MODES.items() if pooling.get(key)]
    named = [str(x) for x in named or ["mean"]] if isinstance(named, list) else [str(named)]
    prompts = whole.get("prompts")
    if kinds not in (list(_MODULES), list(_MODULES)[:2]):
        found[UNSUPPORTED] = f"has the modules {', '.join(kinds)}"
    elif modules[:2] != list(_MODULES.items())[:2] or not pooling:
        found[UNSUPPORTED] = f"has its pooling settings elsewhere than in {hub.POOLING_CONFIG}"
    elif unknown := set(named) - _MODES.keys():
        found[UNSUPPORTED] = f"has the pooling mode {min(unknown)[:40]}"
    elif isinstance(prompts, dict) and prompts.get(str(whole.get("default_prompt_name"))):
        found[UNSUPPORTED] = "puts a prompt before every text"
    elif whole.get("truncate_dim"):
        found[UNSUPPORTED] = "keeps only a part of each embedding (truncate_dim)"
    else:
        found.update(pooling=",".join(named), normalize_embeddings="Normalize" in kinds)
    return found


def adds_lower_case(source: HfCheckpoint) -> bool:
    """Returns whether a `sentence-transformers` model lowercases text before tokenizing it."""
    return bool(hf_tokenizer.read_json(source, hub.ENCODER_CONFIG).get("do_lower_case"))


def published(serving: Mapping[str, Any], width: int) -> dict[str, Any]:
    """Returns the JSON files, by name, that let `sentence-transformers` load an exported model.

    The result is empty if the model has no pooling.

    Args:
        serving: The model's `pooling`, `normalize_embeddings` and `max_seq_length` settings.
        width: The hidden size.
    """
    if not (named := modes(serving)):
        return {}
    used = list(_MODULES.items())[: 3 if serving["normalize_embeddings"] else 2]
    pooling = {key: mode in named for mode, key in _MODES.items()}
    # Every version of the library reads the boolean keys, but they cannot express another order.
    is_in_order = named == [mode for mode in _MODES if mode in named]
    return {
        hub.MODULES: [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for n, (kind, path) in enumerate(used)
        ],
        hub.ENCODER_CONFIG: {"max_seq_length": serving["max_seq_length"], "do_lower_case": False},
        hub.POOLING_CONFIG: {
            "word_embedding_dimension": width,
            **(pooling if is_in_order else {"pooling_mode": named}),
        },
    }


def _modules(source: HfCheckpoint) -> list[tuple[str, str]]:
    """Returns the class name and folder of each module listed in `modules.json`.

    A class from outside `sentence-transformers` keeps its fully qualified name.
    """
    path = source.files[hub.MODULES]
    content = "\n".join(files.read_lines(path, source.name, _MAX_MODULES_BYTES))
    listed = files.parse_json_object(f'{{"modules": {content}}}', str(path))["modules"]
    if not (isinstance(listed, list) and all(isinstance(module, dict) for module in listed)):
        raise InputError(
            f"{path} must hold a JSON list of module objects, but does not. Download the model "
            "again, or save it again with sentence-transformers."
        )
    found = []
    for module in listed:
        kind = str(module.get("type"))
        is_known = kind.startswith("sentence_transformers.")
        found.append((kind.rpartition(".")[2] if is_known else kind, str(module.get("path", ""))))
    return found
