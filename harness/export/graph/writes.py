"""Finds the ops that write to a variable or a lookup table, and what each one writes to."""

from collections.abc import Collection

from harness.export.graph.editable import COPIES, Graph, Node, node_of, reachable

VARIABLES = {"Variable", "VariableV2", "VarHandleOp"}
OVERWRITES = {"Assign", "AssignVariableOp"}

_WRITES = (
    *("Assign", "Apply", "SparseApply", "Scatter", "StridedSliceAssign", "CountUpTo"),
    *("LookupTableInsert", "LookupTableRemove"),
)


def is_write(node: Node) -> bool:
    """Returns whether the node modifies a variable or a table, which is then its first input."""
    is_pure = node.op in ("ScatterNd", "ScatterNdNonAliasingAdd")
    return str(node.op).removeprefix("Resource").startswith(_WRITES) and not is_pure


def holder(graph: Graph, tensor: str) -> Node:
    """Returns the node, such as a variable or a table, that a tensor is a copy or reference of.

    It follows first inputs back through Identity, Enter and Switch ops and through writes such as
    Assign, and returns the first node of any other kind.
    """
    while (node := graph.producer(tensor)).op in COPIES or is_write(node):
        tensor = node.input[0]
    return node


def variable_read(graph: Graph, tensor: str) -> Node | None:
    """Returns the variable node that a tensor is the value, reference or handle of, or None."""
    if (node := holder(graph, tensor)).op == "ReadVariableOp":
        node = holder(graph, node.input[0])
    return node if node.op in VARIABLES else None


def writing_functions(graph: Graph) -> set[str]:
    """Returns the names of the functions that modify a variable or a table, even indirectly."""
    found: set[str] = set()
    while more := {
        function.signature.name
        for function in graph.library.function
        if function.signature.name not in found
        if any(_may_write(node, found) for node in function.node_def)
    }:
        found |= more
    return found


def _may_write(node: Node, functions: Collection[str]) -> bool:
    if is_write(node) or not functions:
        return is_write(node)
    called = (f.name for x in node.attr.values() for f in (x.func, *x.list.func))
    return any(name in functions for name in (node.op, *called))


def writers(graph: Graph) -> list[str]:
    """Returns the names of the nodes that modify a variable or a table, even through a call."""
    functions = writing_functions(graph)
    return [node.name for node in graph.nodes.values() if _may_write(node, functions)]


def followers(graph: Graph, sources: Collection[str]) -> set[str]:
    """Returns the names in `sources`, and those of all nodes that depend on any of them."""
    readers: dict[str, list[str]] = {}
    for node in graph.nodes.values():
        for tensor in node.input:
            readers.setdefault(node_of(tensor), []).append(node.name)
    return reachable(sources, lambda name: readers.get(name, ()))
