"""Chooses the outputs and the inputs of a stored graph, and puts placeholders at the inputs."""

import difflib
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from harness.compat import tf
from harness.errors import InputError
from harness.export.graph.editable import Graph, node_of, port_of
from harness.export.options import SubgraphSpec
from harness.export.sources import graph_files
from harness.export.sources.graph_files import MetaGraph, Shape

log = logging.getLogger(__name__)

# Maps tensor names to their signature keys, or to None if they do not come from a signature.
Named = dict[str, str | None]

_SAME_SHAPE = {"Identity", "Cast", "Add", "AddV2", "Sub", "Mul", "RealDiv"}


def require_nodes(graph: Graph, tensors: Iterable[str], flag: str) -> None:
    """Raises `InputError` if the node of any of these tensor names is not in the graph.

    `flag` is the command-line flag that gave the names, for the message.
    """
    for tensor in tensors:
        name, _, port = tensor.partition(":")
        if name not in graph.nodes or not (port or "0").isdecimal():
            nearest = difflib.get_close_matches(name, graph.nodes, 1)
            hint = f"Did you mean {nearest[0]}?" if nearest else "Run with --list_nodes for names."
            raise InputError(f"{flag}: the graph has no node {tensor}. {hint}")


def named(given: Sequence[str], signature: Mapping[str, Any]) -> Named:
    """Returns the tensors that the user named, or else those of a signature's inputs or outputs.

    The result maps each tensor name to its signature key, or to None if the user named it.

    Args:
        given: The tensor names from a flag such as --input_node_names. It may be empty.
        signature: The `inputs` or the `outputs` of a SignatureDef.
    """
    if given:
        return dict.fromkeys(tensor.removesuffix(":0") for tensor in given)
    return {tensor: key for key, tensor in graph_files.tensors_of(signature)}


def name_outputs(graph: Graph, meta: MetaGraph, subgraph: SubgraphSpec) -> dict[str, str]:
    """Sets `graph.outputs`, and returns the signature key of each output by node name.

    The outputs are those in --output_node_names, or else a frozen graph's last nodes, or else those
    of the serving signature. Identity nodes are added where an output needs a node name of its own.

    Args:
        graph: The graph to change in place.
        meta: The stored graph that `graph` was made from, with its signature.
        subgraph: The user's flags, which include --output_node_names.
    """
    flag, keys = "--output_node_names", {}
    outputs = [*named(subgraph.outputs or meta.last_nodes, {}).items()] or [
        (tensor, key) for key, tensor in graph_files.tensors_of(meta.signature.outputs)
    ]
    if not outputs:
        raise InputError(
            f"{meta.path} has no serving signature that names its outputs. Pass {flag}; "
            "--list_nodes suggests node names."
        )
    require_nodes(graph, dict(outputs), flag)
    for tensor, key in outputs:
        name, dtype = _node_name(graph, tensor), _type_of(graph, tensor, flag)
        # A TF2 model's outputs are all ports of one call, so their keys make better names.
        if key and "Call" in graph.producer(tensor).op and key.isidentifier():
            name = graph.unused_name(key)
        elif name in graph.outputs:
            name = graph.unused_name(name)
        if name != tensor:
            graph.put(name, "Identity", [tensor], T=dtype)
        graph.outputs.append(name)
        keys[name] = key or name
    return keys


def found_inputs(graph: Graph) -> Named:
    """Returns the placeholders and input-pipeline tensors that the outputs depend on.

    They become the export's inputs if neither the user nor a signature names any. The result maps
    each tensor name to None, for no signature key. Scalar placeholders other than strings are left
    out, because they are usually settings such as a dropout rate.
    """
    nodes = graph.needed_nodes()
    read = {tensor for node in nodes for tensor in node.input}
    plain = [
        node.name
        for node in nodes
        if node.op == "Placeholder"
        if graph_files.shape_of(graph, node.name) != [] or node.attr["dtype"].type == tf.string
    ]
    fed = [tensor for node in nodes for tensor in graph_files.feeders(node) if tensor in read]
    return dict.fromkeys(plain + fed)


def input_shapes(graph: Graph, inputs: Named, given: Sequence[Shape]) -> list[Shape]:
    """Returns the shape of each input: those `given` in --input_shapes, or else the graph's own.

    `inputs` has the tensor names as its keys. Raises `InputError` if an input is not in the graph,
    if `given` has the wrong number of shapes, or if a shape is neither recorded nor can be
    inferred.
    """
    require_nodes(graph, inputs, "--input_node_names")
    if given and len(given) != len(inputs):
        raise InputError(
            f"--input_shapes needs a shape for each of {', '.join(inputs)}, but has {len(given)}. "
            "Pass one shape per input, in that order, separated by colons."
        )
    return list(given) or [_shape(graph, tensor) for tensor in inputs]


def cut_inputs(graph: Graph, inputs: Named, shapes: Sequence[Shape]) -> None:
    """Replaces the tensors named in `inputs` with placeholders, which become `graph.inputs`.

    The graph is changed in place, and `shapes` has the shape of each placeholder, in order. This
    cuts off whatever computed those tensors, such as an input pipeline.
    """
    types = [_type_of(graph, tensor, "--input_node_names") for tensor in inputs]
    graph.inputs = [_node_name(graph, tensor) for tensor in inputs]
    graph.redirect({x: name for x, name in zip(inputs, graph.inputs, strict=True) if x != name})
    for name, dtype, shape in zip(graph.inputs, types, shapes, strict=True):
        _keep_other_ports(graph, name)
        graph.put(name, "Placeholder", dtype=dtype, shape=tf.TensorShape(shape))


def drop_unused_inputs(graph: Graph, was_named: bool) -> None:
    """Removes from `graph.inputs` the inputs that no output depends on.

    It logs a warning for each if `was_named`, which means that the user listed the inputs in
    --input_node_names. Raises `InputError` if no input is left.
    """
    needed = graph.needed_names()
    for name in graph.inputs if was_named else ():
        if name not in needed:
            log.warning("--input_node_names: no output depends on %s, so it is left out.", name)
    graph.inputs = [name for name in graph.inputs if name in needed]
    if not graph.inputs:
        raise InputError(
            f"the output(s) {', '.join(graph.outputs)} depend on no input of the graph. Choose "
            "other --output_node_names; --list_nodes suggests node names."
        )


def _type_of(graph: Graph, tensor: str, flag: str) -> Any:
    if (dtype := graph.type_of(tensor)) in (None, tf.resource, tf.variant):
        op = graph.producer(tensor).op
        raise InputError(
            f"{flag}: {tensor} ({op}) does not produce an ordinary tensor: it has no such output, "
            "or that output is a resource or variant handle. Name another node."
        )
    return dtype


def _node_name(graph: Graph, tensor: str) -> str:
    return graph.unused_name(tensor.replace(":", "_")) if port_of(tensor) else tensor


def _keep_other_ports(graph: Graph, name: str) -> None:
    """Moves the readers of a node's outputs 1, 2, ... to a copy of the node under a new name.

    The node `name` is about to be replaced by a placeholder, which has only output 0. Nothing is
    done if no other output is read.
    """
    others = {x for n in graph.nodes.values() for x in n.input if node_of(x) == name and ":" in x}
    if others:
        moved, node = graph.unused_name(f"{name}/rest"), graph.nodes[name]
        graph.put(moved, node.op, node.input, **node.attr)
        graph.redirect({tensor: f"{moved}:{port_of(tensor)}" for tensor in others})


def _shape(graph: Graph, tensor: str) -> Shape:
    if (shape := graph_files.shape_of(graph, tensor)) is not None:
        return shape
    if (shape := _shape_by_reader(graph, tensor)) is None:
        raise InputError(
            f"the graph does not record the shape of the input {tensor}. Pass --input_shapes. If "
            f"it is a scalar setting, give it a fixed value with --constants={tensor}=VALUE."
        )
    log.info(
        "The graph does not record the shape of %s. Using %s, which its first layer takes.",
        tensor,
        shape,
    )
    return shape


def _shape_by_reader(graph: Graph, tensor: str) -> Shape | None:
    """Infers an input's shape from the first matmul, convolution or reshape that reads it.

    It is for an input whose shape the graph does not record. Only the rank and the last dimension
    are found, and the other dimensions are None. Returns None if there is no such op.
    """
    consumers, pending = graph.consumers(), [tensor]
    while pending:
        for node in consumers[current := pending.pop()]:
            if node.op in _SAME_SHAPE:
                pending.append(node.name)
            elif node.op in ("MatMul", "BatchMatMulV2", "Conv2D") and node.input[0] == current:
                kernel = graph_files.shape_of(graph, node.input[1]) or [None, None]
                return [*[None] * (len(kernel) - 1), kernel[-2]]
            elif node.op == "Reshape" and node.input[1] in graph.values:
                return [None, int(abs(graph.values[node.input[1]][1:].prod()))]
    return None
