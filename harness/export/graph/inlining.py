"""Writes TF2's calls, branches and loops in TF1's flat form. Each returns its results."""

from collections.abc import Sequence
from typing import Any

from harness.compat import function_body, op_definition, tf
from harness.errors import InputError
from harness.export.graph import writes
from harness.export.graph.editable import Graph, Node, data_inputs, node_of


def call(
    graph: Graph, callee: str, given: Sequence[str], scope: str, waits: Sequence[str]
) -> list[str]:
    """`waits` are the control edges of the call, such as those that hold it inside a loop.

    A function that writes and returns nothing gives a control edge in place of results.
    """
    function = function_of(graph, callee)
    body, results = function_body(function, graph.library)
    arguments = dict(zip((a.name for a in function.signature.input_arg), given, strict=True))

    def outside(tensor: str) -> str:
        return arguments.get(node_of(tensor)) or f"{scope}/{tensor.removesuffix(':0')}"

    # The order of a function's ops matters only if some of them write.
    has_writes = callee in writes.writing_functions(graph)
    for node in body.node:
        if node.name not in arguments:
            edges = (x[1:] for x in node.input if x[0] == "^" and x[1:] not in arguments)
            own_waits = [f"^{scope}/{name}" for name in edges if has_writes]
            node.name = f"{scope}/{node.name}"
            node.input[:] = [*map(outside, data_inputs(node)), *own_waits, *waits]
            graph.adopt(node)
    if not has_writes:
        return list(map(outside, results))
    effects = [f"^{scope}/{name}" for name in function.control_ret.values()]
    done = graph.put(graph.unused_name(f"{scope}/done"), "NoOp", [*effects, *waits])
    return [
        graph.put(graph.unused_name(f"{done}_{n}"), "Identity", [x, f"^{done}"], T=graph.type_of(x))
        for n, x in enumerate(map(outside, results))
    ] or [f"^{done}"]


def branch(graph: Graph, node: Node) -> list[str]:
    name, (condition, *given) = f"{node.name}/inlined", data_inputs(node)
    if (kind := graph.type_of(condition)) != tf.bool:
        condition = graph.put(f"{name}/truth", "Cast", [condition], SrcT=kind, DstT=tf.bool)
    waits = node.input[len(given) + 1 :]
    pivot, *switches = (
        graph.put(f"{name}/Switch_{n}", "Switch", [x, condition, *waits], T=graph.type_of(x))
        for n, x in enumerate([condition, *given])
    )
    sides = []
    for port, side in (("", "else_branch"), (":1", "then_branch")):
        taken = graph.put(f"{name}/{side}", "Identity", [pivot + port], T=tf.bool)
        arguments = [switch + port for switch in switches]
        results = call(graph, node.attr[side].func.name, arguments, taken, [f"^{taken}"])
        if results and results[0][0] == "^":
            results = [graph.put(f"{taken}/wrote", "Identity", [taken, *results], T=tf.bool)]
        sides.append(results)
    # Of two branches with no results, only one may write.
    pivots = ([f"{name}/{side}"] for side in ("else_branch", "then_branch"))
    sides = [x or pivot for x, pivot in zip(sides, pivots, strict=True)] if any(sides) else sides
    return [
        graph.put(f"{name}/Merge_{n}", "Merge", pair, T=graph.type_of(pair[0]), N=2)
        for n, pair in enumerate(zip(*sides, strict=True))
    ]


def loop(graph: Graph, node: Node) -> list[str]:
    """What the body only hands on, such as a variable, enters as a constant of the loop."""
    name, given = f"{node.name}/inlined", data_inputs(node)
    test, body = (node.attr[part].func.name for part in ("cond", "body"))
    kinds = list(map(graph.type_of, given))
    changing = [
        n for n, kind in enumerate(kinds) if kind != tf.resource and not hands_on(graph, body, n)
    ]

    def put(op: str, n: int, *inputs: str, **attributes: Any) -> str:
        return graph.put(f"{name}/{op}_{n}", op, inputs, T=kinds[n], **attributes)

    waits, results = node.input[len(given) :], list(given)
    values = [
        put("Enter", n, x, *waits, frame_name=name, is_constant=n not in changing)
        for n, x in enumerate(given)
    ]
    for n in changing:
        values[n] = put("Merge", n, values[n], f"{name}/NextIteration_{n}", N=2)
    truth = call(graph, test, values, f"{name}/cond", [f"^{values[changing[0]]}"])
    goes_on = graph.put(f"{name}/LoopCond", "LoopCond", truth)
    for n in changing:
        switch = put("Switch", n, values[n], goes_on)
        values[n], results[n] = put("Identity", n, f"{switch}:1"), put("Exit", n, switch)
    pivot = f"^{values[changing[0]]}"
    following = call(graph, body, values, f"{name}/body", [pivot])
    for n in changing:
        put("NextIteration", n, following[n], pivot)
    return results


def hands_on(graph: Graph, body: str, place: int) -> bool:
    """Whether a loop's body returns that argument as it is."""
    function = function_of(graph, body)
    nodes, signature = {node.name: node for node in function.node_def}, function.signature
    tensor = function.ret[signature.output_arg[place].name]
    while (node := nodes.get(node_of(tensor))) and node.op == "Identity":
        tensor = node.input[0]
    return bool(tensor == signature.input_arg[place].name)


def function_of(graph: Graph, name: str) -> Any:
    functions = {function.signature.name: function for function in graph.library.function}
    if name not in functions:
        raise InputError(f"--checkpoint: the graph lacks its function {name}. Save it again.")
    for node in functions[name].node_def:
        if node.op not in functions and op_definition(node.op) is None:
            raise InputError(
                f"the node {node.name} ({node.op}), in the function {name}, is not an op of this "
                "TensorFlow. Cut that call off with --input_node_names or --output_node_names."
            )
    return functions[name]
