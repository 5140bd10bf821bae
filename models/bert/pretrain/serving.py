"""A pretrained BERT's inference graph, and how `harness.predict` fills in [MASK] tokens with it."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from harness.compat import Tensor, tf
from harness.errors import InputError
from harness.models.bert.encoder import Encoder
from harness.models.bert.from_checkpoint import ServingConfig
from harness.models.bert.pretrain import model_fn
from harness.models.bert.serving import Request, encoder_outputs, tab_separated, trained, with_head
from harness.models.bert.text import Text
from harness.spec import Answer, Serving


def serving(stored: ServingConfig) -> Serving:
    """Returns the `Serving` that builds a pretrained BERT's inference graph and runs it on text.

    The graph returns the encoder's outputs, and the masked-LM and next-sentence logits if the
    checkpoint has those heads. `stored` holds the config and settings saved with the checkpoint.
    """

    def head(inputs: Mapping[str, Tensor], encoder: Encoder) -> dict[str, Tensor]:
        rows = encoder.encode(inputs)
        outputs = encoder_outputs(rows, encoder, stored.length)
        if stored.stated.get("heads", True):
            words = model_fn.word_logits(rows, encoder)
            shape = [-1, stored.length, stored.config.vocab_size]
            outputs["masked_lm_logits"] = tf.reshape(words, shape)
            pooled = outputs["pooled_output"]
            outputs["next_sentence_logits"] = model_fn.sentence_logits(pooled, encoder.layers)
        return trained(outputs, stored)

    def answer(request: Request) -> Iterator[Answer]:
        """Yields an `Answer` for each text in `request`, for `harness.predict` to print.

        It has the likeliest tokens for each [MASK]. If the text has no [MASK], or the model has no
        masked-LM head, it has the pooled output.
        """
        text, flags = request.text, request.flags
        tokens = {number: token for token, number in text.tokenizer.vocabulary.items()}
        for line in request.lines():
            inputs = _with_masks(text, [line, *filter(None, [flags.pair])], stored.length)
            (outputs,) = request.outputs([inputs])
            gaps = np.equal(inputs["input_ids"], text.tokenizer.vocabulary["[MASK]"])
            if gaps.any() and "masked_lm_logits" in outputs:
                guesses = [
                    _guesses(x, tokens, flags.top) for x in outputs["masked_lm_logits"][gaps]
                ]
                said = (", ".join(f"{k} {x:.4f}" for k, x in gap.items()) for gap in guesses)
                yield Answer(tab_separated(line, *said), {"text": line, "guesses": guesses})
            elif "pooled_output" not in outputs:
                raise InputError(
                    f"the model has no output for {line[:40]!r}: there is no [MASK] that it can "
                    "fill in, and it has no trained pooler. Put a [MASK] in the text, or export "
                    "the model again with --pooling to get embeddings."
                )
            else:
                pooled = outputs["pooled_output"]
                numbers = " ".join(f"{x:.6g}" for x in pooled)
                yield Answer(tab_separated(line, numbers), {"text": line, "pooled_output": pooled})

    return with_head(stored, head, answer)


def _with_masks(text: Text, lines: list[str], length: int) -> dict[str, list[int]]:
    mask, segments = text.tokenizer.vocabulary["[MASK]"], []
    for line in lines:
        first, *rest = text.tokenizer.encode(line.split("[MASK]"))
        segments.append([*first, *(x for part in rest for x in (mask, *part))])
    inputs = text.inputs(segments, length)
    if (count := len(inputs["input_ids"])) > length:
        raise InputError(
            f"the text {lines[0][:40]!r}... has {count} tokens, but the exported model takes at "
            f"most {length}. Shorten the text, or export the model again with a larger "
            "--max_seq_length."
        )
    return inputs


def _guesses(logits: Any, tokens: Mapping[int, str], count: int) -> dict[str, float]:
    shares = np.exp(logits - np.logaddexp.reduce(logits))
    best = [number for number in np.argsort(-shares) if number in tokens][:count]
    return {tokens[number]: float(shares[number]) for number in best}
