"""The ops that change a variable or a table, and what each of them changes."""

from collections.abc import Collection

from harness.export.graph.editable import COPIES, Graph, Node, node_of

VARIABLES = {"Variable", "VariableV2", "VarHandleOp"}
OVERWRITES = {"Assign", "AssignVariableOp"}

_WRITES = (
    *("Assign", "Apply", "SparseApply", "Scatter", "StridedSliceAssign", "CountUpTo"),
    *("LookupTableInsert", "LookupTableRemove"),
)


def is_write(node: Node) -> bool:
    """Each of these takes what it changes as its first input."""
    is_pure = node.op in ("ScatterNd", "ScatterNdNonAliasingAdd")
    return str(node.op).removeprefix("Resource").startswith(_WRITES) and not is_pure


def holder(graph: Graph, tensor: str) -> Node:
    """The node that this tensor is a copy or a reference of, such as a variable or a table."""
    while (node := graph.producer(tensor)).op in COPIES or is_write(node):
        tensor = node.input[0]
    return node


def variable_read(graph: Graph, tensor: str) -> Node | None:
    """The variable whose value this tensor is, if it is one."""
    if (node := holder(graph, tensor)).op == "ReadVariableOp":
        node = holder(graph, node.input[0])
    return node if node.op in VARIABLES else None


def writing_functions(graph: Graph) -> set[str]:
    """The names of the functions that write, or that call one which does."""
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
    """The nodes that write, or that call a function which does."""
    functions = writing_functions(graph)
    return [node.name for node in graph.nodes.values() if _may_write(node, functions)]


def followers(graph: Graph, sources: Collection[str]) -> set[str]:
    """These nodes, and those that wait for one of them."""
    readers: dict[str, list[str]] = {}
    for node in graph.nodes.values():
        for tensor in node.input:
            readers.setdefault(node_of(tensor), []).append(node.name)
    found = set(pending := list(sources))
    while pending:
        new = set(readers.get(pending.pop(), ())) - found
        found |= new
        pending += new
    return found
