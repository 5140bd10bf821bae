"""The two checks of an export against its checkpoint: before quantizing, and once written."""

from typing import Any

import numpy as np

from harness.errors import HarnessError, InputError
from harness.export import comparison
from harness.export.formats.base import Mode
from harness.export.graph import draws
from harness.export.graph.editable import Arrays, Graph, Runner
from harness.export.sources.base import ExportSource

# Rounding to a quantizer's grid magnifies the last bits of whatever is folded before it.
_QUANTIZED_TOLERANCE = 0.25
_SYNTHETIC_EXAMPLES = 8


def require_faithful(source: ExportSource, mode: Mode) -> None:
    """Before anything is lost on purpose: the graph is the checkpoint's, and is so in any batch."""
    original = comparison.in_batches_of(source.batch_size, source.reference)
    samples = source.samples(1, 3)
    limit = _QUANTIZED_TOLERANCE if mode == "int8_trained" else comparison.TOLERANCE
    is_exact = mode != "int8_trained" or source.align is not None
    with draws.fixed(source.graph).running() as run:
        run = comparison.in_batches_of(source.batch_size, run)
        results = [run(sample) for sample in samples]
        replayed = iter(results)
        comparison.compare(
            original,
            lambda _: next(replayed),
            samples,
            None,
            source.align,
            is_exact,
            source.is_batched,
        ).require_within(limit, "the frozen graph")
        if not source.is_batched or draws.find(source.graph):
            return
        alone = run({name: value[:1] for name, value in samples[-1].items()})
    together = {
        name: value[:1]
        for name, value in results[-1].items()
        if np.shape(value)[:1] == (3,) and np.shape(alone[name]) == np.shape(value[:1])
    }
    if together and (len(together) == len(alone) or not source.align):
        difference = comparison.compare(
            lambda _: together, lambda _: alone, samples[:1], None, source.align, is_exact
        )
        if not difference.scaled <= limit:
            raise InputError(
                f"{difference.worst_output} scores an example differently alone and in a batch, by "
                f"{difference.largest:.3g}{_suspect(source.graph)}. Save a graph that was built "
                "for inference, or add --nobatched if the first side is time or a graph's nodes."
            )


def _suspect(graph: Graph) -> str:
    for node in graph.nodes.values():
        is_reduction = node.op in ("Mean", "Sum", "Max", "Min")
        if is_reduction and 0 in np.ravel(graph.values.get(node.input[1], ())):
            return f": the node {node.name} ({node.op}) works across the batch"
    return ""


def require_close(
    source: ExportSource,
    export: Runner,
    batch_size: int | None,
    mode: Mode,
    held_out: list[Arrays],
    max_error: float,
) -> dict[str, Any]:
    """Runs the written export beside the checkpoint. Returns its error and latency."""
    is_exact = mode == "float32"
    samples = source.samples(1, 3) if is_exact else source.samples(*[1] * _SYNTHETIC_EXAMPLES)
    export, original = (comparison.in_batches_of(batch_size, x) for x in (export, source.reference))
    found = comparison.compare(
        original,
        export,
        held_out or samples,
        source.scores,
        source.align,
        is_exact,
        source.is_batched,
    )
    if is_exact or not np.isfinite(found.relative):
        found.require_within(comparison.TOLERANCE, "the export")
    elif held_out and found.relative > max_error:
        raise HarnessError(
            f"the export's relative error on {found.examples} held-out examples is "
            f"{found.relative:.3g}, over --max_error={max_error}, so no file was "
            "written. Calibrate on more examples, use a milder mode, or raise the limit."
        )
    error = {name: vars(found)[name] for name in ("largest", "relative", "agreement", "examples")}
    return {
        "error": {**error, "measured_on": "held-out" if held_out else "synthetic"},
        "latency_ms": round(1000 * comparison.latency(export, samples[0]), 3),
    }
