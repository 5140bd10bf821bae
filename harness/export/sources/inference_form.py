"""Sets a stored graph's switches for inference, and refuses what cannot be frozen."""

import logging
from collections.abc import Mapping

import numpy as np

from harness.compat import op_definition, tf
from harness.errors import InputError
from harness.export.graph import draws, flow, folding, tables
from harness.export.graph.editable import Graph, Node
from harness.export.sources.graph_files import PLACEHOLDERS, is_training_switch, shape_of

log = logging.getLogger(__name__)

# Of the ops that TensorFlow calls stateful, those that are frozen, or that change no result.
_HARMLESS = {
    *(*folding.VARIABLES, "ReadVariableOp", "ResourceGather", *tables.TABLES, *tables.READS),
    *("NoOp", "Assert", "PrintV2", *draws.BUILDERS),
}


def fix_switches(graph: Graph, constants: Mapping[str, float]) -> None:
    """Placeholders that are not inputs get the given value, False or their default."""
    needed = {node.name for node in graph.ancestors(graph.outputs)}
    for node in list(graph.nodes.values()):
        if node.name in constants and node.op not in PLACEHOLDERS:
            raise InputError(f"--constants: {node.name} is a {node.op}. Name a placeholder.")
        if node.op not in PLACEHOLDERS or node.name in graph.inputs:
            continue
        if node.name in constants or is_training_switch(node):
            kind = tf.as_dtype(node.attr["dtype"].type).as_numpy_dtype
            graph.constant(node.name, value := kind(constants.get(node.name, False)))
            if node.name in needed:
                log.info("%s is fixed at %s.", node.name, value)
        elif node.op == "PlaceholderWithDefault":
            graph.put(node.name, "Identity", node.input[:1], T=node.attr["dtype"])


def drop_side_effects(graph: Graph) -> None:
    """Keeps only the control edges by which a branch or a loop holds its nodes."""
    flow.drop_control_edges(graph)
    for node in list(graph.nodes.values()):
        if node.op in ("HorovodBroadcast", "Print"):
            graph.put(node.name, "Identity", node.input[:1], T=node.attr["T"])


def require_stateless(graph: Graph, allow_sampling: bool) -> None:
    for node in graph.ancestors(graph.outputs):
        definition = op_definition(node.op)
        if node.op.startswith(("Horovod", "Collective", "Nccl")):
            raise refusal(node, "needs the other ranks")
        if definition is None:
            raise refusal(node, "is not an op of this TensorFlow")
        if node.op in draws.BUILDERS and not allow_sampling:
            raise InputError(
                f"the node {node.name} ({node.op}) is random, and not part of a known form of "
                "dropout. If the model is meant to sample, add --allow_sampling; otherwise "
                "choose other --output_node_names."
            )
        if "PyFunc" in node.op:
            raise refusal(node, "calls Python code that is not in the graph")
        is_harmless = node.op in _HARMLESS or node.op.startswith("TensorArray")
        if (definition.is_stateful or "Assign" in node.op) and not is_harmless:
            raise refusal(node, "reads or changes state that a frozen graph cannot hold")
        if node.op == "Placeholder" and node.name not in graph.inputs:
            raise InputError(
                f"the outputs also need the placeholder {node.name}. Add it to "
                f"--input_node_names, or fix it with --constants={node.name}=VALUE."
            )


def refusal(node: Node, cause: str) -> InputError:
    return InputError(
        f"the node {node.name} ({node.op}) {cause}. Cut it off with --input_node_names, choose "
        "other --output_node_names, or save a graph that was built for inference."
    )


def without_spare_inputs(graph: Graph) -> Graph:
    """A copy that runs without the placeholders that only a branch for training reads."""
    graph = graph.copy()
    for node in graph.ancestors(graph.outputs):
        if node.op == "Placeholder" and node.name not in graph.inputs:
            sides = [side or 1 for side in shape_of(graph, node.name) or ()]
            graph.constant(node.name, np.zeros(sides, graph.type_of(node.name).as_numpy_dtype))
    return graph
