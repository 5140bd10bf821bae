"""Flattens a graph: inlines its functions, and removes branches whose condition is constant."""

from harness.errors import InputError
from harness.export.graph import flow, inlining, scalars
from harness.export.graph.editable import Graph, Node, data_inputs, node_of, port_of

MAX_CALL_DEPTH = 32

_CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
IF_OPS, WHILE_OPS = {"If", "StatelessIf"}, {"While", "StatelessWhile"}


def resolve(graph: Graph) -> None:
    """Inlines all calls, `If`s and `While`s that the outputs need, and removes untaken branches.

    The graph is changed in place. A branch is untaken if constants decide its condition. The other
    `If`s and the `While`s become TF1 control flow, such as Switch and Merge ops. Control edges are
    kept, because later passes need the order of variable writes.
    """
    functions = {function.signature.name for function in graph.library.function}
    for _ in range(MAX_CALL_DEPTH):
        _resolve_switches(graph)
        nested = _CALLS | IF_OPS | WHILE_OPS | functions
        if not (calls := [node for node in graph.needed_nodes() if node.op in nested]):
            return
        for node in calls:
            _flatten(graph, node)
    raise InputError(
        f"--checkpoint: the graph's function calls are nested more than {MAX_CALL_DEPTH} deep, or "
        "are recursive, so they cannot be inlined. Save the model with fewer nested tf.function "
        "calls."
    )


def _truth(graph: Graph, tensor: str) -> bool | None:
    """Returns the value of a boolean tensor if constants determine it, and otherwise None."""
    node = graph.producer(graph.origin(tensor))
    if node.op in ("LogicalAnd", "LogicalOr"):
        deciding = bool(node.op == "LogicalOr")
        if deciding in (_truth(graph, x) for x in node.input[:2]):
            return deciding
    return scalars.truth(graph, tensor)


def _is_plain_choice(graph: Graph, node: Node) -> bool:
    """Returns whether the node is a `tf.where` that one of its two value inputs could replace.

    That requires an output of the same shape as both values, so no broadcasting, and no input that
    comes straight from a loop's Enter op. The condition is not examined here.
    """
    if node.op not in ("Select", "SelectV2"):
        return False
    shapes = [graph.saved_shape(tensor) for tensor in (node.name, *node.input[1:3])]
    is_alike = shapes[0].rank is not None and len(set(map(str, shapes))) == 1
    is_in_loop = any(graph.producer(x).op.endswith("Enter") for x in node.input)
    return (node.op == "Select" or is_alike) and not is_in_loop


def _flatten(graph: Graph, node: Node) -> None:
    """Replaces a call, `If` or `While` node with the inlined nodes of its functions."""
    inputs = data_inputs(node)
    if node.op in WHILE_OPS:
        results = inlining.loop(graph, node)
    elif node.op in IF_OPS and (known := _truth(graph, inputs[0])) is None:
        results = inlining.branch(graph, node)
    elif node.op in IF_OPS:
        taken = node.attr["then_branch" if known else "else_branch"].func.name
        results = inlining.call(
            graph, taken, inputs[1:], f"{node.name}/inlined", _control_inputs(node)
        )
    else:
        callee = node.attr["f"].func.name if node.op in _CALLS else node.op
        results = inlining.call(
            graph, callee, inputs, f"{node.name}/inlined", _control_inputs(node)
        )
    graph.replace(node.name, results)


def _control_inputs(node: Node) -> list[str]:
    return [tensor for tensor in node.input if tensor[0] == "^"]


def _resolve_switches(graph: Graph) -> None:
    """Removes the untaken branch of each Switch or `tf.where` whose condition is constant.

    The graph is changed in place. As in TensorFlow at run time, every node from the untaken output
    up to the Merge is dead. Dead nodes are disconnected from the outputs, and are left for
    `Graph.prune` to delete. Raises `InputError` if one of the graph's outputs is dead.
    """
    dead: set[str] = set()
    # A Switch that is resolved becomes an Identity, which has only port 0.
    taken: dict[str, int] = {}

    def is_dead(tensor: str) -> bool:
        name = node_of(tensor)
        is_other_port = tensor[0] != "^" and taken.get(name, port_of(tensor)) != port_of(tensor)
        return name in dead or is_other_port

    # Later passes inspect the updates of moving averages, even if the outputs do not need them.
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
            graph.put(
                node.name, "Identity", [node.input[0], *_control_inputs(node)], T=node.attr["T"]
            )
        elif _is_plain_choice(graph, node) and (known := _truth(graph, node.input[0])) is not None:
            chosen = node.input[1 if known else 2]
            graph.put(node.name, "Identity", [chosen, *_control_inputs(node)], T=node.attr["T"])
    for name in dead.intersection(assignments):
        graph.put(name, "NoOp")
    if lost := dead.intersection(graph.outputs):
        raise InputError(
            f"--output_node_names: {min(lost)} lies in a branch of a tf.cond that is not taken "
            "during inference, so it has no value. Name a node that comes after the tf.cond."
        )
