"""The checks that an export must pass."""

import numpy as np

from harness.errors import HarnessError, InputError
from harness.export import checking
from harness.export.checking import Difference
from harness.export.graph import Arrays, Graph, Runner
from harness.export.plan import Mode
from harness.export.subject import Subject

# Rounding to a quantizer's grid magnifies the last bits of whatever is folded before it.
_QUANTIZED_TOLERANCE = 0.25


def require_faithful(subject: Subject, original: Runner, samples: list[Arrays], mode: Mode) -> None:
    """Before anything is lost on purpose: the graph is the checkpoint's, and is so in any batch."""
    limit = _QUANTIZED_TOLERANCE if mode == "int8_trained" else checking.TOLERANCE
    with subject.graph.running() as run:
        run = checking.in_batches_of(subject.batch_size, run)
        checking.compare(original, run, samples, align=subject.align).require_within(
            limit, "the frozen graph"
        )
        together = run(samples[-1])
        alone = checking.in_batches_of(1, run)(samples[-1])
        rows = [
            name
            for name, value in together.items()
            if np.shape(value)[:1] == np.shape(alone[name])[:1] == (3,)
        ]
    if rows:
        parts = [{name: side[name] for name in rows} for side in (together, alone)]
        difference = checking.compare(
            lambda _: parts[0], lambda _: parts[1], samples[-1:], align=subject.align
        )
        if not difference.scaled <= limit:
            raise InputError(
                f"{difference.worst_output} scores an example differently alone and in a batch, by "
                f"{difference.largest:.3g}{_suspect(subject.graph)}. Save a graph that was built "
                "for inference, or choose other nodes."
            )


def _suspect(graph: Graph) -> str:
    for node in graph.nodes.values():
        is_reduction = node.op in ("Mean", "Sum", "Max", "Min")
        if is_reduction and 0 in np.ravel(graph.values.get(node.input[1], ())):
            return f": the node {node.name} ({node.op}) works across the batch"
    return ""


def require_close(difference: Difference, mode: Mode, max_error: float, is_real: bool) -> None:
    if mode == "float32" or not np.isfinite(difference.relative):
        difference.require_within(checking.TOLERANCE, "the export")
    elif is_real and difference.relative > max_error:
        raise HarnessError(
            f"the export's relative error on {difference.examples} held-out examples is "
            f"{difference.relative:.3g}, over --max_error={max_error}, so no file was "
            "written. Calibrate on more examples, use a milder mode, or raise the limit."
        )
