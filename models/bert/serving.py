"""BERT's inference graph, and text as its input."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from harness import files
from harness.bundle import Input, Predictor, Serving, ToInputs
from harness.cli.flagset import Flags, require
from harness.compat import Tensor, tf
from harness.data.discovery import FilePatterns
from harness.errors import InputError
from harness.export.graph import Runner
from harness.models.bert import pretrain, pretrain_model
from harness.models.bert.config import BertConfig
from harness.models.bert.encoder import Encoder
from harness.models.bert.layers import Layers
from harness.models.bert.layout import Dense
from harness.models.bert.tokenization import Tokenizer, read_vocabulary
from harness.nn.compute import Compute

_INPUTS = ("input_ids", "input_mask", "segment_ids")


def serving(config: BertConfig, length: int, heads: bool) -> Serving:
    """`heads` says whether the checkpoint has the two of pretraining."""

    def sample(batch: int, random: np.random.Generator) -> dict[str, Any]:
        mask = np.arange(length) < random.integers(1, length + 1, (batch, 1))
        ids = random.integers(0, config.vocab_size, mask.shape) * mask
        segments = random.integers(0, config.type_vocab_size, mask.shape) * mask
        return dict(zip(_INPUTS, np.array([ids, mask, segments], np.int32), strict=True))

    def build(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        layers = Layers(config, Compute())
        encoder = Encoder(layers, Dense(inputs["input_mask"]))
        rows = encoder.encode(inputs)
        sequence = tf.reshape(rows, [-1, length, config.hidden_size])
        outputs = {"sequence_output": sequence, "pooled_output": encoder.pool(sequence[:, 0])}
        if heads:
            words = pretrain_model.word_logits(rows, encoder, layers)
            outputs["masked_lm_logits"] = tf.reshape(words, [-1, length, config.vocab_size])
            pooled = outputs["pooled_output"]
            outputs["next_sentence_logits"] = pretrain_model.sentence_logits(pooled, layers)
        return outputs

    def records(flag: str, place: str, held_out: bool) -> tuple[Input, ToInputs]:
        schema = pretrain.schema(config, length, predictions=1)
        used = tuple(feature for feature in schema.features if feature.name in _INPUTS)
        return Input(FilePatterns(flag, place), dataclasses.replace(schema, features=used), 1), dict

    def answer(run: Runner, flags: Flags, operands: list[str]) -> Iterator[str]:
        require(flags, "vocab_file")
        reader = _TextReader(flags, config, length)
        for text in _texts(operands):
            yield reader.answer(run, text)

    tokens = "WordPiece ids of [CLS] A [SEP] or [CLS] A [SEP] B [SEP], padded with 0"
    return Serving(
        sample,
        build,
        preprocessing={"tokens": tokens},
        records=records,
        predictor=Predictor(answer),
    )


def _texts(operands: list[str]) -> Iterator[str]:
    for operand in operands:
        is_file = operand.endswith(".txt")
        yield from (
            filter(str.strip, files.read_lines(operand, "the text")) if is_file else [operand]
        )


class _TextReader:
    def __init__(self, flags: Flags, config: BertConfig, length: int) -> None:
        self._vocabulary, self._length = read_vocabulary(flags.vocab_file), length
        self._tokens = {number: token for token, number in self._vocabulary.items()}
        if max(self._tokens) >= config.vocab_size:
            raise InputError(
                f"--vocab_file: {flags.vocab_file} has more than the model's {config.vocab_size} "
                "tokens. Give the vocabulary that it was trained with."
            )
        self._tokenizer, self._top = Tokenizer(self._vocabulary, flags.do_lower_case), flags.top

    def answer(self, run: Runner, text: str) -> str:
        """Guesses for each [MASK], or else the pooled output."""
        mask = self._vocabulary["[MASK]"]
        first, *rest = self._tokenizer.encode(text.split("[MASK]"))
        ids = [self._vocabulary["[CLS]"], *first, *(x for part in rest for x in (mask, *part))]
        ids.append(self._vocabulary["[SEP]"])
        if len(ids) > self._length:
            raise InputError(
                f"{text[:40]!r}... has {len(ids)} tokens, and the model takes {self._length}. "
                "Shorten it, or freeze with a larger --max_seq_length."
            )
        rows = np.zeros((3, 1, self._length), np.int32)
        rows[0, 0, : len(ids)], rows[1, 0, : len(ids)] = ids, 1
        outputs = run(dict(zip(_INPUTS, rows, strict=True)))
        if not rest or "masked_lm_logits" not in outputs:
            return f"{text}\t{' '.join(f'{x:.6g}' for x in outputs['pooled_output'][0])}"
        gaps = outputs["masked_lm_logits"][0, np.flatnonzero(np.equal(ids, mask))]
        return "\t".join([text, *map(self._guesses, gaps)])

    def _guesses(self, logits: Any) -> str:
        shares = np.exp(logits - np.logaddexp.reduce(logits))
        best = [number for number in np.argsort(-shares) if number in self._tokens][: self._top]
        return ", ".join(f"{self._tokens[number]} {shares[number]:.4f}" for number in best)
