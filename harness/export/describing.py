"""What the manifest and the closing message say of an export."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import numpy as np

from harness.compat import tf
from harness.export.checking import Difference
from harness.export.plan import Ends
from harness.export.subject import Subject

log = logging.getLogger(__name__)


def describe_ends(subject: Subject, ends: Ends, batch_size: int | None) -> dict[str, Any]:
    graph = subject.graph
    with tf.Graph().as_default() as built:
        large = [name for name, value in graph.values.items() if value.size > 64]
        tf.import_graph_def(graph.to_graph_def(fed=large), name="")
    sample = subject.sample(batch_size or 1, np.random.default_rng(0))
    actual = {**sample, **subject.reference(sample)}

    def describe(name: str) -> dict[str, Any]:
        tensor = built.get_tensor_by_name(f"{name}:0")
        shape = tensor.shape.with_rank(np.ndim(actual[name])).as_list()
        return {"name": name, "key": ends.keys[name], "dtype": tensor.dtype.name, "shape": shape}

    return {
        "inputs": list(map(describe, ends.inputs)),
        "outputs": list(map(describe, ends.outputs)),
    }


def describe_error(difference: Difference, is_real: bool) -> dict[str, Any]:
    fields = dataclasses.asdict(difference)
    kept = {name: fields[name] for name in ("largest", "relative", "agreement", "examples")}
    return {**kept, "measured_on": "held-out" if is_real else "synthetic"}


def _buys(mode: str, format_: str, is_signed: bool) -> str:
    if mode == "float32":
        return ""
    if format_ == "tflite" and mode != "float16_weights":
        return "This buys size and speed."
    if format_ == "onnx" and mode in ("int8_calibrated", "int8_trained"):
        if is_signed:
            return "This buys size. Speed depends on the runtime: signed ranges suit TensorRT."
        return "This buys size and speed."
    return "This buys size, and can cost speed. Calibrated TFLite or ONNX can gain it."


def report(output: Path, content: dict[str, Any], is_signed: bool) -> None:
    mode, error = content["mode"], content["error"]
    size = f"{content['format']}, {mode}, {content['size_bytes'] / 1e6:.1f} MB"
    log.info("Froze %s into %s (%s).", content["source"] or "random weights", output, size)
    for role in ("input", "output"):
        for end in content[f"{role}s"]:
            log.info("  %-7s%-24s %s %s", role, end["name"], end["dtype"], end["shape"])
    agreement = (
        "" if error["agreement"] is None else f"; same top class in {error['agreement']:.1%}"
    )
    log.info(
        "Largest difference from the checkpoint, on %d %s examples: %.2g (relative error %.2g%s).",
        *(error[key] for key in ("examples", "measured_on", "largest", "relative")),
        agreement,
    )
    buys = _buys(mode, content["format"], is_signed)
    log.info("%s", f"One run takes {content['latency_ms']:.1f} ms here. {buys}".strip())
    if content["source"] is None:
        log.warning(
            "THE WEIGHTS ARE RANDOM, because no --checkpoint was given. Only time this file."
        )
