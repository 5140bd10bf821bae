"""Refuses the parts of a stored graph that cannot be frozen."""

import numpy as np

from harness.compat import op_definition
from harness.errors import InputError
from harness.export.graph import draws, folding, tables
from harness.export.graph.editable import Graph, Node
from harness.export.sources.graph_files import shape_of

# Of the ops that TensorFlow calls stateful, those that are frozen, or that change no result.
_HARMLESS = {
    *(*folding.VARIABLES, "ReadVariableOp", "ResourceGather", *tables.TABLES, *tables.READS),
    *("NoOp", "Assert", "PrintV2", "CheckNumerics", "CheckNumericsV2", *draws.BUILDERS),
}


def require_stateless(graph: Graph, allow_sampling: bool | None) -> None:
    for node in graph.ancestors(graph.outputs):
        definition = op_definition(node.op)
        if node.op.startswith(("Horovod", "Collective", "Nccl")):
            raise refusal(node, "needs the other ranks")
        if definition is None:
            raise refusal(node, "is not an op of this TensorFlow")
        if node.op in draws.BUILDERS and not allow_sampling:
            raise InputError(
                f"the node {node.name} ({node.op}) is random, and not part of a known form of "
                "dropout. If the model is meant to sample, add --allow_sampling. If it is added or "
                "Gaussian noise for training, --noallow_sampling puts its mean in its place. "
                "Otherwise choose other --output_node_names."
            )
        if node.op.startswith("Stateless") and _is_seeded_by_a_variable(graph, node):
            raise refusal(node, "is random, with a seed that is state of the training run")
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


def _is_seeded_by_a_variable(graph: Graph, node: Node) -> bool:
    seeds = zip(op_definition(node.op).input_arg, node.input, strict=False)
    sources = graph.ancestors(x for part, x in seeds if part.name in ("seed", "key", "counter"))
    return any(source.op in folding.VARIABLES for source in sources)


def refusal(node: Node, cause: str) -> InputError:
    return InputError(
        f"the node {node.name} ({node.op}) {cause}. Cut it off with --input_node_names, choose "
        "other --output_node_names, or give a graph that was built for inference in --input_graph."
    )


def without_spare_inputs(graph: Graph) -> Graph:
    """A copy that runs without the placeholders that only a branch for training reads."""
    graph = graph.copy()
    for node in graph.ancestors(graph.outputs):
        if node.op == "Placeholder" and node.name not in graph.inputs:
            sides = [side or 1 for side in shape_of(graph, node.name) or ()]
            graph.constant(node.name, np.zeros(sides, graph.type_of(node.name).as_numpy_dtype))
    return graph
