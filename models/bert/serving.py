"""What the inference graphs of all heads share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from harness.cli.flagset import Flags
from harness.compat import Tensor, tf
from harness.data.discovery import FilePatterns
from harness.data.formats import tables
from harness.data.input import Input
from harness.data.schema import Schema
from harness.export.graph.editable import Arrays, Runner
from harness.models.bert import text
from harness.models.bert.encoder import Encoder
from harness.models.bert.from_checkpoint import ServingConfig
from harness.models.bert.layers import Layers
from harness.models.bert.layout import PaddedLayout
from harness.models.bert.text import INPUTS, Text
from harness.nn.compute import Compute
from harness.spec import Answer, Predictor, Serving, ToInputs
from harness.storage import files

Head = Callable[[Mapping[str, Tensor], Encoder, Layers], dict[str, Tensor]]
Answerer = Callable[[Runner, Text, Flags, list[str]], Iterator[Answer]]

_BATCH = 8


def with_head(
    stored: ServingConfig, head: Head, answer: Answerer, scores: str | None = None
) -> Serving:
    """With the setting `pooling`, sentence embeddings take the place of any head."""
    config, length = stored.config, stored.length
    if stored.stated.get("pooling"):
        head, answer, scores = *_embedding_head(stored), None

    def sample(batch: int, random: np.random.Generator) -> dict[str, Any]:
        mask = np.arange(length) < random.integers(1, length + 1, (batch, 1))
        ids = random.integers(0, config.vocab_size, mask.shape) * mask
        segments = random.integers(0, config.type_vocab_size, mask.shape) * mask
        return dict(zip(INPUTS, np.array([ids, mask, segments], np.int32), strict=True))

    def build(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        layers = Layers(config, Compute())
        return head(inputs, Encoder(layers, PaddedLayout(inputs["input_mask"])), layers)

    def records(flag: str, place: str, held_out: bool) -> tuple[Input, ToInputs]:
        schema = Schema(text.token_features(config, length))
        return Input(FilePatterns(flag, place), schema, 1), dict

    def answer_text(run: Runner, flags: Flags, operands: list[str]) -> Iterator[Answer]:
        return answer(run, text.for_export(flags, stored.stated, config), flags, operands)

    tokens = "token ids of [CLS] A [SEP] or [CLS] A [SEP] B [SEP], padded with 0"
    return Serving(
        sample,
        build,
        scores=scores,
        preprocessing={"tokens": tokens},
        records=records,
        predictor=Predictor(answer_text, asset_flags=text.FLAG_OF_ASSET, takes_text=True),
        assets=stored.stated.get("asset_files") or dict.fromkeys(text.FLAG_OF_ASSET),
    )


def pooled(sequence: Tensor, mask: Tensor, settings: Mapping[str, Any]) -> Tensor:
    """[batch, length, width] to an embedding for each text, as `pooling_settings` say."""
    x, weights = sequence[:, 0], tf.cast(mask, tf.float32)[:, :, None]
    if settings["pooling"] == "mean":
        x = tf.reduce_sum(sequence * weights, 1) / tf.maximum(tf.reduce_sum(weights, 1), 1.0)
    return tf.nn.l2_normalize(x, -1) if settings.get("normalize_embeddings") else x


def _embedding_head(stored: ServingConfig) -> tuple[Head, Answerer]:
    def head(inputs: Mapping[str, Tensor], encoder: Encoder, layers: Layers) -> dict[str, Tensor]:
        rows = encoder.encode(inputs)
        encoder.pool(rows)  # Nothing reads the pooler, but the checkpoint has it.
        sequence = tf.reshape(rows, [-1, stored.length, rows.shape[-1]])
        return {"embedding": pooled(sequence, inputs["input_mask"], stored.stated)}

    def answer(run: Runner, text: Text, flags: Flags, operands: list[str]) -> Iterator[Answer]:
        lines = [line for operand in operands for line in texts(operand)]
        inputs = list(text.cut_inputs(([line] for line in lines), stored.length))
        for line, outputs in zip(lines, run_all(run, inputs), strict=True):
            numbers = " ".join(f"{x:.6g}" for x in outputs["embedding"])
            yield Answer(f"{line}\t{numbers}", {"text": line, "embedding": outputs["embedding"]})

    return head, answer


def encoder_outputs(rows: Tensor, encoder: Encoder, length: int) -> dict[str, Tensor]:
    sequence = tf.reshape(rows, [-1, length, rows.shape[-1]])
    return {"sequence_output": sequence, "pooled_output": encoder.pool(sequence[:, 0])}


def run_all(run: Runner, examples: Sequence[Mapping[str, list[int]]]) -> Iterator[Arrays]:
    """Each example's outputs."""
    for first in range(0, len(examples), _BATCH):
        batch = examples[first : first + _BATCH]
        outputs = run({name: np.array([x[name] for x in batch], np.int32) for name in INPUTS})
        for row in range(len(batch)):
            yield {name: values[row] for name, values in outputs.items()}


def texts(operand: str) -> list[str]:
    """The operand itself, the lines of a .txt file, or the column "text" of a table."""
    if operand.endswith((".csv", ".tsv", ".jsonl")):
        return [row.cells[0] for row in tables.Table(operand, "the text").select(["text"])]
    if operand.endswith(".txt"):
        return list(filter(str.strip, files.read_lines(operand, "the text")))
    return [operand]
