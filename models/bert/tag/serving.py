"""The tagger's inference graph, and how `harness.predict` finds entities in raw text with it."""

from collections.abc import Iterator, Mapping
from typing import Any

from harness.compat import Tensor, tf
from harness.models.bert.encoder import Encoder
from harness.models.bert.from_checkpoint import ServingConfig, row_names
from harness.models.bert.serving import Request, tab_separated, with_head
from harness.models.bert.tag.config import Head
from harness.models.bert.tag.entities import entities
from harness.models.bert.tag.model_fn import tag_logits
from harness.models.bert.tag.windows import windows
from harness.models.bert.tokenization import word_spans
from harness.spec import Answer, Serving


def serving(stored: ServingConfig) -> Serving:
    """Returns the `Serving` that builds a tagger's inference graph and finds entities in raw text.

    `stored` holds the config, sequence length and tags that were saved with the checkpoint.
    """
    tagger = Head.read(stored.stated)

    def head(inputs: Mapping[str, Tensor], encoder: Encoder) -> dict[str, Tensor]:
        logits = tag_logits(inputs, encoder, tagger)
        logits = tf.reshape(logits, [-1, stored.length, len(tagger.rows)])
        return {"logits": logits, "probabilities": tf.nn.softmax(logits)}

    def answer(request: Request) -> Iterator[Answer]:
        named = Head(
            row_names(request.flags, len(tagger.rows), list(tagger.rows)), tagger.is_nvidias
        )
        tag_rows, tags = named.tag_rows, named.tags
        for line in request.lines():
            spans = word_spans(line)
            cut = list(
                windows([line[start:end] for start, end in spans], request.text, stored.length)
            )
            shares = [
                row[tag_rows]
                for window, outputs in zip(
                    cut, request.outputs([x.inputs for x in cut]), strict=True
                )
                for row in outputs["probabilities"][window.positions]
            ]
            found: list[dict[str, Any]] = []
            for kind, first, last in entities([tags[row.argmax()] for row in shares]):
                start, end = spans[first][0], spans[last - 1][1]
                score = sum(float(row.max()) for row in shares[first:last]) / (last - first)
                span = {"start": start, "end": end, "score": score}
                found.append({"text": line[start:end], "label": kind, **span})
            said = ("{text} ({label} {start}:{end}, {score:.4f})".format(**x) for x in found)
            yield Answer(tab_separated(line, *said), {"text": line, "entities": found}, len(cut))

    return with_head(stored, head, answer)
