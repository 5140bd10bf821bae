"""Rewrites a float graph to store its weights as int8 or float16, and to quantize activations."""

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
    """Returns whether the graph has any FakeQuant or QuantizeAndDequantize ops."""
    return any(node.op.startswith(QUANTIZERS) for node in graph.nodes.values())


def has_qdq(graph: Graph) -> bool:
    """Returns whether the graph has any QuantizeAndDequantize ops."""
    return any(node.op.startswith("QuantizeAndDequantize") for node in graph.nodes.values())


def weight_axes(graph: Graph) -> dict[str, int]:
    """Returns the float32 kernels and embedding tables that are worth quantizing.

    The result maps each constant's name to its axis of output channels, or of rows for a table.
    """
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
    return {
        name: axis
        for name, axis in axes.items()
        if name in graph.values and is_worth_quantizing(name, graph.values[name])
    }


def is_worth_quantizing(name: str, value: Any) -> bool:
    """Returns whether a kernel or an embedding table is worth storing as int8 or float16.

    Its array `value` must be float32, have two or more dimensions, and not be tiny. The per-row
    scales of an already quantized table must not be quantized again. They are recognised by the
    constant's `name`, and by having one element in each row.
    """
    if value.dtype != np.float32 or value.ndim < 2 or value.size < weight_codes.MIN_VALUES:
        return False
    return not ("/scale" in name and value.size == len(value))


def store_embeddings(graph: Graph, half: bool) -> None:
    """Stores large embedding tables as int8, or as float16 if `half` is set.

    The graph is changed in place. Only the rows that are gathered are converted back to float32.
    Tables that any other op reads are left alone, as are tables that would overflow float16.
    """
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
    """Stores kernels and embedding tables as float16, each followed by a cast to float32.

    The graph is changed in place. Weights that would overflow float16 stay float32.
    """
    store_embeddings(graph, half=True)
    for name in weight_axes(graph):
        if np.abs(graph.values[name]).max() <= np.finfo(np.float16).max:
            half = graph.constant(graph.unused_name(f"{name}/half"), np.float16(graph.values[name]))
            graph.put(name, "Cast", [half], SrcT=tf.float16, DstT=tf.float32)
    graph.prune()


def store_int8(graph: Graph) -> None:
    """Stores kernels and embedding tables as int8, followed by ops that convert them to float32.

    The graph is changed in place. Weights from quantization-aware training keep their trained
    levels. All others get one scale per channel.
    """
    store_embeddings(graph, half=False)
    for name, axis in weight_axes(graph).items():
        _store(graph, name, weight_codes.per_channel(graph.values[name], axis))
    for node in trained_weight_quantizers(graph):
        weights = _quantized(graph, node)
        codes = weight_codes.of_grid(weights) or weight_codes.per_channel(weights, -1)
        _store(graph, node.input[0], codes)
    graph.prune()


def trained_weight_quantizers(graph: Graph) -> list[Node]:
    """Returns the FakeQuant and QuantizeAndDequantize nodes whose input is a constant weight.

    They come from quantization-aware training.
    """
    quantizers = (node for node in graph.nodes.values() if node.op.startswith(QUANTIZERS))
    return [node for node in quantizers if node.input[0] in graph.values]


def apply_weight_quantizers(graph: Graph) -> None:
    """Replaces each quantization op on a weight with a float constant of its output.

    The graph is changed in place. Those ops come from quantization-aware training, so the new
    constants hold the weights rounded to their trained levels.
    """
    for node in trained_weight_quantizers(graph):
        graph.constant(node.name, _quantized(graph, node))
    graph.prune()


def replace_qdq(graph: Graph) -> None:
    """Replaces QuantizeAndDequantize ops with FakeQuant ops that have the same levels.

    The graph is changed in place, for the TFLite converter. Only ops with `range_given` are
    replaced, and they are assumed to be signed and 8-bit.
    """
    for node in list(graph.nodes.values()):
        if node.op.startswith("QuantizeAndDequantize") and node.attr["range_given"].b:
            low, high = (graph.values[name] for name in node.input[1:3])
            step = max(high / 127, -low / 128)
            _put_fake_quant(graph, node.name, node.input[0], Range(-128 * step, 127 * step))


def mark_weights(graph: Graph) -> None:
    """Puts a FakeQuant op on each float kernel, which tells the TFLite converter to use int8."""
    consumers = graph.consumers()
    for name, axis in weight_axes(graph).items():
        if any(node.op in flow.OPS for node in consumers[name]):
            continue  # The activations inside a loop have no ranges.
        weights = graph.values[name]
        codes = weight_codes.per_channel(weights, axis)
        limit, op = 127 * codes.scale.ravel(), "FakeQuantWithMinMaxVarsPerChannel"
        # The converter cannot move per-channel scales through the transpose of a matrix.
        if axis != -1 or weights.ndim != 4:
            limit, op = limit.max(), "FakeQuantWithMinMaxVars"
        parts = {"float": weights, "min": -limit, "max": limit}
        inputs = [graph.constant(graph.unused_name(f"{name}/{k}"), x) for k, x in parts.items()]
        graph.put(name, op, inputs, num_bits=8, narrow_range=True)
    graph.prune()


def quantize_activations(graph: Graph, ranges: Mapping[str, Range], symmetric: bool) -> None:
    """Inserts a quantization op after each tensor in `ranges`.

    The graph is changed in place, and `ranges` maps tensor names to their calibrated ranges. If
    `symmetric` is set, the new ops are signed QuantizeAndDequantize ops without a zero point, as
    TensorRT requires. Otherwise they are FakeQuant ops.
    """
    names = {x: graph.unused_name(f"{x.replace(':', '_')}/quantized") for x in ranges}
    graph.redirect(names)
    for tensor, limits in ranges.items():
        (_put_qdq if symmetric else _put_fake_quant)(graph, names[tensor], tensor, limits)
    graph.prune()


def _put_bounds(graph: Graph, name: str, limits: Range) -> list[str]:
    """Adds constants for the minimum and the maximum of a range, and returns their names.

    `limits` is the range, and `name` is the quantization op that will read them, under whose name
    scope they go.
    """
    bounds = limits._asdict().items()
    return [graph.constant(graph.unused_name(f"{name}/{key}"), np.float32(x)) for key, x in bounds]


def _put_fake_quant(graph: Graph, name: str, tensor: str, limits: Range) -> None:
    inputs = [tensor, *_put_bounds(graph, name, limits)]
    graph.put(name, "FakeQuantWithMinMaxVars", inputs, num_bits=8, narrow_range=False)


def _put_qdq(graph: Graph, name: str, tensor: str, limits: Range) -> None:
    high = max(limits.high, -limits.low)
    bounds = _put_bounds(graph, name, Range(-high * 128 / 127, high))
    inputs = [tensor, *bounds, graph.constant(f"{name}/bits", np.int32(8))]
    settings = {"signed_input": True, "range_given": True, "narrow_range": False}
    graph.put(name, "QuantizeAndDequantizeV3", inputs, T=tf.float32, **settings)


def _quantized(graph: Graph, quantizer: Node) -> NDArray[Any]:
    with graph.running([quantizer.name]) as run:
        return np.asarray(run({})[quantizer.name])


def _store(graph: Graph, name: str, stored: Codes) -> None:
    """Replaces the weight `name` with an int8 constant and ops that convert it to float32.

    `stored` holds the int8 values, with their scale and zero point. The conversion uses only Cast,
    Sub and Mul, which every TensorFlow version has. The last op takes over `name`, so the weight's
    readers need no change.
    """

    def part(suffix: str) -> str:
        return graph.unused_name(f"{name}/{suffix}")

    codes = graph.constant(part("int8"), stored.codes)
    steps = graph.put(part("steps"), "Cast", [codes], SrcT=tf.int8, DstT=tf.float32)
    if stored.zero_point:
        zero = graph.constant(part("zero_point"), np.float32(stored.zero_point))
        steps = graph.put(part("centred"), "Sub", [steps, zero], T=tf.float32)
    graph.put(name, "Mul", [steps, graph.constant(part("scale"), stored.scale)], T=tf.float32)
