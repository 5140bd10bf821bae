"""BERT and its heads under the names of Hugging Face `transformers`, in both directions."""

import dataclasses
import json
import logging
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from harness.checkpoints.info import ConvertedWeights, HfCheckpoint
from harness.errors import InputError
from harness.models.bert import config as configs
from harness.models.bert import text
from harness.models.bert.config import AlbertConfig, BertConfig
from harness.models.bert.tokenization import MAX_VOCABULARY_BYTES
from harness.storage import files

log = logging.getLogger(__name__)

# Ours, and theirs. Their plain "gelu" is the exact form, and ours the approximation.
_ACTIVATIONS = {
    "gelu_erf": "gelu",
    "gelu": "gelu_new",
    "relu": "relu",
    "tanh": "tanh",
    "linear": "linear",
}
_OUR_ACTIVATION = {
    **{theirs: ours for ours, theirs in _ACTIVATIONS.items()},
    **{"gelu_python": "gelu_erf", "gelu_pytorch_tanh": "gelu", "gelu_fast": "gelu"},
}
_HEADS = {
    "output_weights": "classifier.weight",
    "output_bias": "classifier.bias",
    "cls/tags/output_weights": "classifier.weight",
    "cls/tags/output_bias": "classifier.bias",
    "cls/squad/output_weights": "qa_outputs.weight",
    "cls/squad/output_bias": "qa_outputs.bias",
    "cls/predictions/output_bias": "cls.predictions.bias",
    "cls/seq_relationship/output_weights": "cls.seq_relationship.weight",
    "cls/seq_relationship/output_bias": "cls.seq_relationship.bias",
}
# The first of these that a checkpoint has tells its class.
_CLASSES = {
    "output_bias": "BertForSequenceClassification",
    "cls/tags/output_bias": "BertForTokenClassification",
    "cls/squad/output_bias": "BertForQuestionAnswering",
    "cls/predictions/output_bias": "BertForPreTraining",
}
_WORDS, _DECODER = "bert.embeddings.word_embeddings.weight", "cls.predictions.decoder"
_WITHOUT_POOLER = ("BertForQuestionAnswering", "BertForTokenClassification")
_MULTI_LABEL = "multi_label_classification"
_SERVING_LENGTHS = {"squad": 384, "classifier": 128, "tagger": 128, "pretraining": 128}


def converter(head: str) -> Callable[[HfCheckpoint], ConvertedWeights | None]:
    def convert(source: HfCheckpoint) -> ConvertedWeights | None:
        if source.config.get("model_type") != "bert" or _head_of(source) != head:
            return None
        config = _our_config(source)
        stated, assets = dataclasses.asdict(config), _vocabulary(source)
        if assets:
            stated.update(text.describe(assets[text.WORD_PIECES], _is_uncased(source)))
        tensors = _our_tensors(source, config, head)
        if head == "classifier":
            stated["labels"] = _labels(source, len(tensors["output_bias"]))
            stated["multi_label"] = source.config.get("problem_type") == _MULTI_LABEL
        if head == "tagger":
            stated["tags"] = _labels(source, len(tensors["cls/tags/output_bias"]))
        length = min(_SERVING_LENGTHS[head], config.max_position_embeddings)
        serving = {"max_seq_length": length, "heads": "cls/predictions/output_bias" in tensors}
        return ConvertedWeights(stated, serving, tensors, assets)

    return convert


def publish(ours: ConvertedWeights) -> tuple[dict[str, Any], dict[str, bytes]]:
    config = configs.from_manifest(ours.config)
    if isinstance(config, AlbertConfig):
        raise InputError(
            "only BERT can be exported to Hugging Face. Use harness.freeze for ALBERT."
        )
    kind = next((name for key, name in _CLASSES.items() if key in ours.tensors), "BertModel")
    kind = "BertForTokenClassification" if "tags" in ours.config else kind
    if ours.serving.get("pooling"):
        raise InputError("--pooling is for harness.freeze. Drop it.")
    tensors = {
        _their_name(name): x.T if name.endswith("/kernel") else x
        for name, x in ours.tensors.items()
        if not (kind in _WITHOUT_POOLER and name.startswith("bert/pooler/"))
    }
    stated = {
        "architectures": [kind],
        "model_type": "bert",
        **dataclasses.asdict(config),
        "hidden_act": _ACTIVATIONS[config.hidden_act],
    }
    stated["layer_norm_eps"] = stated.pop("norm_epsilon")
    if ours.config.get("multi_label"):
        stated["problem_type"] = _MULTI_LABEL
    if kind.endswith("Classification"):
        labels = ours.config.get("tags") or ours.config["labels"] or ["score"]
        stated["id2label"] = dict(enumerate(labels))
        stated["label2id"] = {label: number for number, label in enumerate(labels)}
        stated["classifier_dropout"] = 0.1
    others = {"config.json": _json(stated)}
    if vocabulary := ours.assets.get(text.WORD_PIECES):
        tokenizer = {
            "tokenizer_class": "BertTokenizer",
            "do_lower_case": ours.config["do_lower_case"],
            "model_max_length": config.max_position_embeddings,
        }
        others.update({"vocab.txt": vocabulary, "tokenizer_config.json": _json(tokenizer)})
    else:
        log.warning("the checkpoint has no vocabulary, so there is no tokenizer. Add --vocab_file.")
    return tensors, others


def _json(content: Mapping[str, Any]) -> bytes:
    return f"{json.dumps(content, indent=2)}\n".encode()


def _their_name(name: str) -> str:
    dotted = re.sub(r"/layer_(\d+)", r"/layer/\1", name).replace("/", ".")
    dotted = re.sub(r"\.(kernel|gamma)$|(?<=_embeddings)$", ".weight", dotted)
    return _HEADS.get(name, re.sub(r"\.beta$", ".bias", dotted))


def _head_of(source: HfCheckpoint) -> str:
    if "qa_outputs.weight" in source.tensors:
        return "squad"
    # Token and multiple-choice classifiers give their last layer the same name.
    kinds = str(source.config.get("architectures") or "SequenceClassification")
    heads = {"SequenceClassification": "classifier", "TokenClassification": "tagger"}
    found = (head for name, head in heads.items() if name in kinds)
    return next(found, "pretraining") if "classifier.weight" in source.tensors else "pretraining"


def _our_config(source: HfCheckpoint) -> BertConfig:
    given, where = source.config, f"the config.json of {source.name}"
    if given.get("position_embedding_type", "absolute") != "absolute" or given.get("is_decoder"):
        raise InputError(f"{where} has relative positions or a decoder. Give a plain BERT.")
    activation = str(given.get("hidden_act", "gelu"))
    changes = {
        "hidden_act": _OUR_ACTIVATION.get(activation, activation),
        "norm_epsilon": given.get("layer_norm_eps", 1e-12),
    }
    return BertConfig.checked(
        {"vocab_size": 30522, "type_vocab_size": 2, **given, **changes}, where
    )


def _our_tensors(source: HfCheckpoint, config: BertConfig, head: str) -> dict[str, Any]:
    left = {}
    for name, tensor in source.tensors.items():
        name = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", name))
        left[re.sub(r"^(?=embeddings\.|encoder\.|pooler\.)", "bert.", name)] = tensor
    words = left.get(_WORDS, ())
    if not np.array_equal(left.pop(f"{_DECODER}.weight", words), words):
        raise InputError(f"{source.name} has an output matrix of its own. Give a plain BERT.")
    if f"{_DECODER}.bias" in left:
        left.setdefault("cls.predictions.bias", left.pop(f"{_DECODER}.bias"))
    left.pop("bert.embeddings.position_ids", None)
    names = _weight_names(config, head, has_words="cls.predictions.bias" in left)
    tensors, initial = {}, _initial_values(config)
    for name in names:
        if (found := left.pop(_their_name(name), None)) is not None:
            tensors[name] = (found.T if name.endswith("/kernel") else found).astype(np.float32)
        elif name not in initial:
            raise InputError(f"{source.name} has no {_their_name(name)}. Give a whole BERT.")
    if (absent := sorted(set(names) - set(tensors))) and head not in ("squad", "tagger"):
        log.warning("%s lacks %s, which get initial values.", source.name, ", ".join(absent))
    if left:
        log.warning(
            "%s: %s cannot be used, and are left out.", source.name, ", ".join(sorted(left)[:8])
        )
    return {**tensors, **{name: initial[name] for name in absent}}


def _weight_names(config: BertConfig, head: str, has_words: bool) -> list[str]:
    dense, norms = ["bert/pooler/dense"], ["bert/embeddings/LayerNorm"]
    names = [f"bert/embeddings/{kind}_embeddings" for kind in ("word", "token_type", "position")]
    for block in config.blocks():
        parts = ("self/query", "self/key", "self/value", "output/dense")
        dense += [
            *(f"{block.attention}/{part}" for part in parts),
            block.intermediate,
            block.output,
        ]
        norms += [block.attention_norm, block.output_norm]
    scores = {"classifier": [""], "squad": ["cls/squad/"], "tagger": ["cls/tags/"]}.get(head, [])
    if head == "pretraining" and has_words:
        scores.append("cls/seq_relationship/")
        names.append("cls/predictions/output_bias")
        dense.append("cls/predictions/transform/dense")
        norms.append("cls/predictions/transform/LayerNorm")
    names += [f"{prefix}output_{part}" for prefix in scores for part in ("weights", "bias")]
    names += [f"{scope}/{part}" for scope in dense for part in ("kernel", "bias")]
    return names + [f"{scope}/{part}" for scope in norms for part in ("gamma", "beta")]


def _initial_values(config: BertConfig) -> dict[str, Any]:
    """For the layers that some of their classes leave out."""
    size, random = config.hidden_size, np.random.default_rng(0)
    values = {
        "bert/pooler/dense/kernel": random.normal(0, config.initializer_range, (size, size)),
        "bert/pooler/dense/bias": np.zeros(size),
        "cls/seq_relationship/output_weights": random.normal(
            0, config.initializer_range, (2, size)
        ),
        "cls/seq_relationship/output_bias": np.zeros(2),
    }
    return {name: value.astype(np.float32) for name, value in values.items()}


def _labels(source: HfCheckpoint, count: int) -> list[str]:
    """None, for regression."""
    names = source.config.get("id2label")
    names = names if isinstance(names, dict) else {}
    return [str(names.get(str(n), n)) for n in range(count)] if count > 1 else []


def _vocabulary(source: HfCheckpoint) -> dict[str, bytes]:
    if path := source.files.get("vocab.txt"):
        return text.Text(text.WORD_PIECES, path, True).assets
    model = _read(source, "tokenizer.json").get("model")
    ids = (
        model.get("vocab") if isinstance(model, dict) and model.get("type") == "WordPiece" else None
    )
    if not isinstance(ids, dict) or set(map(str, ids.values())) != set(map(str, range(len(ids)))):
        log.warning("%s has no WordPiece vocabulary, so text will need --vocab_file.", source.name)
        return {}
    return {text.WORD_PIECES: "".join(f"{x}\n" for x in sorted(ids, key=ids.__getitem__)).encode()}


def _is_uncased(source: HfCheckpoint) -> bool:
    stated = _read(source, "tokenizer_config.json")
    lower_case = bool(stated.get("do_lower_case", True))
    strips_accents = stated.get("strip_accents") in (None, lower_case)
    if not strips_accents or stated.get("tokenize_chinese_chars") is False:
        log.warning("%s treats accents or Chinese otherwise than BERT's tokenizer.", source.name)
    return lower_case


def _read(source: HfCheckpoint, name: str) -> dict[str, Any]:
    path = source.files.get(name)
    return files.read_json_object(path, source.name, MAX_VOCABULARY_BYTES) if path else {}
