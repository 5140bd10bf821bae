"""The two checks of an export against its source: before quantizing, and once written."""

from typing import Any

import numpy as np

from harness.errors import HarnessError, InputError
from harness.export import comparison
from harness.export.formats.base import Mode
from harness.export.graph import draws
from harness.export.graph.editable import Arrays, Runner
from harness.export.sources import independence
from harness.export.sources.base import ExportSource

# Rounding to a quantizer's grid magnifies the last bits of whatever is folded before it.
_QUANTIZED_TOLERANCE = 0.25
_SYNTHETIC_EXAMPLES = 8


def require_faithful(source: ExportSource, mode: Mode, batch_size: int | None) -> None:
    """Checks the graph before anything is lost on purpose.

    It must match its reference, and unless `batch_size` is 1, do so whatever is in its batch.
    """
    original = comparison.in_batches_of(source.batch_size, source.reference)
    limit = _QUANTIZED_TOLERANCE if mode == "int8_trained" else comparison.TOLERANCE
    is_exact = mode != "int8_trained" or source.align is not None
    with draws.fixed(source.graph).running() as run:
        comparison.compare(
            original,
            comparison.in_batches_of(source.batch_size, run),
            source.samples(1, 3),
            None,
            source.align,
            is_exact,
            source.is_batched,
        ).require_within(limit, "the frozen graph", source.compared_with)
    if not source.is_batched or 1 in (batch_size, source.batch_size):
        return
    if cause := independence.mixing(source, limit, is_exact):
        raise InputError(
            f"{cause}. Save a graph that was built for inference; or add --batch_size=1 if it is "
            "meant for one example at a time, or --nobatched if the first axis is time or a "
            "graph's nodes."
        )


def require_close(
    source: ExportSource,
    export: Runner,
    batch_size: int | None,
    mode: Mode,
    held_out: list[Arrays],
    max_error: float,
) -> dict[str, Any]:
    """Runs the written export beside its reference. Returns its error and latency."""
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
        found.require_within(comparison.TOLERANCE, "the export", source.compared_with)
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
