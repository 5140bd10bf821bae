"""Converts NCHW layers to NHWC, the only data format that every CPU kernel supports."""

import numpy as np

from harness.compat import tf
from harness.export.graph.editable import Graph, Node

_TO_LAST, _TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
_LAYERS = {"Conv2D", "DepthwiseConv2dNative", "MaxPool", "AvgPool"}
# These ops are converted too, so that no transposes remain between two layers.
_ELEMENTWISE = {"Relu", "Relu6", "LeakyRelu", "Elu", "Sigmoid", "Tanh", "Add", "AddV2"}


def channels_last(graph: Graph) -> None:
    """Rewrites the graph in place so that its NCHW convolutions and pooling run in NHWC.

    Each such node gets an NHWC copy that does the work. The original node becomes a transpose of
    that copy back to NCHW, and is pruned if nothing needs it.
    """
    nhwc_of: dict[str, str] = {}

    def transpose(name: str, tensor: str, order: tuple[int, ...], like: Node) -> str:
        axes = graph.constant(graph.unused_name(f"{name}/order"), np.array(order, np.int32))
        return graph.put(name, "Transpose", [tensor, axes], T=like.attr["T"], Tperm=tf.int32)

    for node in graph.needed_nodes():
        is_first = "data_format" in node.attr and node.attr["data_format"].s == b"NCHW"
        if any(tensor[0] == "^" for tensor in node.input):
            continue
        if is_first and node.op in _LAYERS and (x := node.input[0]) not in nhwc_of:
            name = graph.unused_name(f"{x.replace(':', '_')}/nhwc")
            nhwc_of[x] = transpose(name, x, _TO_LAST, node)
        if is_first and node.op in _LAYERS | {"BiasAdd"} and node.input[0] in nhwc_of:
            inputs = [nhwc_of[node.input[0]], *node.input[1:]]
        elif node.op in _ELEMENTWISE and all(tensor in nhwc_of for tensor in node.input):
            inputs = [nhwc_of[tensor] for tensor in node.input]
        else:
            continue
        nhwc = graph.put(graph.unused_name(f"{node.name}/nhwc"), node.op, inputs, **node.attr)
        if is_first:
            _reorder_attributes(graph.nodes[nhwc])
        nhwc_of[node.name] = nhwc
        transpose(node.name, nhwc, _TO_FIRST, node)
    graph.prune()


def _reorder_attributes(node: Node) -> None:
    node.attr["data_format"].s = b"NHWC"
    for name in ("strides", "ksize", "dilations", "explicit_paddings"):
        if name in node.attr and (values := node.attr[name].list.i):
            values[:] = np.reshape(values, (4, -1))[list(_TO_LAST)].ravel().tolist()
