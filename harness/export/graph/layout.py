"""Moves channels-first layers to channels-last, the only layout that every CPU kernel has."""

import numpy as np

from harness.compat import tf
from harness.export.graph.editable import Graph, Node

_TO_LAST, _TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
_LAYERS = {"Conv2D", "DepthwiseConv2dNative", "MaxPool", "AvgPool"}
# They follow, so that the transposes between two layers cancel.
_ELEMENTWISE = {"Relu", "Relu6", "LeakyRelu", "Elu", "Sigmoid", "Tanh", "Add", "AddV2"}


def channels_last(graph: Graph) -> None:
    """Each such node gets a twin that does its work, and itself becomes a transpose of that."""
    twins: dict[str, str] = {}

    def transpose(name: str, tensor: str, order: tuple[int, ...], like: Node) -> str:
        axes = graph.constant(graph.unused_name(f"{name}/order"), np.array(order, np.int32))
        return graph.put(name, "Transpose", [tensor, axes], T=like.attr["T"], Tperm=tf.int32)

    for node in graph.ancestors(graph.outputs):
        is_first = "data_format" in node.attr and node.attr["data_format"].s == b"NCHW"
        if any(tensor[0] == "^" for tensor in node.input):
            continue
        if is_first and node.op in _LAYERS and (x := node.input[0]) not in twins:
            name = graph.unused_name(f"{x.replace(':', '_')}/nhwc")
            twins[x] = transpose(name, x, _TO_LAST, node)
        if is_first and node.op in _LAYERS | {"BiasAdd"} and node.input[0] in twins:
            inputs = [twins[node.input[0]], *node.input[1:]]
        elif node.op in _ELEMENTWISE and all(tensor in twins for tensor in node.input):
            inputs = [twins[tensor] for tensor in node.input]
        else:
            continue
        twin = graph.put(graph.unused_name(f"{node.name}/nhwc"), node.op, inputs, **node.attr)
        if is_first:
            _reorder_attributes(graph.nodes[twin])
        twins[node.name] = twin
        transpose(node.name, twin, _TO_FIRST, node)
    graph.prune()


def _reorder_attributes(node: Node) -> None:
    node.attr["data_format"].s = b"NHWC"
    for name in ("strides", "ksize", "dilations", "explicit_paddings"):
        if name in node.attr and (values := node.attr[name].list.i):
            values[:] = np.reshape(values, (4, -1))[list(_TO_LAST)].ravel().tolist()
