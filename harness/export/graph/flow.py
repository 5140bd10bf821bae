"""Analyses TF1 control flow: which `while_loop` or `cond` branch each node belongs to."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from harness.compat import tf
from harness.export.graph.editable import Graph, Node, data_inputs, node_of, port_of

OPS = {"LoopCond"} | {
    f"{ref}{op}"
    for ref in ("", "Ref")
    for op in ("Switch", "Merge", "Enter", "Exit", "NextIteration")
}


class Level(NamedTuple):
    """One level of control-flow nesting: a loop, or one branch of a `cond`.

    `name` is a loop's frame name, or a branch's condition tensor.
    """

    name: str
    # The output of the Switch that feeds the branch, or None for a loop's frame. A loop's body is
    # also branch 1 of the Switch on its LoopCond.
    branch: int | None = None


# The levels that enclose a node, from the outermost inwards.
Scope = tuple[Level, ...]


def has_flow(graph: Graph) -> bool:
    """Returns whether the graph has any TF1 control-flow ops, such as Switch or Enter."""
    return any(node.op in OPS for node in graph.nodes.values())


def is_loop_merge(graph: Graph, node: Node) -> bool:
    """Returns whether the node is the Merge of a loop variable, and not that of a `cond`."""
    return node.op.endswith("Merge") and any(
        graph.producer(tensor).op.endswith("NextIteration") for tensor in node.input
    )


def scopes(graph: Graph) -> dict[str, Scope]:
    """Returns the TF1 loops and `cond` branches that enclose each node, by node name.

    Each value is a tuple of `Level`s, outermost first, and is empty outside all control flow.
    Enter, Switch and Exit nodes, and the Merge of a `cond`, count as outside the level that they
    open or close.
    """
    if not has_flow(graph):
        return dict.fromkeys(graph.nodes, ())
    found: dict[str, Scope] = {}
    for node in graph.ancestors(graph.nodes):
        inputs = [scope_of(graph, found, x) for x in node.input if node_of(x) in found]
        scope = max(inputs, key=len, default=())
        if node.op.endswith("Exit"):
            scope = scope[:-2]
        elif is_loop_merge(graph, node):
            scope = min(inputs, key=len)
        elif node.op.endswith("Merge"):
            scope = min(inputs[: len(data_inputs(node))], key=len)[:-1]
        found[node.name] = scope
    return found


def scope_of(graph: Graph, known: Mapping[str, Scope], tensor: str) -> Scope:
    """Returns the loops and branches that enclose a tensor, outermost first.

    `known` is the result of `scopes(graph)`. The output of an Enter or a Switch lies one level
    deeper than the node itself.
    """
    node = graph.producer(tensor)
    if node.op.endswith("Enter"):
        return (*known[node.name], Level(node.attr["frame_name"].s.decode()))
    if node.op in ("Switch", "RefSwitch") and tensor[0] != "^":
        condition = node.input[1]
        while (source := graph.producer(condition)).op == "Identity":
            condition = source.input[0]
        return (*known[node.name], Level(condition, port_of(tensor)))
    return known[node.name]


def drop_control_edges(graph: Graph, awaited: Collection[str] = ()) -> None:
    """Removes control edges, except those needed to keep a node inside its loop or branch.

    The graph is changed in place. `awaited` names nodes that must still run first: control edges
    from them are kept too.
    """
    known = scopes(graph)
    pivots = _pivots(graph, known)
    for node in list(graph.nodes.values()):
        if len(inputs := data_inputs(node)) == len(node.input):
            continue
        scope = known.get(node.name, ())
        if scope and all(len(scope_of(graph, known, x)) < len(scope) for x in inputs):
            inputs = [*inputs, f"^{pivots[scope]}"] if scope in pivots else list(node.input)
        kept = [x for x in node.input if x[0] == "^" and x[1:] in awaited and x not in inputs]
        node.input[:] = [*inputs, *kept]


def tie_constants(graph: Graph) -> None:
    """Adds control edges, in place, that put input-less constants into the loop that reads them.

    Call this after a rewrite that creates constants. A Const without inputs lies outside every TF1
    `while_loop`, and TensorFlow rejects a node whose inputs come from different loop frames.
    """
    known = scopes(graph)
    pivots = _pivots(graph, known)
    for node in list(graph.nodes.values()):
        if (scope := known[node.name]) in pivots and any(x.branch is None for x in scope):
            for source in map(graph.producer, node.input):
                if source.op == "Const" and not source.input:
                    source.input.append(f"^{pivots[scope]}")


def _pivots(graph: Graph, known: Mapping[str, Scope]) -> dict[Scope, str]:
    """Returns the name of a pivot node for each loop or branch that has one.

    A pivot runs exactly when its loop or branch runs, so a control edge from it puts another node
    there. `known` is the result of `scopes(graph)`, and its values are the keys of this result.
    """
    pivots: dict[Scope, str] = {}
    waited_for = {x[1:] for node in graph.nodes.values() for x in node.input if x[0] == "^"}
    for name in (name for name in known if name in waited_for):
        node = graph.nodes[name]
        is_branch = node.op == "Identity" and graph.producer(node.input[0]).op == "Switch"
        if is_loop_merge(graph, node) or (is_branch and len(node.input) == 1):
            pivots.setdefault(known[name], name)
    return pivots


def constant_values(graph: Graph, tensors: Sequence[str]) -> list[Any]:
    """Computes tensors that depend only on constants, even inside a loop.

    Returns their values in order, or an empty list if any of them depends on something else.
    """
    values, wanted = graph.values, list(map(graph.origin, tensors))
    part, pending = Graph(tf.GraphDef(), [], wanted), list(wanted)
    while pending:
        node = graph.producer(pending.pop())
        if node.name in values:
            part.constant(node.name, values[node.name])
        elif node.op in OPS or not (inputs := list(map(graph.origin, data_inputs(node)))):
            return []
        elif node.name not in part.nodes:
            part.put(node.name, node.op, inputs, **node.attr)
            pending += inputs
    if any(tensor not in values for tensor in wanted):
        with part.running() as run:
            values = dict(run({}))
    return [values[tensor] for tensor in wanted]
