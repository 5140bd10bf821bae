"""Describes an export, for its manifest and for the closing message."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from harness.compat import tf
from harness.export.formats.base import Signature
from harness.export.options import ExportOptions
from harness.export.sources.base import ExportSource
from harness.version import __version__

log = logging.getLogger(__name__)

_USUAL_GAIN = "This buys size, and can cost speed. Calibrated TFLite or ONNX can gain it."
_LITTLE_GAIN, _TINY_BYTES = 0.75, 1e6


def describe(source: ExportSource, signature: Signature, batch_size: int | None) -> dict[str, Any]:
    graph = source.graph
    built, _ = graph.imported()
    sample = source.sample(batch_size or 1, np.random.default_rng(0))
    actual = {**sample, **source.reference(sample)}

    def node(name: str) -> dict[str, Any]:
        tensor = built.get_tensor_by_name(f"{name}:0")
        shape = tensor.shape.with_rank(np.ndim(actual[name])).as_list()
        return {
            "name": name,
            "key": signature.keys[name],
            "dtype": tensor.dtype.name,
            "shape": shape,
        }

    features = [feature._asdict() for feature in source.features]
    unusual = {
        "features": features,
        "examples_input": source.examples_input,
        "scores": source.scores,
    }
    return {
        **{key: value for key, value in unusual.items() if value},
        **({} if source.is_batched else {"batched": False}),
        "inputs": list(map(node, signature.inputs)),
        "outputs": list(map(node, signature.outputs)),
        "preprocessing": dict(source.serving.preprocessing) if source.serving else {},
        "versions": {"harness": __version__, "tensorflow": tf.__version__},
    }


def report(output: Path, content: dict[str, Any], gain: str | None, compared_with: str) -> None:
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
        "Compared with %s. Largest difference on %d %s examples: %.2g (relative error %.2g%s).",
        compared_with,
        *(error[key] for key in ("examples", "measured_on", "largest", "relative")),
        agreement,
    )
    gain = "" if mode == "float32" else f" {gain or _USUAL_GAIN}"
    log.info("One run takes %.1f ms here.%s", content["latency_ms"], gain)
    if content["source"] is None:
        log.warning("THE WEIGHTS ARE RANDOM, as --random_weights asks. Only time this file.")


def warn_of_little_gain(
    content: dict[str, Any], float_bytes: int, options: ExportOptions, symmetric: bool
) -> None:
    mode = content["mode"]
    if mode != "float32" and content["size_bytes"] > _LITTLE_GAIN * float_bytes > _TINY_BYTES:
        log.warning("most weights are still float32, since they lie in layers of other kinds.")
    is_signed_onnx = symmetric and (options.format, mode) == ("onnx", "int8_calibrated")
    if is_signed_onnx and options.runtime != "tensorrt":
        log.warning(
            "these signed ranges suit TensorRT. In ONNX Runtime on a CPU, this file is slower than "
            "a float one. For that, give --runtime=onnxruntime, and no --symmetric."
        )
