"""Tells which tensors hold a value for each example, and which are statistics of a whole batch."""

import collections

import numpy as np

from harness.export.graph.editable import Graph, Node, data_inputs, node_of, port_of, reachable
from harness.export.graph.folding import BATCH_NORMS
from harness.export.sources.graph_files import feeders

REDUCTIONS = {"Mean", "Sum", "Max", "Min", "Prod", "EuclideanNorm"}
SHAPE_OPS = {"Shape", "ShapeN", "Size", "Rank"}


def is_training_norm(node: Node) -> bool:
    """Returns whether the node is a fused batch norm with `is_training=True`."""
    return node.op in BATCH_NORMS and bool(node.attr["is_training"].b)


def reduces_first_axis(graph: Graph, node: Node) -> bool:
    """Returns whether the node reduces its input over axis 0, which is usually the batch."""
    if node.op == "MatMul":
        return "transpose_a" in node.attr and bool(node.attr["transpose_a"].b)
    if node.op not in REDUCTIONS:
        return bool(node.op == "UnsortedSegmentSum")
    # Axes that are not constant come from a reduction over all axes.
    axes = np.ravel(graph.values.get(graph.origin(node.input[1]), 0))
    return 0 in axes or -(graph.saved_shape(node.input[0]).rank or 0) in axes


class Dependence:
    """How each node of a graph depends on the values (not the shapes) of the graph's inputs.

    It tells the nodes that hold a value for each example from those that hold a statistic of the
    whole batch, such as batch norm's mean. It follows the data edges from the graph's inputs, its
    other non-scalar placeholders and its input pipeline, and notes where they pass through a
    reduction over the batch.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        readers: dict[str, list[tuple[str, Node]]] = collections.defaultdict(list)
        for node in graph.nodes.values():
            for tensor in data_inputs(node) if node.op not in SHAPE_OPS else ():
                readers[node_of(tensor)].append((tensor, node))

        def reduces(tensor: str, reader: Node) -> bool:
            return _is_fused_statistic(graph, tensor) or reduces_first_axis(graph, reader)

        fed = (
            node.name
            for node in graph.nodes.values()
            if feeders(node) or (node.op == "Placeholder" and node.attr["shape"].shape.dim)
        )
        self.per_example = reachable(
            [*graph.inputs, *fed],
            lambda name: (node.name for x, node in readers[name] if not reduces(x, node)),
        )
        reductions = (
            node.name for name in self.per_example for x, node in readers[name] if reduces(x, node)
        )
        after = reachable(reductions, lambda name: (node.name for _, node in readers[name]))
        # Nodes that depend on the inputs only through a reduction across the batch.
        self.reduced = after - self.per_example

    def is_statistic(self, tensor: str) -> bool:
        """Returns whether the tensor depends on the inputs only via a reduction over the batch."""
        return node_of(tensor) in self.reduced or _is_fused_statistic(self.graph, tensor)

    def is_per_example(self, tensor: str) -> bool:
        """Returns whether the tensor depends on individual examples of the batch."""
        return node_of(tensor) in self.per_example and not self.is_statistic(tensor)


def _is_fused_statistic(graph: Graph, tensor: str) -> bool:
    return port_of(tensor) in (1, 2) and is_training_norm(graph.producer(tensor))
