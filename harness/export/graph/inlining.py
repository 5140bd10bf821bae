"""Writes TF2's calls, branches and loops in TF1's flat form. Each returns its results."""

from collections.abc import Sequence
from typing import Any

from harness.compat import function_body, op_definition, tf
from harness.errors import InputError
from harness.export.graph.editable import Graph, Node, data_inputs, node_of


def call(
    graph: Graph, callee: str, given: Sequence[str], scope: str, waits: Sequence[str]
) -> list[str]:
    """`waits` are the control edges that hold the call inside a loop or a branch."""
    function = function_of(graph, callee)
    body, results = function_body(function, graph.library)
    arguments = dict(zip((a.name for a in function.signature.input_arg), given, strict=True))

    def outside(tensor: str) -> str:
        return arguments.get(node_of(tensor)) or f"{scope}/{tensor.removesuffix(':0')}"

    for node in body.node:
        if node.name not in arguments:
            node.name = f"{scope}/{node.name}"
            node.input[:] = [*map(outside, data_inputs(node)), *waits]
            graph.adopt(node)
    return list(map(outside, results))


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
        sides.append(call(graph, node.attr[side].func.name, arguments, taken, [f"^{taken}"]))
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
