"""Replaces nodes of a graph with the TensorFlow ops that a Python function builds."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from harness.compat import Tensor, tf
from harness.errors import InputError
from harness.export.graph import branches, flow
from harness.export.graph.editable import (
    EXCLUDE_NODE,
    Graph,
    Node,
    data_inputs,
    explained,
    node_of,
    port_of,
)

# Takes the NodeDef to replace and its input tensors, and returns the new output tensors.
Builder = Callable[..., Sequence[Tensor]]

# Constant inputs of up to this many elements reach a builder as constants, not placeholders.
_MAX_KNOWN_VALUES = 64


def expand(graph: Graph, builders: Mapping[str, Builder], flatten: bool = True) -> bool:
    """Replaces nodes of certain op types with equivalent ops, which Python functions build.

    Only nodes that the outputs depend on are replaced.

    Args:
        graph: The graph to change in place.
        builders: For each op type to replace, a function that takes the NodeDef and its input
            tensors, and returns the new output tensors.
        flatten: Afterwards, inlines all functions, including the loops that builders create.

    Returns:
        Whether any node was replaced.
    """
    nodes = [node for node in graph.needed_nodes() if node.op in builders]
    if not nodes:
        return False
    shapes = inferred_shapes(graph, [tensor for node in nodes for tensor in data_inputs(node)])
    # Replacing one node renames the inputs of another.
    inputs = {node.name: [shapes[tensor] for tensor in data_inputs(node)] for node in nodes}
    for node in nodes:
        splice(graph, node, builders[node.op], inputs[node.name])
    if flatten:
        branches.resolve(graph)
        flow.drop_control_edges(graph)
    return True


def splice(graph: Graph, node: Node, build: Builder, shapes: Sequence[Any]) -> None:
    """Replaces one node with the ops that `build(node, *inputs)` creates.

    Args:
        graph: The graph to change in place.
        node: The node to replace.
        build: Creates the new ops, and returns their outputs.
        shapes: The static shape of each data input of the node, or None if it is unknown. An input
            whose entry is False is not passed to `build`.
    """
    scope, sources = graph.unused_name(f"{node.name}/plain"), {}
    with tf.Graph().as_default() as built, tf.name_scope(f"{scope}/"):
        inputs = []
        for tensor, shape in zip(data_inputs(node), shapes, strict=True):
            known = graph.values.get(graph.origin(tensor))
            if shape is not False and known is not None and known.size <= _MAX_KNOWN_VALUES:
                inputs.append(tf.constant(known, graph.type_of(tensor)))
            elif shape is not False:
                inputs.append(tf.placeholder(graph.type_of(tensor), shape))
                sources[inputs[-1].op.name] = tensor
        with explained(
            f"the node {node.name} ({node.op}) cannot be rewritten in ops that this format "
            "supports",
            f"{EXCLUDE_NODE}.",
        ):
            results = [x.name.removesuffix(":0") for x in build(node, *inputs)]
    graph_def, controls = built.as_graph_def(), _scope_controls(graph, node)
    known = {function.signature.name for function in graph.library.function}
    new = [x for x in graph_def.library.function if x.signature.name not in known]
    graph.library.function.extend(new)
    for part in graph_def.node:
        if part.name in sources:
            graph.put(part.name, "Identity", [sources[part.name], *controls], T=part.attr["dtype"])
        else:
            part.input.extend([] if part.input else controls)
            graph.adopt(part)
    graph.replace(node.name, results)


def _scope_controls(graph: Graph, node: Node) -> list[str]:
    """Returns the control inputs that put a new node into the same loop or branch as `node`.

    The list is empty if `node` is outside all control flow. This may add an Identity node to the
    graph, for the control edge to come from.
    """
    known = flow.scopes(graph)
    if not known.get(node.name):
        return []
    deepest = max(node.input, key=lambda tensor: len(flow.scope_of(graph, known, tensor)))
    if deepest[0] == "^":
        return [deepest]
    name = graph.unused_name(f"{node.name}/pivot")
    return [f"^{graph.put(name, 'Identity', [deepest], T=graph.type_of(deepest))}"]


def inferred_shapes(graph: Graph, tensors: Sequence[str]) -> dict[str, Any]:
    """Returns the shapes that TensorFlow infers for these tensors, by name.

    If the GraphDef recorded a compatible shape, its rank and, unless that is 1, its last dimension
    are merged in. A shape that cannot be found is an unknown `TensorShape`.
    """
    shapes = dict.fromkeys(tensors, tf.TensorShape(None))
    with contextlib.suppress(InputError):
        imported, _ = graph.part(tensors).imported()
        for tensor in tensors:
            op = imported.get_operation_by_name(node_of(tensor))
            shapes[tensor] = op.outputs[port_of(tensor)].shape
    for tensor, shape in shapes.items():
        if (saved := graph.saved_shape(tensor)).rank is not None:
            hint = [None] * (saved.rank - 1) + [saved[-1] if saved.rank > 1 else None][: saved.rank]
            shapes[tensor] = shape.merge_with(hint) if shape.is_compatible_with(hint) else shape
    return shapes
