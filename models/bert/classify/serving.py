"""The classifier's inference graph, and how `harness.predict` runs it on texts and tables."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from harness.compat import Tensor
from harness.data.formats import tables
from harness.errors import InputError
from harness.export.input_files import texts
from harness.export.labels import top
from harness.models.bert.classify import glue
from harness.models.bert.classify.labelled import Columns, LabelledFile
from harness.models.bert.classify.model_fn import class_logits, probabilities
from harness.models.bert.encoder import Encoder
from harness.models.bert.from_checkpoint import ServingConfig, row_names
from harness.models.bert.layout import first_positions
from harness.models.bert.serving import Request, encoder_outputs, tab_separated, with_head
from harness.models.manifests import invalid_manifest
from harness.spec import Answer, Serving

log = logging.getLogger(__name__)


def serving(stored: ServingConfig) -> Serving:
    """Returns the `Serving` that builds a classifier's inference graph and runs it on raw text.

    `stored` holds the config, sequence length and class names that were saved with the checkpoint.
    """
    if not isinstance(stated := stored.stated.get("labels"), list):
        raise invalid_manifest("list of labels")
    labels, multi_label = list(map(str, stated)), bool(stored.stated.get("multi_label"))

    def head(inputs: Mapping[str, Tensor], encoder: Encoder) -> dict[str, Tensor]:
        outputs = {}
        if stored.stated.get("encoder_outputs"):
            outputs = encoder_outputs(encoder.encode(inputs), encoder, stored.length)
            pooled = outputs["pooled_output"]
        else:
            pooled = encoder.pool(encoder.encode(inputs, first_positions(inputs["input_ids"])))
        outputs["logits"] = class_logits(pooled, encoder.layers, labels)
        if labels:
            outputs["probabilities"] = probabilities(outputs["logits"], multi_label)
        return outputs

    def answer(request: Request) -> Iterator[Answer]:
        names = row_names(request.flags, len(labels), labels) if labels else []
        for operand in request.operands:
            examples = _examples(operand, request.flags.pair, stored.stated, labels)
            encoded = list(request.text.encode((parts for parts, _ in examples), stored.length))
            results = request.outputs([each.inputs for each in encoded])
            found = []
            for (parts, _), each, outputs in zip(examples, encoded, results, strict=True):
                shares = outputs["probabilities" if labels else "logits"]
                found.append(
                    shares > 0.5 if multi_label else np.argmax(shares) if labels else shares[0]
                )
                best: dict[str, Any] = (
                    top(shares, names, request.flags.top) if labels else {"score": shares[0]}
                )
                ranked: Any = zip(*best.values(), strict=True) if labels else [("", shares[0])]
                if multi_label:
                    chosen = [(x, y) for x, y in zip(names, shares, strict=True) if y > 0.5]
                    ranked, best = chosen, {"labels": [name for name, _ in chosen], **best}
                said = ", ".join(f"{name} {share:.4f}".strip() for name, share in ranked)
                fields = {**dict(zip(("text", "pair"), parts, strict=False)), **best}
                yield Answer(tab_separated(*parts, said), fields, truncated=each.truncated)
            _report(operand, np.array(found), [target for _, target in examples], labels)

    return with_head(stored, head, answer, "logits" if labels else None)


def _examples(
    operand: str, pair: str | None, stated: Mapping[str, Any], labels: Sequence[str]
) -> list[tuple[Sequence[str], Any]]:
    if operand.lower().endswith(".txt") or not tables.is_table(operand):
        return [
            (line.split("\t", 1) if pair is None else [line, pair], None) for line in texts(operand)
        ]
    table = tables.Table(operand, "the table", keeps_empty_rows=True)
    layout: glue.Layout | Columns
    if "task" in stated:
        task = glue.find_task(str(stated["task"]))
        is_test = (
            task.predict
            and table.has(list(task.predict.columns))
            and not table.has(list(task.eval.columns))
        )
        layout = task.predict if task.predict and is_test else task.eval
    else:
        names = tuple(map(str, stated.get("columns", ("text", "label"))))
        layout = Columns(names, True) if table.has(names) else Columns(names[:-1], False)
    found = list(LabelledFile(table, layout, bool(stated.get("multi_label"))).examples(labels))
    if pair is not None and len(found[0][0]) > 1:
        raise InputError(
            f"--pair was given, but each row of {operand} already has two texts. Remove --pair."
        )
    return found if pair is None else [([first, pair], target) for (first,), target in found]


def _report(name: str, found: Any, targets: list[Any], labels: Sequence[str]) -> None:
    """Logs the accuracy, or the mean squared error for regression, of the rows that have labels.

    Args:
        name: The input file's name, for the message.
        found: An array with the prediction for each row.
        targets: Each row's true value, or None if it has none.
        labels: The class names. Empty for regression.
    """
    if not (known := [row for row, target in enumerate(targets) if target is not None]):
        return
    found, targets = found[known], [targets[row] for row in known]
    if labels:
        right = np.equal(found, targets).reshape(len(targets), -1).all(1)
        log.info("%s: accuracy %.4f (%d of %d).", name, right.mean(), right.sum(), len(right))
    else:
        log.info("%s: mean squared error %.4f.", name, np.square(found - targets).mean())
