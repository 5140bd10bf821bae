"""Flattens a graph: inlines its functions, and removes the branches that a constant rules out."""

from harness.errors import InputError
from harness.export.graph import flow, inlining
from harness.export.graph.editable import Graph, Node, data_inputs, node_of, port_of

MAX_CALL_DEPTH = 32

_CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
_IFS, _WHILES = {"If", "StatelessIf"}, {"While", "StatelessWhile"}
_SAME_TRUTH = {"Identity", "Cast", "Squeeze", "Reshape", "StopGradient"}


def resolve(graph: Graph) -> None:
    """Side effects are left behind: nothing depends on what a function did but for its results."""
    functions = {function.signature.name for function in graph.library.function}
    for _ in range(MAX_CALL_DEPTH):
        _resolve_switches(graph)
        nested = _CALLS | _IFS | _WHILES | functions
        if not (calls := [node for node in graph.ancestors(graph.outputs) if node.op in nested]):
            flow.drop_control_edges(graph)
            return
        for node in calls:
            _flatten(graph, node)
    raise InputError(
        f"--checkpoint: the graph's functions nest deeper than {MAX_CALL_DEPTH}. Flatten them."
    )


def _truth(graph: Graph, tensor: str) -> bool | None:
    node = graph.producer(tensor)
    if node.name in graph.values and graph.values[node.name].size == 1:
        return bool(graph.values[node.name])
    is_entry = node.op == "Switch" or (node.op == "Enter" and node.attr["is_constant"].b)
    if is_entry or node.op in _SAME_TRUTH or node.op == "LogicalNot":
        known = _truth(graph, node.input[0])
        return known if known is None else known != (node.op == "LogicalNot")
    return None


def _flatten(graph: Graph, node: Node) -> None:
    inputs = data_inputs(node)
    if node.op in _WHILES:
        results = inlining.loop(graph, node)
    elif node.op in _IFS and (known := _truth(graph, inputs[0])) is None:
        results = inlining.branch(graph, node)
    elif node.op in _IFS:
        taken = node.attr["then_branch" if known else "else_branch"].func.name
        results = inlining.call(graph, taken, inputs[1:], f"{node.name}/inlined", _waits(node))
    else:
        callee = node.attr["f"].func.name if node.op in _CALLS else node.op
        results = inlining.call(graph, callee, inputs, f"{node.name}/inlined", _waits(node))
    graph.replace(node.name, results)


def _waits(node: Node) -> list[str]:
    return [tensor for tensor in node.input if tensor[0] == "^"]


def _resolve_switches(graph: Graph) -> None:
    """As TensorFlow does at run time: the branch not taken is dead, as far as the Merge."""
    dead: set[str] = set()
    # A Switch that is resolved becomes an Identity, which has only port 0.
    taken: dict[str, int] = {}

    def is_dead(tensor: str) -> bool:
        name = node_of(tensor)
        is_other_port = tensor[0] != "^" and taken.get(name, port_of(tensor)) != port_of(tensor)
        return name in dead or is_other_port

    for node in graph.ancestors(graph.outputs):
        # A loop that is never entered is dead, whatever its next iteration would bring.
        if flow.is_loop_merge(graph, node):
            dead.update([node.name] * any(map(is_dead, node.input)))
            continue
        live = [tensor for tensor in node.input if not is_dead(tensor)]
        is_merge, is_switch = node.op in ("Merge", "RefMerge"), node.op in ("Switch", "RefSwitch")
        if not [x for x in live if x[0] != "^"] if is_merge else len(live) < len(node.input):
            dead.add(node.name)
            continue
        node.input[:] = [node_of(x) if node_of(x) in taken and x[0] != "^" else x for x in live]
        if is_merge and len(live) == 1:
            graph.put(node.name, "Identity", node.input, T=node.attr["T"])
        elif is_switch and (known := _truth(graph, node.input[1])) is not None:
            taken[node.name] = int(known)
            graph.put(node.name, "Identity", node.input[:1], T=node.attr["T"])
    if lost := dead.intersection(graph.outputs):
        raise InputError(
            f"--output_node_names: {min(lost)} lies in a branch that inference does not take. "
            "Name a node after the branch."
        )
