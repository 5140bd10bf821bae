"""Checks an export against the original model: once before quantizing, and once after writing."""

from typing import Any

import numpy as np

from harness.errors import HarnessError, InputError
from harness.export import comparison
from harness.export.formats.base import Mode
from harness.export.graph import random_ops
from harness.export.graph.editable import Arrays, Runner
from harness.export.sources import independence
from harness.export.sources.base import ExportSource

# Quantization ops magnify the tiny rounding differences that folding causes before them.
_QUANTIZED_TOLERANCE = 0.25
_SYNTHETIC_EXAMPLES = 8


def require_faithful(source: ExportSource, mode: Mode, batch_size: int | None) -> None:
    """Checks the simplified graph against the original model, before any quantizing.

    The outputs must match at two batch sizes, or it raises `HarnessError`. An example's outputs
    must also be independent of the other examples in its batch, or it raises `InputError`.

    Args:
        source: Holds the simplified graph and the original model.
        mode: The quantization mode. "int8_trained" allows a larger difference.
        batch_size: The export's fixed batch size, or None. With 1, independence is not checked.
    """
    original = comparison.in_batches_of(source.batch_size, source.reference)
    limit = _QUANTIZED_TOLERANCE if mode == "int8_trained" else comparison.TOLERANCE
    is_exact = mode != "int8_trained" or source.align is not None
    with random_ops.with_fixed_values(source.graph).running() as run:
        frozen, samples = comparison.in_batches_of(source.batch_size, run), source.samples(1, 3)
        found = comparison.compare(
            original, frozen, samples, None, source.align, is_exact, source.is_batched
        )
    found.require_within(limit, "the frozen graph", source.compared_with)
    if not source.is_batched or 1 in (batch_size, source.batch_size):
        return
    if cause := independence.mixing(source, limit, is_exact):
        raise InputError(
            f"{cause}. In an exported model, an example's outputs must be independent of the rest "
            "of its batch. Export a graph that was built for inference. Or add --batch_size=1 if "
            "the model takes one example at a time, or --nobatched if dimension 0 of its inputs is "
            "not the batch."
        )


def require_close(
    source: ExportSource,
    export: Runner,
    batch_size: int | None,
    mode: Mode,
    held_out: list[Arrays],
    max_error: float,
) -> dict[str, Any]:
    """Checks the written export against the original model, and measures its error and latency.

    Raises `HarnessError` if the error is too large.

    Args:
        source: The original model.
        export: Runs one batch through the written file, in its own runtime.
        batch_size: The export's fixed batch size, or None.
        mode: The quantization mode. A float32 export must match up to rounding.
        held_out: Real examples to compare on. If there are none, synthetic ones are used.
        max_error: The largest relative error allowed on `held_out` in the other modes.

    Returns:
        The manifest's `error` and `latency_ms` entries.
    """
    is_exact = mode == "float32"
    samples = source.samples(1, 3) if is_exact else source.samples(*[1] * _SYNTHETIC_EXAMPLES)
    export, original = (comparison.in_batches_of(batch_size, x) for x in (export, source.reference))
    batches = held_out or samples
    found = comparison.compare(
        original, export, batches, source.scores, source.align, is_exact, source.is_batched
    )
    if is_exact or not np.isfinite(found.relative):
        found.require_within(comparison.TOLERANCE, "the export", source.compared_with)
    elif held_out and found.relative > max_error:
        raise HarnessError(
            f"the export's relative error on {found.examples} held-out examples is "
            f"{found.relative:.3g}, over --max_error={max_error}, so no file was written. Raise "
            "--calibration_examples, quantize less (without --calibration_files, or with "
            "--float16_weights), or raise --max_error."
        )
    error = {name: vars(found)[name] for name in ("largest", "relative", "agreement", "examples")}
    return {
        "error": {**error, "measured_on": "held-out" if held_out else "synthetic"},
        "latency_ms": round(1000 * comparison.latency(export, samples[0]), 3),
    }
