"""Converts BERT weights and configs to and from the format of Hugging Face `transformers`."""

import dataclasses
import json
import logging
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from harness.checkpoints.info import ConvertedWeights, HfCheckpoint
from harness.errors import InputError
from harness.models.bert import embeddings, hf_tokenizer, text
from harness.models.bert.config import AlbertConfig, BertConfig, from_manifest

log = logging.getLogger(__name__)

# Our activation names, mapped to Hugging Face's. Their "gelu" is the exact form, and ours is the
# tanh approximation.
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
# The first of these variables that a checkpoint has decides its `transformers` class.
_CLASSES = {
    "output_bias": "BertForSequenceClassification",
    "cls/tags/output_bias": "BertForTokenClassification",
    "cls/squad/output_bias": "BertForQuestionAnswering",
    "cls/predictions/output_bias": "BertForPreTraining",
}
_WORDS, _DECODER = "bert.embeddings.word_embeddings.weight", "cls.predictions.decoder"
_WITHOUT_POOLER = ("BertForQuestionAnswering", "BertForTokenClassification")
_MULTI_LABEL = "multi_label_classification"
# Default sequence lengths of the heads that never truncate a text: they split a long one into
# windows, or reject it.
_SERVING_LENGTHS = {"squad": 384, "tagger": 128, "pretraining": 128}
_POOLER, _SENTENCE_HEAD = "bert/pooler/", "cls/seq_relationship/"
# Constants that `transformers` stores among the weights.
_BUFFERS = ("bert.embeddings.position_ids", "bert.embeddings.token_type_ids")


def converter(head: str) -> Callable[[HfCheckpoint], ConvertedWeights | None]:
    """Returns a function that converts a Hugging Face BERT to harness's variable names and config.

    `head` names the task: "pretraining", "classifier", "squad" or "tagger". A BERT with no known
    task head counts as "pretraining". The function returns `ConvertedWeights`, or None if the model
    is not a BERT for that task. It writes no files.
    """

    def convert(source: HfCheckpoint) -> ConvertedWeights | None:
        if source.config.get("model_type") != "bert" or _head_of(source) != head:
            return None
        config = _our_config(source)
        stated, assets = dataclasses.asdict(config), {}
        vocabulary, tokenizer = hf_tokenizer.read(source, embeddings.adds_lower_case(source))
        if vocabulary:
            stated.update(text.describe(vocabulary, tokenizer["do_lower_case"]))
            assets[text.WORD_PIECES] = vocabulary
        stated.update(tokenizer)
        tensors, serving = _our_tensors(source, config, head)
        if head == "classifier":
            stated["labels"] = _labels(source, len(tensors["output_bias"]))
            stated["multi_label"] = source.config.get("problem_type") == _MULTI_LABEL
        if head == "tagger":
            stated["tags"] = _labels(source, len(tensors["cls/tags/output_bias"]))
        positions = config.max_position_embeddings
        length = _SERVING_LENGTHS.get(head) or hf_tokenizer.length(source, positions)
        serving["max_seq_length"] = min(length, positions)
        serving["heads"] = "cls/predictions/output_bias" in tensors
        serving.update(embeddings.read(source, positions))
        return ConvertedWeights(stated, serving, tensors, assets)

    return convert


def publish(ours: ConvertedWeights) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Converts `ours`, a harness BERT's weights, config and vocabulary, to Hugging Face's format.

    Returns the tensors under their `transformers` names, and the content of the config and
    tokenizer files by file name. It writes and uploads nothing. Raises `InputError` for an ALBERT.
    """
    config = from_manifest(ours.config)
    if isinstance(config, AlbertConfig):
        raise InputError(
            "only BERT can be exported to Hugging Face, and this checkpoint is an ALBERT. To "
            "export it in another format, use 'python -m harness.freeze'."
        )
    kind = next((name for key, name in _CLASSES.items() if key in ours.tensors), "BertModel")
    if kind == "BertForSequenceClassification" and "tags" in ours.config:
        kind = "BertForTokenClassification"
    untrained = ours.serving.get("untrained_outputs", ())
    left_out = [_POOLER] if kind in _WITHOUT_POOLER or "pooled_output" in untrained else []
    if kind == "BertForPreTraining" and "next_sentence_logits" in untrained:
        kind, left_out = "BertForMaskedLM", [*left_out, _SENTENCE_HEAD]
    tensors = {
        _their_name(name): x.T if name.endswith("/kernel") else x
        for name, x in ours.tensors.items()
        if not name.startswith(tuple(left_out))
    }
    stated = {
        "architectures": [kind],
        "model_type": "bert",
        **dataclasses.asdict(config),
        "hidden_act": _ACTIVATIONS[config.hidden_act],
    }
    stated["layer_norm_eps"] = stated.pop("norm_epsilon")
    if ours.config.get("multi_label") and kind != "BertModel":
        stated["problem_type"] = _MULTI_LABEL
    if kind.endswith("Classification"):
        labels = ours.config.get("tags") or ours.config["labels"] or ["score"]
        stated["id2label"] = dict(enumerate(labels))
        stated["label2id"] = {label: number for number, label in enumerate(labels)}
        stated["classifier_dropout"] = 0.1
    settings = {"config.json": stated, **embeddings.published(ours.serving, config.hidden_size)}
    others = {name: _json(content) for name, content in settings.items()}
    if vocabulary := ours.assets.get(text.WORD_PIECES):
        vocabulary, tokenizer = hf_tokenizer.published(vocabulary, ours.config)
        tokenizer["model_max_length"] = config.max_position_embeddings
        others.update({"vocab.txt": vocabulary, "tokenizer_config.json": _json(tokenizer)})
    else:
        log.warning(
            "the checkpoint has no vocabulary, so the export has no tokenizer. To include one, "
            "export again with --vocab_file."
        )
    return tensors, others


def _json(content: Any) -> bytes:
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
        raise InputError(
            f"{where} asks for relative positions or a decoder, which harness does not implement. "
            "Use a BERT encoder with absolute position embeddings."
        )
    activation = str(given.get("hidden_act", "gelu"))
    changes = {
        "hidden_act": _OUR_ACTIVATION.get(activation, activation),
        "norm_epsilon": given.get("layer_norm_eps", 1e-12),
    }
    return BertConfig.checked(
        {"vocab_size": 30522, "type_vocab_size": 2, **given, **changes}, where
    )


def _our_tensors(
    source: HfCheckpoint, config: BertConfig, head: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Converts the tensors of `source`, a Hugging Face BERT, to harness's names and shapes.

    Returns the tensors, and a dict of notes that a later export checks. The notes list the outputs
    that are untrained because `source` lacks the pooler or the next-sentence head, which then get
    initial values. They also name any weights of an unknown head, which are skipped. Neither case
    stops the import, because fine-tuning needs only the encoder. Any other missing weight raises
    `InputError`, as does a classifier's missing pooler.

    Args:
        source: The Hugging Face model.
        config: Its architecture.
        head: Its task: "pretraining", "classifier", "squad" or "tagger".
    """
    left = {}
    for name, tensor in source.tensors.items():
        name = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", name))
        left[re.sub(r"^(?=embeddings\.|encoder\.|pooler\.)", "bert.", name)] = tensor
    words = left.get(_WORDS, ())
    if not np.array_equal(left.pop(f"{_DECODER}.weight", words), words):
        raise InputError(
            f"{source.name} has a masked-LM output matrix that differs from its word embeddings, "
            "and harness supports only tied weights. Use a BERT that was trained with "
            "tie_word_embeddings=true."
        )
    if f"{_DECODER}.bias" in left:
        left.setdefault("cls.predictions.bias", left.pop(f"{_DECODER}.bias"))
    left = {name: tensor for name, tensor in left.items() if name not in _BUFFERS}
    names = _weight_names(config, head, has_words="cls.predictions.bias" in left)
    tensors, initial = {}, _initial_values(config)
    for name in names:
        if (found := left.pop(_their_name(name), None)) is not None:
            tensors[name] = (found.T if name.endswith("/kernel") else found).astype(np.float32)
        elif name not in initial or head == "classifier":
            raise InputError(
                f"{source.name} has no {_their_name(name)} among its weights, but the model in "
                "its config.json needs that tensor. Check that config.json matches the weights, "
                "or download the model again."
            )
    absent = sorted(set(names) - set(tensors))
    serving: dict[str, Any] = {}
    if absent:
        has_pooler = not any(name.startswith(_POOLER) for name in absent)
        serving["untrained_outputs"] = ["next_sentence_logits", "pooled_output"][: 2 - has_pooler]
    # Some fine-tuned models still hold the pretraining heads, which nothing reads.
    unused = ("cls.predictions.", "cls.seq_relationship.")
    if others := ", ".join(sorted(name for name in left if not name.startswith(unused))[:8]):
        log.warning(
            "%s: skipped the weights %s, which are in no supported head.", source.name, others
        )
        serving[embeddings.UNSUPPORTED] = f"has a head with the weights {others}"
    return {**tensors, **{name: initial[name] for name in absent}}, serving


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
    """Returns initial values for the pooler and next-sentence head, which some models lack."""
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
    """Returns the names of `count` classes, from `id2label` in the Hugging Face model's config.

    A class without a name gets its number. If `count` is 1, which means regression, the list is
    empty.
    """
    names = source.config.get("id2label")
    names = names if isinstance(names, dict) else {}
    return [str(names.get(str(n), n)) for n in range(count)] if count > 1 else []
