"""The parts of BERT's inference graph and of `harness.predict` that all task heads share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from harness.cli.flagset import Flags
from harness.compat import Tensor, tf
from harness.data.discovery import FilePatterns
from harness.data.input import Input
from harness.data.schema import Schema
from harness.export.graph.editable import Arrays, Runner
from harness.export.input_files import texts
from harness.models.bert import embeddings, hf_tokenizer, text
from harness.models.bert.encoder import Encoder
from harness.models.bert.from_checkpoint import ServingConfig
from harness.models.bert.text import INPUTS, Text
from harness.nn.compute import Compute
from harness.spec import Answer, Predictor, Serving, ToInputs

_BATCH = 8
# Subtracted at padded positions, so that max pooling never picks them. It fits in a float16.
_FAR_BELOW = 1e4


class Request(NamedTuple):
    """What a BERT task needs to answer one `harness.predict` command on raw text.

    Attributes:
        run: Runs the exported model on a batch of named arrays, and returns its named outputs.
        text: The model's vocabulary and tokenizer.
        flags: The parsed flags.
        operands: The positional arguments. Each is a text, or the name of a file of texts.
    """

    run: Runner
    text: Text
    flags: Flags
    operands: list[str]

    def lines(self) -> Iterator[str]:
        """Yields the input texts: each command-line operand, or the rows of the file it names."""
        return (line for operand in self.operands for line in texts(operand))

    def outputs(self, examples: Sequence[Mapping[str, list[int]]]) -> Iterator[Arrays]:
        """Runs the exported model on `examples` in batches, and yields each one's named outputs.

        Each example is a dict of padded `input_ids`, `input_mask` and `segment_ids`.
        """
        for first in range(0, len(examples), _BATCH):
            batch = examples[first : first + _BATCH]
            found = self.run(
                {name: np.array([x[name] for x in batch], np.int32) for name in INPUTS}
            )
            for row in range(len(batch)):
                yield {name: values[row] for name, values in found.items()}


Head = Callable[[Mapping[str, Tensor], Encoder], dict[str, Tensor]]
Answerer = Callable[[Request], Iterator[Answer]]


def with_head(
    stored: ServingConfig, head: Head, answer: Answerer, scores: str | None = None
) -> Serving:
    """Returns the `Serving` (inference graph and predictor) for BERT's encoder plus a task head.

    Args:
        stored: The model's config and serving settings. If they include `pooling`, the graph
            returns embeddings or the encoder's outputs, and `head` and `answer` are not used.
        head: Builds the named output tensors from the inputs and the encoder.
        answer: Runs an export on raw text for `harness.predict`, and yields the results.
        scores: The name of the output that has a score for each class, if any.
    """
    config, length = stored.config, stored.length
    if stored.stated.get("pooling"):
        head, answer, scores = *_embedding_head(stored), None

    def sample(batch: int, random: np.random.Generator) -> dict[str, Any]:
        mask = np.arange(length) < random.integers(1, length + 1, (batch, 1))
        ids = random.integers(0, config.vocab_size, mask.shape) * mask
        segments = random.integers(0, config.type_vocab_size, mask.shape) * mask
        return dict(zip(INPUTS, np.array([ids, mask, segments], np.int32), strict=True))

    def build(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        mask = inputs["input_mask"]
        return head(inputs, Encoder.for_batch(config, Compute(), mask, skips_padding=False))

    def records(flag: str, place: str, held_out: bool) -> tuple[Input, ToInputs]:
        schema = Schema(text.token_features(config, length))
        return Input(FilePatterns(flag, place), schema, 1), dict

    def answer_text(run: Runner, flags: Flags, operands: list[str]) -> Iterator[Answer]:
        return answer(Request(run, text.for_export(flags, stored.stated, config), flags, operands))

    tokens = "token ids of [CLS] A [SEP] or [CLS] A [SEP] B [SEP], padded with 0"
    if "unsupported" in stored.stated.get(hf_tokenizer.KEY, {}):
        tokens = "token ids from the imported model's own tokenizer"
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
    """Pools token outputs [batch, length, width] into one embedding per text.

    `mask` is 0 for padding. `settings` comes from `embeddings.settings`, and gives the pooling
    modes and the normalization.
    """
    real = tf.cast(mask, tf.float32)[:, :, None]
    x = tf.concat([_pool(mode, sequence, real) for mode in embeddings.modes(settings)], 1)
    return tf.nn.l2_normalize(x, -1) if settings.get("normalize_embeddings") else x


def _pool(mode: str, sequence: Tensor, real: Tensor) -> Tensor:
    """Pools `sequence` [batch, length, width] over its tokens, by a `sentence-transformers` mode.

    `real` is a float mask of shape [batch, length, 1], with 1 for tokens and 0 for padding.
    """
    if mode == "cls":
        return sequence[:, 0]
    if mode == "max":
        return tf.reduce_max(sequence * real - _FAR_BELOW * (1 - real), 1)
    weights = real
    if mode in ("weightedmean", "lasttoken"):
        weights *= tf.cast(tf.range(1, tf.shape(real)[1] + 1), tf.float32)[:, None]
    if mode == "lasttoken":
        weights = tf.cast(tf.equal(weights, tf.reduce_max(weights, 1, keepdims=True)), tf.float32)
    total = tf.maximum(tf.reduce_sum(weights, 1), 1.0)
    divisor = tf.sqrt(total) if mode == "mean_sqrt_len_tokens" else total
    return tf.reduce_sum(sequence * weights, 1) / divisor


def _embedding_head(stored: ServingConfig) -> tuple[Head, Answerer]:
    is_pooled = bool(embeddings.modes(stored.stated))

    def head(inputs: Mapping[str, Tensor], encoder: Encoder) -> dict[str, Tensor]:
        outputs = encoder_outputs(encoder.encode(inputs), encoder, stored.length)
        if not is_pooled:
            return trained(outputs, stored)
        sequence = outputs["sequence_output"]
        return {"embedding": pooled(sequence, inputs["input_mask"], stored.stated)}

    def answer(request: Request) -> Iterator[Answer]:
        lines, pair = list(request.lines()), request.flags.pair or ""
        encoded = list(request.text.encode(([x, pair] for x in lines), stored.length))
        results = request.outputs([each.inputs for each in encoded])
        for line, (inputs, truncated), outputs in zip(lines, encoded, results, strict=True):
            if not is_pooled:
                real = outputs["sequence_output"][: sum(inputs["input_mask"])]
                outputs = {**outputs, "sequence_output": real}
            numbers = " ".join(f"{x:.6g}" for x in [*outputs.values()][-1].ravel())
            yield Answer(tab_separated(line, numbers), {"text": line, **outputs}, 1, truncated)

    return head, answer


def encoder_outputs(rows: Tensor, encoder: Encoder, length: int) -> dict[str, Tensor]:
    """Returns a dict of BERT's `sequence_output` [batch, length, hidden] and `pooled_output`.

    `rows` is the last layer's output, as [batch * length, hidden]. `encoder` supplies the pooler.
    """
    sequence = tf.reshape(rows, [-1, length, rows.shape[-1]])
    return {"sequence_output": sequence, "pooled_output": encoder.pool(sequence[:, 0])}


def trained(outputs: Mapping[str, Tensor], stored: ServingConfig) -> dict[str, Tensor]:
    """Returns the named tensors in `outputs`, except those that untrained layers compute.

    A model from Hugging Face may lack the pooler or the next-sentence head, which then have random
    weights. `stored`, the checkpoint's saved settings, lists the outputs that this affects.
    """
    untrained = stored.stated.get("untrained_outputs", ())
    return {name: value for name, value in outputs.items() if name not in untrained}


def tab_separated(*cells: str) -> str:
    """Joins cells with tabs into one line. A run of whitespace inside a cell becomes a space."""
    return "\t".join(" ".join(cell.split()) for cell in cells)
