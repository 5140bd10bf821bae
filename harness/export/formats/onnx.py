"""ONNX, through tf2onnx. Its inputs and outputs have the names of the graph's nodes."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from harness.compat import quiet_import
from harness.errors import InputError
from harness.export import quantizing, weight_codes
from harness.export.graph import Runner
from harness.export.plan import Ends, Plan, require_fit
from harness.training import host

# The first with a scale for each channel.
_OPSET = 13


def write(plan: Plan, path: Path) -> None:
    graph = plan.graph
    require_fit(graph.weight_bytes, "the float graph that tf2onnx reads")
    quantizing.apply_weight_quantizers(graph)
    quantizing.quantize_activations(graph, plan.ranges, plan.symmetric)
    model = _convert(graph)
    if plan.mode != "float32":
        _narrow_weights(model, half=plan.mode == "float16_weights")
    path.write_bytes(model.SerializeToString())


def _convert(graph: Any) -> Any:
    logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)
    with quiet_import():
        import tf2onnx

    inputs, outputs = ([f"{name}:0" for name in side] for side in (graph.inputs, graph.outputs))
    try:
        model, _ = tf2onnx.convert.from_graph_def(
            graph.to_graph_def(),
            input_names=inputs,
            output_names=outputs,
            opset=_OPSET,
            tensors_to_rename={name: name.removesuffix(":0") for name in inputs + outputs},
        )
    except Exception as error:  # The converter raises many kinds.
        raise InputError(
            f"tf2onnx cannot convert the graph: {error}. Use another --format."
        ) from None
    for node in model.graph.node:
        if not node.domain and not onnx.defs.has(node.op_type):
            raise InputError(
                f"tf2onnx cannot convert the node {node.name} ({node.op_type}). Cut it off with "
                "--output_node_names, or use another --format."
            )
    return model


def _weight_axes(model: Any) -> dict[str, int]:
    axes = {}
    for node in model.graph.node:
        if node.op_type in ("Conv", "Gather"):
            axes[node.input[node.op_type == "Conv"]] = 0
        elif node.op_type in ("MatMul", "Gemm"):
            is_transposed = any(a.name == "transB" and a.i for a in node.attribute)
            axes.setdefault(node.input[1], 0 if is_transposed else -1)
    return axes


def _narrow_weights(model: Any, half: bool) -> None:
    """Stores each kernel narrow, behind a node that widens it under its old name."""
    axes, widening = _weight_axes(model), []
    for tensor in list(model.graph.initializer):
        name, weights = tensor.name, numpy_helper.to_array(tensor)
        is_kernel = name in axes and weights.dtype == np.float32 and weights.ndim > 1
        if not is_kernel or weights.size < weight_codes.MIN_VALUES:
            continue
        parts: dict[str, Any] = {"half": weights.astype(np.float16)}
        op, settings = "Cast", {"to": int(onnx.TensorProto.FLOAT)}
        if not half:
            stored = weight_codes.of_grid(weights) or weight_codes.per_channel(weights, axes[name])
            scale = stored.scale.ravel() if stored.scale.ndim else stored.scale
            zero_point = np.full(scale.shape, stored.zero_point, np.int8)
            parts = {"int8": stored.codes, "scale": scale, "zero_point": zero_point}
            op, settings = "DequantizeLinear", {"axis": axes[name] % weights.ndim}
        first, *rest = (numpy_helper.from_array(x, f"{name}/{key}") for key, x in parts.items())
        tensor.CopyFrom(first)
        model.graph.initializer.extend(rest)
        widening.append(
            helper.make_node(op, [f"{name}/{key}" for key in parts], [name], **settings)
        )
    for node in reversed(widening):
        model.graph.node.insert(0, node)


@contextlib.contextmanager
def opened(path: Path, ends: Ends) -> Iterator[Runner]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = host.usable_cores()
    # Idle threads would take the cores from the checkpoint that runs in between.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not host.has_vnni():  # There, the faster int8 products can saturate.
        options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    outputs = list(ends.outputs)
    yield lambda batch: dict(zip(outputs, session.run(outputs, dict(batch)), strict=True))
