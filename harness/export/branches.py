"""Inlines a graph's function calls, and removes the branches that a constant rules out."""

from harness.compat import function_body, tf
from harness.errors import InputError
from harness.export.graph import Graph, Node, node_of, port_of

MAX_CALL_DEPTH = 32

_CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
_SAME_TRUTH = {"Identity", "Cast", "Squeeze", "Reshape", "StopGradient"}


def resolve(graph: Graph) -> None:
    """Side effects are left behind: nothing depends on what a function did but for its results."""
    for _ in range(MAX_CALL_DEPTH):
        _resolve_switches(graph)
        calls = [(node, _callee(graph, node)) for node in graph.ancestors(graph.outputs)]
        if not (calls := [(node, callee) for node, callee in calls if callee]):
            return
        for node, callee in calls:
            _inline(graph, node, callee)
    raise InputError(
        f"--checkpoint: the graph's functions nest deeper than {MAX_CALL_DEPTH}. Flatten them."
    )


def _truth(graph: Graph, tensor: str) -> bool | None:
    node = graph.producer(tensor)
    if node.name in graph.values and graph.values[node.name].size == 1:
        return bool(graph.values[node.name])
    if node.op in _SAME_TRUTH or node.op == "LogicalNot":
        known = _truth(graph, node.input[0])
        return known if known is None else known != (node.op == "LogicalNot")
    return None


def _callee(graph: Graph, node: Node) -> str | None:
    if node.op in _CALLS:
        return str(node.attr["f"].func.name)
    if node.op in ("If", "StatelessIf") and (known := _truth(graph, node.input[0])) is not None:
        return str(node.attr["then_branch" if known else "else_branch"].func.name)
    return node.op if any(f.signature.name == node.op for f in graph.library.function) else None


def _inline(graph: Graph, call: Node, callee: str) -> None:
    function = next(f for f in graph.library.function if f.signature.name == callee)
    body, results = function_body(function, graph.library)
    given = [tensor for tensor in call.input if tensor[0] != "^"][call.op.endswith("If") :]
    arguments = dict(zip((a.name for a in function.signature.input_arg), given, strict=True))
    scope = f"{call.name}/inlined"

    def outside(tensor: str) -> str:
        return arguments.get(node_of(tensor)) or f"{scope}/{tensor.removesuffix(':0')}"

    for node in body.node:
        if node.name not in arguments:
            node.name = f"{scope}/{node.name}"
            node.input[:] = [outside(tensor) for tensor in node.input if tensor[0] != "^"]
            graph.adopt(node)
    graph.redirect({f"{call.name}:{port}": outside(x) for port, x in enumerate(results) if port})
    if results:
        kind = tf.as_dtype(function.signature.output_arg[0].type)
        graph.put(call.name, "Identity", [outside(results[0])], T=kind)
    else:
        graph.put(call.name, "NoOp")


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
        live = [tensor for tensor in node.input if not is_dead(tensor)]
        is_merge, is_switch = node.op in ("Merge", "RefMerge"), node.op in ("Switch", "RefSwitch")
        if not live if is_merge else len(live) < len(node.input):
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
