"""Puts narrow weights and quantizers into a float graph."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.compat import tf
from harness.export.graph import flow
from harness.export.graph.editable import Graph, Node, data_inputs
from harness.export.graph.folding import QUANTIZERS
from harness.export.quantization import weight_codes
from harness.export.quantization.calibration import Range
from harness.export.quantization.weight_codes import Codes

_MIN_EMBEDDING_VALUES = 1 << 16


def has_quantizers(graph: Graph) -> bool:
    return any(node.op.startswith(QUANTIZERS) for node in graph.nodes.values())


def has_qdq(graph: Graph) -> bool:
    return any(node.op.startswith("QuantizeAndDequantize") for node in graph.nodes.values())


def weight_axes(graph: Graph) -> dict[str, int]:
    """The float kernels and tables, each with its axis of output channels or rows."""
    axes = {}
    for node in graph.nodes.values():
        if node.op in ("Gather", "GatherV2"):
            axes[graph.origin(node.input[0])] = 0
        elif node.op in ("MatMul", "BatchMatMul", "BatchMatMulV2"):
            flag = "transpose_b" if node.op == "MatMul" else "adj_y"
            axes.setdefault(graph.origin(node.input[1]), -2 if node.attr[flag].b else -1)
        elif node.op in ("Conv2D", "Conv3D", "Einsum"):
            axes[graph.origin(data_inputs(node)[-1])] = -1
        elif node.op in ("DepthwiseConv2dNative", "Conv2DBackpropInput"):
            axes[graph.origin(node.input[1])] = -2
        elif node.op in ("BlockLSTM", "BlockLSTMV2", "LSTMBlockCell"):
            axes[graph.origin(node.input[4 if node.op.startswith("Block") else 3])] = -1
    values = {name: graph.values[name] for name in axes if name in graph.values}
    return {
        name: axes[name]
        for name, value in values.items()
        if value.dtype == np.float32 and value.ndim > 1 and value.size >= weight_codes.MIN_VALUES
        if not is_scale(name, value)
    }


def is_scale(name: str, value: Any) -> bool:
    """Whether it holds the scale of each row of a table that is narrow already."""
    return "/scale" in name and bool(value.size == len(value))


def store_embeddings(graph: Graph, half: bool) -> None:
    """Narrows each large table that is only looked up, so that only those rows are widened."""
    consumers = graph.consumers()
    for name in weight_axes(graph):
        table, readers = graph.values[name], consumers[name]
        if table.size < _MIN_EMBEDDING_VALUES or not all(
            _looks_up(graph, x, name) for x in readers
        ):
            continue
        if half and np.abs(table).max() > np.finfo(np.float16).max:
            continue
        arrays = [np.float16(table)] if half else weight_codes.per_channel(table, 0)[:2]
        keys = ("half",) if half else ("int8", "scale")
        parts = {
            k: graph.constant(graph.unused_name(f"{name}/{k}"), x)
            for k, x in zip(keys, arrays, strict=True)
        }
        for node in readers:
            rows = []
            for key, part in parts.items():
                types = {**node.attr, "Tparams": graph.type_of(part)}
                gather = graph.unused_name(f"{node.name}/{key}")
                rows.append(graph.put(gather, node.op, [part, *node.input[1:]], **types))
            wide = node.name if half else graph.unused_name(f"{node.name}/steps")
            graph.put(wide, "Cast", rows[:1], SrcT=graph.type_of(rows[0]), DstT=tf.float32)
            if not half:
                graph.put(node.name, "Mul", [wide, rows[1]], T=tf.float32)
    graph.prune()


def _looks_up(graph: Graph, node: Node, table: str) -> bool:
    axis = graph.values.get(node.input[2]) if node.op == "GatherV2" else None
    return bool((node.op == "Gather" or axis == 0) and node.input[0] == table)


def store_float16(graph: Graph) -> None:
    store_embeddings(graph, half=True)
    for name in weight_axes(graph):
        if np.abs(graph.values[name]).max() <= np.finfo(np.float16).max:
            half = graph.constant(graph.unused_name(f"{name}/half"), np.float16(graph.values[name]))
            graph.put(name, "Cast", [half], SrcT=tf.float16, DstT=tf.float32)
    graph.prune()


def store_int8(graph: Graph) -> None:
    """Weights under a trained quantizer keep its grid, and all others get a scale a channel."""
    store_embeddings(graph, half=False)
    for name, axis in weight_axes(graph).items():
        _store(graph, name, weight_codes.per_channel(graph.values[name], axis))
    for node in trained_weight_quantizers(graph):
        weights = _quantized(graph, node)
        _store(
            graph,
            node.input[0],
            weight_codes.of_grid(weights) or weight_codes.per_channel(weights, -1),
        )
    graph.prune()


def trained_weight_quantizers(graph: Graph) -> list[Node]:
    quantizers = (node for node in graph.nodes.values() if node.op.startswith(QUANTIZERS))
    return [node for node in quantizers if node.input[0] in graph.values]


def apply_weight_quantizers(graph: Graph) -> None:
    for node in trained_weight_quantizers(graph):
        graph.constant(node.name, _quantized(graph, node))
    graph.prune()


def replace_qdq(graph: Graph) -> None:
    """With FakeQuant ops of the same grid."""
    for node in list(graph.nodes.values()):
        if node.op.startswith("QuantizeAndDequantize") and node.attr["range_given"].b:
            low, high = (graph.values[name] for name in node.input[1:3])
            step = max(high / 127, -low / 128)
            _put_fake_quant(graph, node.name, node.input[0], Range(-128 * step, 127 * step))


def mark_weights(graph: Graph) -> None:
    """Quantizers on float kernels, which is how the TFLite converter wants them."""
    consumers = graph.consumers()
    for name, axis in weight_axes(graph).items():
        if any(node.op in flow.OPS for node in consumers[name]):
            continue  # The activations inside a loop have no ranges.
        weights = graph.values[name]
        codes = weight_codes.per_channel(weights, axis)
        limit, op = 127 * codes.scale.ravel(), "FakeQuantWithMinMaxVarsPerChannel"
        # The converter cannot move a scale for each channel through a matrix's transpose.
        if axis != -1 or weights.ndim != 4:
            limit, op = limit.max(), "FakeQuantWithMinMaxVars"
        parts = {"float": weights, "min": -limit, "max": limit}
        inputs = [graph.constant(graph.unused_name(f"{name}/{k}"), x) for k, x in parts.items()]
        graph.put(name, op, inputs, num_bits=8, narrow_range=True)
    graph.prune()


def quantize_activations(graph: Graph, ranges: Mapping[str, Range], symmetric: bool) -> None:
    """Symmetric quantizers are signed and have no zero point, which TensorRT requires."""
    names = {x: graph.unused_name(f"{x.replace(':', '_')}/quantized") for x in ranges}
    for node in graph.nodes.values():
        node.input[:] = [names.get(tensor, tensor) for tensor in node.input]
    for tensor, limits in ranges.items():
        (_put_qdq if symmetric else _put_fake_quant)(graph, names[tensor], tensor, limits)
    graph.prune()


def _ends(graph: Graph, name: str, limits: Range) -> list[str]:
    ends = limits._asdict().items()
    return [graph.constant(graph.unused_name(f"{name}/{end}"), np.float32(x)) for end, x in ends]


def _put_fake_quant(graph: Graph, name: str, tensor: str, limits: Range) -> None:
    inputs = [tensor, *_ends(graph, name, limits)]
    graph.put(name, "FakeQuantWithMinMaxVars", inputs, num_bits=8, narrow_range=False)


def _put_qdq(graph: Graph, name: str, tensor: str, limits: Range) -> None:
    high = max(limits.high, -limits.low)
    ends = _ends(graph, name, Range(-high * 128 / 127, high))
    inputs = [tensor, *ends, graph.constant(f"{name}/bits", np.int32(8))]
    settings = {"signed_input": True, "range_given": True, "narrow_range": False}
    graph.put(name, "QuantizeAndDequantizeV3", inputs, T=tf.float32, **settings)


def _quantized(graph: Graph, quantizer: Node) -> NDArray[Any]:
    with graph.running([quantizer.name]) as run:
        return np.asarray(run({})[quantizer.name])


def _store(graph: Graph, name: str, stored: Codes) -> None:
    """Plain ops, which every version of TensorFlow has. `name` stays that of the weights."""

    def part(suffix: str) -> str:
        return graph.unused_name(f"{name}/{suffix}")

    codes = graph.constant(part("int8"), stored.codes)
    steps = graph.put(part("steps"), "Cast", [codes], SrcT=tf.int8, DstT=tf.float32)
    if stored.zero_point:
        zero = graph.constant(part("zero_point"), np.float32(stored.zero_point))
        steps = graph.put(part("centred"), "Sub", [steps, zero], T=tf.float32)
    graph.put(name, "Mul", [steps, graph.constant(part("scale"), stored.scale)], T=tf.float32)
