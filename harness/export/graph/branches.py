"""Flattens a graph: inlines its functions, and removes the branches that a constant rules out."""

from harness.errors import InputError
from harness.export.graph import flow, inlining, scalars
from harness.export.graph.editable import Graph, Node, data_inputs, node_of, port_of

MAX_CALL_DEPTH = 32

_CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
_IFS, _WHILES = {"If", "StatelessIf"}, {"While", "StatelessWhile"}


def resolve(graph: Graph) -> None:
    """Control edges stay, so that the order of writes can still be told."""
    functions = {function.signature.name for function in graph.library.function}
    for _ in range(MAX_CALL_DEPTH):
        _resolve_switches(graph)
        nested = _CALLS | _IFS | _WHILES | functions
        if not (calls := [node for node in graph.ancestors(graph.outputs) if node.op in nested]):
            return
        for node in calls:
            _flatten(graph, node)
    raise InputError(
        f"--checkpoint: the graph's functions nest deeper than {MAX_CALL_DEPTH}. Flatten them."
    )


def _truth(graph: Graph, tensor: str) -> bool | None:
    """The value of a condition, if constants decide it."""
    node = graph.producer(graph.origin(tensor))
    if node.op in ("LogicalAnd", "LogicalOr"):
        deciding = bool(node.op == "LogicalOr")
        if deciding in (_truth(graph, x) for x in node.input[:2]):
            return deciding
    try:
        return bool(scalars.evaluate(graph, tensor))
    except scalars.Unknown:
        return None


def _is_plain_choice(graph: Graph, node: Node) -> bool:
    """Whether it is a `tf.where` outside any loop, whose result has the shape of both choices."""
    if node.op not in ("Select", "SelectV2"):
        return False
    shapes = [graph.saved_shape(tensor) for tensor in (node.name, *node.input[1:3])]
    is_alike = shapes[0].rank is not None and len(set(map(str, shapes))) == 1
    is_in_loop = any(graph.producer(x).op.endswith("Enter") for x in node.input)
    return (node.op == "Select" or is_alike) and not is_in_loop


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

    # The updates of moving averages are read later, also where the outputs do not wait for them.
    assignments = [node.name for node in graph.nodes.values() if node.op.startswith("Assign")]
    for node in graph.ancestors([*graph.outputs, *assignments]):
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
        if is_merge and len(data_inputs(node)) == 1:
            graph.put(node.name, "Identity", node.input, T=node.attr["T"])
        elif is_switch and (known := _truth(graph, node.input[1])) is not None:
            taken[node.name] = int(known)
            graph.put(node.name, "Identity", [node.input[0], *_waits(node)], T=node.attr["T"])
        elif _is_plain_choice(graph, node) and (known := _truth(graph, node.input[0])) is not None:
            chosen = node.input[1 if known else 2]
            graph.put(node.name, "Identity", [chosen, *_waits(node)], T=node.attr["T"])
    for name in dead.intersection(assignments):
        graph.put(name, "NoOp")
    if lost := dead.intersection(graph.outputs):
        raise InputError(
            f"--output_node_names: {min(lost)} lies in a branch that inference does not take. "
            "Name a node after the branch."
        )
