"""Rejects the ops of a stored graph that cannot be frozen, with an error that names the node."""

import numpy as np

from harness.compat import op_definition
from harness.errors import InputError
from harness.export.graph import random_ops, tables, writes
from harness.export.graph.editable import EXCLUDE_NODE, Graph, Node
from harness.export.sources.graph_files import shape_of

# Ops that TensorFlow marks as stateful, but that freezing replaces or that affect no output.
_HARMLESS = {
    *(*writes.VARIABLES, "ReadVariableOp", "ResourceGather", *tables.TABLES, *tables.READS),
    *("NoOp", "Assert", "PrintV2", "CheckNumerics", "CheckNumericsV2", *random_ops.BUILDERS),
}


def require_stateless(graph: Graph, allow_sampling: bool | None) -> None:
    """Raises `InputError` if the outputs depend on anything that a frozen graph cannot contain.

    That includes collective ops, unknown ops, `py_func`, mutable state, placeholders that are not
    inputs, and, unless `allow_sampling` is set, random ops.
    """
    for node in graph.needed_nodes():
        definition = op_definition(node.op)
        if node.op.startswith(("Horovod", "Collective", "Nccl")):
            raise refusal(
                node, "is a collective op, which needs the other ranks of the training job"
            )
        if definition is None:
            raise refusal(node, "is not an op of this TensorFlow installation")
        if node.op in random_ops.BUILDERS and not allow_sampling:
            raise InputError(
                f"the node {node.name} ({node.op}) is random, and is not part of a known form of "
                "dropout. If the model is meant to sample, add --allow_sampling. If this is "
                "additive or Gaussian noise for training, add --noallow_sampling to replace it "
                "with its mean. Otherwise choose other --output_node_names."
            )
        if node.op.startswith("Stateless") and _is_seeded_by_a_variable(graph, node):
            raise refusal(
                node,
                "is random, with a seed that comes from a variable such as the global step, so a "
                "frozen graph would always add the same noise",
            )
        if "PyFunc" in node.op:
            raise refusal(node, "calls Python code that is not in the graph")
        is_harmless = node.op in _HARMLESS or node.op.startswith("TensorArray")
        if (definition.is_stateful or "Assign" in node.op) and not is_harmless:
            raise refusal(node, "reads or changes state that a frozen graph cannot hold")
        if node.op == "Placeholder" and node.name not in graph.inputs:
            raise InputError(
                f"the outputs also need the placeholder {node.name}, which is not one of the "
                "inputs. Add it to --input_node_names, or give it a fixed value with "
                f"--constants={node.name}=VALUE."
            )


def _is_seeded_by_a_variable(graph: Graph, node: Node) -> bool:
    seeds = zip(op_definition(node.op).input_arg, node.input, strict=False)
    sources = graph.ancestors(x for part, x in seeds if part.name in ("seed", "key", "counter"))
    return any(source.op in writes.VARIABLES for source in sources)


def refusal(node: Node, cause: str) -> InputError:
    """Returns, without raising it, the `InputError` for a node that cannot be exported.

    `cause` completes the sentence "the node NAME (OP) ...". Advice on avoiding the node follows it.
    """
    return InputError(
        f"the node {node.name} ({node.op}) {cause}. {EXCLUDE_NODE}, or pass a graph that was built "
        "for inference as --input_graph."
    )


def without_spare_inputs(graph: Graph) -> Graph:
    """Returns a copy of the graph in which placeholders not in `graph.inputs` are constant zeros.

    Only branches for training read those placeholders, such as labels, but TensorFlow would still
    require them to be fed.
    """
    graph = graph.copy()
    for node in graph.needed_nodes():
        if node.op == "Placeholder" and node.name not in graph.inputs:
            dims = [size or 1 for size in shape_of(graph, node.name) or ()]
            graph.constant(node.name, np.zeros(dims, graph.type_of(node.name).as_numpy_dtype))
    return graph
