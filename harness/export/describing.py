"""Describes an export, both for its JSON manifest and in the log at the end of a freeze."""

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

_USUAL_GAIN = (
    "Quantizing reduces the file size, but can slow inference. For speed, use --calibration_files "
    "with TFLite or ONNX."
)
_LITTLE_GAIN, _TINY_BYTES = 0.75, 1e6


def describe(source: ExportSource, signature: Signature, batch_size: int | None) -> dict[str, Any]:
    """Returns the manifest entries for an export's inputs, outputs, preprocessing and versions.

    Args:
        source: The model that is being exported.
        signature: The names and signature keys of its inputs and outputs.
        batch_size: The export's fixed batch size, or None if it accepts any.
    """
    graph = source.graph
    built, _ = graph.imported()
    sample = source.sample(batch_size or 1, np.random.default_rng(0))
    actual = {**sample, **source.reference(sample)}

    def node(name: str) -> dict[str, Any]:
        tensor = built.get_tensor_by_name(f"{name}:0")
        dtype, shape = tensor.dtype.name, tensor.shape.with_rank(np.ndim(actual[name])).as_list()
        return {"name": name, "key": signature.keys[name], "dtype": dtype, "shape": shape}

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
    """Logs a summary of a finished export: its inputs, outputs, measured error and latency.

    Args:
        output: The path of the export.
        content: Its manifest.
        gain: A sentence on what quantizing achieves in this format, or None for the default one.
        compared_with: Names the reference model that the error was measured against.
    """
    mode, error = content["mode"], content["error"]
    size = f"{content['format']}, {mode}, {content['size_bytes'] / 1e6:.1f} MB"
    log.info("Froze %s into %s (%s).", content["source"] or "random weights", output, size)
    for role in ("input", "output"):
        for entry in content[f"{role}s"]:
            log.info("  %-7s%-24s %s %s", role, entry["name"], entry["dtype"], entry["shape"])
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
    log.info("One inference call takes %.1f ms on this machine.%s", content["latency_ms"], gain)
    if content["source"] is None:
        log.warning(
            "THE WEIGHTS ARE RANDOM, because of --random_weights. Use this file only to measure "
            "speed: its predictions are meaningless."
        )


def warn_of_little_gain(
    content: dict[str, Any], float_bytes: int, options: ExportOptions, symmetric: bool
) -> None:
    """Logs a warning if quantizing barely shrank the file, or will make it slow in ONNX Runtime.

    The second warning is for symmetric int8 in an ONNX file, unless --runtime=tensorrt was given.

    Args:
        content: The export's manifest.
        float_bytes: The size of the weights before quantizing.
        options: The export's flags.
        symmetric: Whether activations were quantized without zero points.
    """
    mode = content["mode"]
    if mode != "float32" and content["size_bytes"] > _LITTLE_GAIN * float_bytes > _TINY_BYTES:
        log.warning(
            "the file is not much smaller, because most weights are still float32. Only the "
            "kernels of matmuls, convolutions and LSTMs, and embedding tables, are stored at lower "
            "precision."
        )
    is_signed_onnx = symmetric and (options.format, mode) == ("onnx", "int8_calibrated")
    if is_signed_onnx and options.runtime != "tensorrt":
        log.warning(
            "this file uses symmetric (signed) quantization, which suits TensorRT. In ONNX Runtime "
            "on a CPU it is slower than a float one. To serve it there, freeze again with "
            "--runtime=onnxruntime and without --symmetric."
        )
