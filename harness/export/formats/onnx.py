"""Writes ONNX exports with tf2onnx, and runs them in ONNX Runtime.

The model's inputs and outputs keep the names of the TensorFlow graph's nodes.
"""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from harness.export import features
from harness.export.formats.base import Format, Mode, Signature, WriteOptions, require_fit
from harness.export.graph.editable import Arrays, Runner
from harness.export.quantization import quantizers, weight_codes
from harness.export.to_onnx import converter, strings
from harness.host import hardware

log = logging.getLogger(__name__)


def write(options: WriteOptions, path: Path) -> dict[str, Any]:
    """Converts the graph to ONNX, writes it to `path`, and returns extra manifest entries.

    `options` holds the graph, which is changed in place, and says how to quantize it. The only
    extra entry is `fingerprints`, which lists any inputs that were added to take the hashes of
    strings.
    """
    graph = options.graph
    require_fit(graph.weight_bytes, "the float graph that tf2onnx reads")
    quantizers.apply_weight_quantizers(graph)
    quantizers.quantize_activations(graph, options.ranges, options.symmetric)
    # TensorRT cannot gather rows from an int8 table.
    if options.mode != "float32" and not (options.ranges and options.symmetric):
        quantizers.store_embeddings(graph, half=options.mode == "float16_weights")
    model = converter.convert(graph)
    if options.mode != "float32":
        _narrow_weights(model.graph, half=options.mode == "float16_weights")
    path.write_bytes(model.SerializeToString())
    hashed = [value.name for value in model.graph.input if value.name not in options.keys]
    if hashed:
        log.warning(
            "ONNX cannot hash strings, so the exported model has the extra input(s) %s. Feed them "
            "FarmHash's Fingerprint64 of each string, as int64. harness.predict does this for you.",
            ", ".join(hashed),
        )
    return {"fingerprints": hashed} if hashed else {}


def _weight_axes(graph: Any) -> dict[str, int]:
    """Returns the axis along which to quantize each weight of an ONNX graph, by tensor name.

    That is the axis of output channels for a Conv, MatMul or Gemm, and of rows for a Gather.
    """
    axes = {}
    for node in graph.node:
        if node.op_type in ("Conv", "Gather"):
            axes[node.input[node.op_type == "Conv"]] = 0
        elif node.op_type in ("MatMul", "Gemm"):
            is_transposed = any(a.name == "transB" and a.i for a in node.attribute)
            axes.setdefault(node.input[1], 0 if is_transposed else -1)
    return axes


def _narrow_weights(graph: Any, half: bool) -> None:
    """Stores each kernel of an ONNX graph as int8, or as float16 if `half` is set.

    The GraphProto and its subgraphs are changed in place. Embedding tables count as kernels, and
    very small kernels are left alone, as are any that would overflow float16.
    A new node, whose output has the kernel's original name, converts each back to float32.
    """
    axes, widening = _weight_axes(graph), []
    for tensor in list(graph.initializer):
        name, weights = tensor.name, numpy_helper.to_array(tensor)
        if name not in axes or not quantizers.is_worth_quantizing(name, weights):
            continue
        if half and np.abs(weights).max() > np.finfo(np.float16).max:
            continue
        if half:
            parts: dict[str, Any] = {"half": weights.astype(np.float16)}
            op, settings = "Cast", {"to": int(onnx.TensorProto.FLOAT)}
        else:
            stored = weight_codes.of_grid(weights) or weight_codes.per_channel(weights, axes[name])
            scale = stored.scale.ravel() if stored.scale.ndim else stored.scale
            zero_point = np.full(scale.shape, stored.zero_point, np.int8)
            parts = {"int8": stored.codes, "scale": scale, "zero_point": zero_point}
            op, settings = "DequantizeLinear", {"axis": axes[name] % weights.ndim}
        first, *rest = (numpy_helper.from_array(x, f"{name}/{key}") for key, x in parts.items())
        tensor.CopyFrom(first)
        graph.initializer.extend(rest)
        widening.append(
            helper.make_node(op, [f"{name}/{key}" for key in parts], [name], **settings)
        )
    for inner in (a.g for node in graph.node for a in node.attribute if a.HasField("g")):
        _narrow_weights(inner, half)
    for node in reversed(widening):
        graph.node.insert(0, node)


@contextlib.contextmanager
def opened(path: Path, signature: Signature) -> Iterator[Runner]:
    """Loads an ONNX file in ONNX Runtime on the CPU, and yields a function that runs one batch."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = hardware.usable_cores()
    # Spinning threads would take cores from the reference model, which runs between our calls.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Without VNNI instructions, the faster int8 matmuls can saturate.
    if not hardware.has_vnni():
        options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    outputs = list(signature.outputs)

    def run(batch: Arrays) -> Arrays:
        feeds = strings.with_fingerprints(batch, [value.name for value in session.get_inputs()])
        results = zip(outputs, session.run(outputs, feeds), strict=True)
        return {k: features.as_array(x, "string") if x.dtype == object else x for k, x in results}

    yield run


def _gain(mode: Mode, is_signed: bool) -> str | None:
    if mode not in ("int8_calibrated", "int8_trained"):
        return None
    if is_signed:
        return (
            "Quantizing reduces the file size. Speed depends on the runtime: signed ranges suit "
            "TensorRT."
        )
    return "Quantizing reduces the file size and speeds up inference."


FORMAT = Format(write, opened, is_symmetric=lambda asked, qdq: asked is not False, gain=_gain)
