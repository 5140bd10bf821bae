"""Turns a graph's variables into constants, and folds its constants and batch norms.

These rewrites prepare a graph for export, and change its outputs only by rounding.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from harness.compat import op_definition, tf
from harness.export.graph import flow
from harness.export.graph.editable import COPIES, Graph, Node, node_of, port_of
from harness.export.graph.layout import channels_last
from harness.export.graph.writes import VARIABLES

BATCH_NORMS = {"FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"}
QUANTIZERS = ("FakeQuant", "QuantizeAndDequantize")

_PASS_THROUGH = {"Identity", "StopGradient", "PreventGradient", "Snapshot", "CheckNumerics"}
# These ops are not folded, because their outputs can be far larger than their inputs.
_EXPANDING = {"Fill", "Tile", "BroadcastTo", "OneHot"}
_MAX_FILLED = 1 << 16


def freeze_variables(graph: Graph, values: Mapping[str, Any]) -> None:
    """Replaces each variable with a constant of the same name, whose value is `values[name]`.

    The graph is changed in place. Ops that read or forward a variable, including into loops and
    branches, are changed to take an ordinary tensor in place of a reference or a resource handle.
    """
    for node in graph.nodes.values():
        source = graph.producer(graph.origin(node.name))
        if node.op in COPIES and source.op in VARIABLES:
            node.op, node.attr["T"].type = node.op.removeprefix("Ref"), source.attr["dtype"].type
    for node in list(graph.nodes.values()):
        if node.op in VARIABLES:
            graph.constant(node.name, values[node.name])
        elif node.op == "ReadVariableOp":
            graph.put(node.name, "Identity", node.input, T=node.attr["dtype"])
        elif node.op == "ResourceGather":
            batch_dims = node.attr["batch_dims"].i
            axis = graph.constant(graph.unused_name(f"{node.name}/axis"), np.int32(batch_dims))
            types = {"Tparams": node.attr["dtype"], "Tindices": node.attr["Tindices"]}
            inputs = [*node.input[:2], axis]
            graph.put(node.name, "GatherV2", inputs, **types, Taxis=tf.int32, batch_dims=batch_dims)


def simplify(graph: Graph, copies_kernels: bool = False) -> None:
    """Simplifies a frozen graph in place: folds constants and batch norms, and converts to NHWC.

    Args:
        graph: The graph to simplify.
        copies_kernels: Duplicates kernels that several layers share, so that each layer's batch
            norm can be folded into its own copy.
    """
    graph.prune()
    drop_pass_throughs(graph)
    fold_constants(graph)
    if copies_kernels:
        _unshare_kernels(graph)
    fold_batch_norms(graph)
    _keep_layer_norms_unfused(graph)
    channels_last(graph)
    # New constants inside a loop must be tied to it.
    flow.tie_constants(graph)


def drop_pass_throughs(graph: Graph) -> None:
    """Removes unneeded control edges, and ops such as Identity that only forward their input."""
    flow.drop_control_edges(graph)
    graph.redirect(
        {
            node.name: node.input[0]
            for node in graph.nodes.values()
            if node.op in _PASS_THROUGH and len(node.input) == 1
            if node.name not in graph.outputs and graph.producer(node.input[0]).op != "Switch"
        }
    )
    graph.prune()


def fold_constants(graph: Graph) -> None:
    """Replaces each subgraph that depends only on constants with its computed value.

    The graph is changed in place. Stateful, control-flow and quantization ops are not folded, nor
    are ops such as Tile, whose output can be far larger than their inputs.
    """
    known = {name for name in graph.values if not graph.nodes[name].input}
    for node in graph.nodes.values():
        is_small = (
            node.op == "Fill" and np.prod(graph.values.get(node.input[0], np.inf)) < _MAX_FILLED
        )
        expands = node.op in _EXPANDING and not is_small
        stays = expands or node.op in flow.OPS or node.op.startswith(QUANTIZERS)
        is_known = node.input and all(node_of(tensor) in known for tensor in node.input)
        if is_known and not stays and _gives_a_value(graph, node):
            known.add(node.name)
    edge = {
        tensor: None
        for node in graph.nodes.values()
        if node.name not in known
        for tensor in node.input
        if node_of(tensor) in known and tensor not in graph.values and tensor[0] != "^"
    }
    if not edge:
        return
    with graph.running(list(edge)) as run:
        results = run({})
    renamed = {x: graph.unused_name(f"{node_of(x)}_{port_of(x)}") for x in edge if port_of(x)}
    for tensor, value in results.items():
        is_text = isinstance(value, bytes)
        graph.constant(renamed.get(tensor, tensor), np.array(value, object) if is_text else value)
    graph.redirect(renamed)
    graph.prune()


def _gives_a_value(graph: Graph, node: Node) -> bool:
    """Returns whether the node could be replaced by a Const if all its inputs were constant.

    That is false for a stateful op, such as a random op, and for a variant, such as a TensorList.
    """
    is_stateful = getattr(op_definition(node.op), "is_stateful", False)
    return not is_stateful and graph.type_of(node.name) != tf.variant


def _keep_layer_norms_unfused(graph: Graph) -> None:
    """Rewrites the Rsqrt of each TF1 layer norm as Reciprocal(Sqrt(x)), to prevent a faulty fusion.

    With oneDNN on, TensorFlow matches gamma * rsqrt(variance + epsilon) once gamma is constant, and
    fuses it into a kernel that ignores epsilon.
    """
    consumers = graph.consumers()
    for node in [node for node in graph.nodes.values() if node.op == "Rsqrt"]:
        factors = (x for reader in consumers[node.name] if reader.op == "Mul" for x in reader.input)
        terms = graph.producer(node.input[0]).input
        if any(x in graph.values for x in factors) and any(
            graph.producer(x).op == "Mean" for x in terms
        ):
            root = graph.put(
                graph.unused_name(f"{node.name}/Sqrt"), "Sqrt", node.input, **node.attr
            )
            graph.put(node.name, "Reciprocal", [root], **node.attr)


def _unshare_kernels(graph: Graph) -> None:
    """Gives each convolution that feeds a batch norm its own copy of a shared kernel.

    Folding the batch norm scales the kernel, which would otherwise change the other layers that use
    it.
    """
    consumers = graph.consumers()
    for node in [node for node in graph.nodes.values() if node.op in BATCH_NORMS]:
        layer = graph.producer(node.input[0])
        kernel = layer.input[1] if layer.op in ("Conv2D", "DepthwiseConv2dNative") else ""
        if kernel in graph.values and len(consumers[kernel]) > 1:
            name = graph.unused_name(f"{layer.name}/kernel")
            layer.input[1] = graph.constant(name, graph.values[kernel])


def fold_batch_norms(graph: Graph) -> None:
    """Folds each inference-mode batch norm into the kernel of the layer before it.

    The graph is changed in place. A Mul by one constant per channel is folded too. If the kernel
    cannot be scaled, as when it is shared, a fused batch norm becomes a Mul and a BiasAdd. One that
    is not 4-D and float32, or whose statistics outputs are read, is left alone.
    """
    consumers = graph.consumers()
    for node in list(graph.nodes.values()):
        if node.op == "Mul" and node.name not in graph.outputs:
            # An unfused batch norm appears as a multiplication by one constant per channel.
            x, scale = node.input[0], graph.values.get(node.input[1], ())
            can_scale = _can_scale(graph, x, consumers, "NHWC")
            if can_scale and np.shape(scale) == (_channels(graph, x),):
                _scale(graph, x, scale)
                graph.redirect({node.name: x})
                consumers[x] = consumers[node.name]
        elif node.op in BATCH_NORMS and all(name in graph.values for name in node.input[1:5]):
            _fold_batch_norm(graph, node, consumers)


def _fold_batch_norm(graph: Graph, node: Node, consumers: Mapping[str, list[Node]]) -> None:
    x, layout = node.input[0], node.attr["data_format"].s.decode() or "NHWC"
    is_read_otherwise = any(f"{node.name}:{port}" in consumers for port in range(1, 6))
    is_plain = node.attr["T"].type == tf.float32 and len(layout) == 4
    if is_read_otherwise or node.attr["is_training"].b or not is_plain:
        return
    gamma, beta, mean, variance = (np.float64(graph.values[name]) for name in node.input[1:5])
    scale = gamma / np.sqrt(variance + node.attr["epsilon"].f)
    shift = beta - mean * scale
    if not _can_scale(graph, x, consumers, layout):
        shaped = np.float32(scale if layout == "NHWC" else scale[:, None, None])
        factor = graph.constant(graph.unused_name(f"{node.name}/scale"), shaped)
        x = graph.put(graph.unused_name(f"{node.name}/mul"), "Mul", [x, factor], T=tf.float32)
    else:
        _scale(graph, x, scale)
        if (before := graph.producer(x)).op == "BiasAdd":
            x, shift = before.input[0], shift + graph.values[before.input[1]]
    bias = graph.constant(graph.unused_name(f"{node.name}/shift"), np.float32(shift))
    graph.put(node.name, "BiasAdd", [x, bias], T=tf.float32, data_format=layout)


def _parts(graph: Graph, node: Node) -> list[str]:
    """Returns the tensors that a BiasAdd or a ConcatV2 passes on, or [] for any other op.

    These are all inputs but the bias or the axis. To scale the node's output, each must be scaled.
    """
    return list(node.input[:-1]) if node.op in ("BiasAdd", "ConcatV2") else []


def _can_scale(graph: Graph, tensor: str, consumers: Mapping[str, list[Node]], layout: str) -> bool:
    """Returns whether a per-channel scale of `tensor` can be folded into the weights before it.

    The tensor must come from a convolution or a matmul with constant weights, possibly through
    BiasAdds and concatenations of channels, and nothing else may read those weights or the tensors
    on the way.

    Args:
        graph: The frozen graph.
        tensor: The name of the tensor to scale, such as a batch norm's input.
        consumers: The result of `graph.consumers()`.
        layout: The tensor's data format, "NHWC" or "NCHW".
    """
    node = graph.producer(tensor)
    kinds = ("Conv2D", "DepthwiseConv2dNative", "MatMul", "BiasAdd", "ConcatV2")
    if node.op not in kinds or len(consumers[tensor]) != 1 or node.input[-1] not in graph.values:
        return False
    if node.op == "ConcatV2":
        is_fit = int(graph.values[node.input[-1]]) in ((3, -1) if layout == "NHWC" else (1,))
    else:
        own_layout = node.attr["data_format"].s.decode() if "data_format" in node.attr else "NHWC"
        is_transposed = "transpose_b" in node.attr and node.attr["transpose_b"].b
        is_fit = own_layout == layout and len(consumers[node.input[1]]) == 1 and not is_transposed
    return is_fit and all(_can_scale(graph, x, consumers, layout) for x in _parts(graph, node))


def _channels(graph: Graph, tensor: str) -> int:
    node = graph.producer(tensor)
    if node.op == "ConcatV2":
        return sum(_channels(graph, part) for part in _parts(graph, node))
    shape = graph.values[node.input[1]].shape
    return int(shape[-1] * (shape[-2] if node.op == "DepthwiseConv2dNative" else 1))


def _scale(graph: Graph, tensor: str, scale: Any) -> None:
    """Multiplies each channel of `tensor` by its entry in `scale`, by changing the graph's weights.

    It scales the kernels and biases that produce the tensor. `_can_scale` must be true for the
    tensor.
    """
    node = graph.producer(tensor)
    if node.op != "ConcatV2":
        value = graph.values[node.input[1]]
        shaped = scale.reshape(value.shape[2:]) if node.op == "DepthwiseConv2dNative" else scale
        graph.values[node.input[1]] = (value * shaped).astype(value.dtype)
    for part in _parts(graph, node):
        own, scale = np.split(scale, [_channels(graph, part)])
        _scale(graph, part, own)
