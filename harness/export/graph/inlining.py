"""Inlines TF2's function calls, `If`s and `While`s as flat nodes with TF1 control flow."""

from collections.abc import Sequence
from typing import Any

from harness.compat import function_body, op_definition, tf
from harness.errors import InputError
from harness.export.graph import writes
from harness.export.graph.editable import EXCLUDE_NODE, Graph, Node, data_inputs, node_of


def call(
    graph: Graph, callee: str, given: Sequence[str], scope: str, control_inputs: Sequence[str]
) -> list[str]:
    """Copies a function's body into the graph, and returns the names of its output tensors.

    Args:
        graph: The graph to add the nodes to. Its library holds the function.
        callee: The function's name.
        given: The tensors to pass as arguments.
        scope: The name scope of the new nodes.
        control_inputs: The call's control inputs, such as those that keep it inside a loop.

    Returns:
        The output tensors. For a function that has none but writes to variables, one control input
        (`^name`) that waits for the writes.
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
            own_controls = [f"^{scope}/{name}" for name in edges if has_writes]
            node.name = f"{scope}/{node.name}"
            node.input[:] = [*map(outside, data_inputs(node)), *own_controls, *control_inputs]
            graph.adopt(node)
    if not has_writes:
        return list(map(outside, results))
    effects = [f"^{scope}/{name}" for name in function.control_ret.values()]
    done = graph.put(graph.unused_name(f"{scope}/done"), "NoOp", [*effects, *control_inputs])
    return [
        graph.put(graph.unused_name(f"{done}_{n}"), "Identity", [x, f"^{done}"], T=graph.type_of(x))
        for n, x in enumerate(map(outside, results))
    ] or [f"^{done}"]


def branch(graph: Graph, node: Node) -> list[str]:
    """Inlines an `If` node as Switch and Merge ops, and returns the names of its output tensors.

    The new nodes are added to `graph`. The `If` node stays, and the caller must replace it with
    those outputs.
    """
    name, (condition, *given) = f"{node.name}/inlined", data_inputs(node)
    if (dtype := graph.type_of(condition)) != tf.bool:
        condition = graph.put(f"{name}/truth", "Cast", [condition], SrcT=dtype, DstT=tf.bool)
    control_inputs = node.input[len(given) + 1 :]
    pivot, *switches = (
        graph.put(
            f"{name}/Switch_{n}", "Switch", [x, condition, *control_inputs], T=graph.type_of(x)
        )
        for n, x in enumerate([condition, *given])
    )
    branches = []
    for port, key in (("", "else_branch"), (":1", "then_branch")):
        taken = graph.put(f"{name}/{key}", "Identity", [pivot + port], T=tf.bool)
        arguments = [switch + port for switch in switches]
        results = call(graph, node.attr[key].func.name, arguments, taken, [f"^{taken}"])
        if results and results[0][0] == "^":
            results = [graph.put(f"{taken}/wrote", "Identity", [taken, *results], T=tf.bool)]
        branches.append(results)
    # If the `If` has no outputs and only one branch writes, the other's pivot feeds the Merge.
    pivots = ([f"{name}/{key}"] for key in ("else_branch", "then_branch"))
    branches = (
        [x or pivot for x, pivot in zip(branches, pivots, strict=True)]
        if any(branches)
        else branches
    )
    return [
        graph.put(f"{name}/Merge_{n}", "Merge", pair, T=graph.type_of(pair[0]), N=2)
        for n, pair in enumerate(zip(*branches, strict=True))
    ]


def loop(graph: Graph, node: Node) -> list[str]:
    """Inlines a `While` node as a TF1 loop, and returns the names of its output tensors.

    The new nodes are added to `graph`. The `While` node stays, and the caller must replace it with
    those outputs. Loop variables that the body returns unchanged, such as variable handles, enter
    as loop constants.
    """
    name, given = f"{node.name}/inlined", data_inputs(node)
    test, body = (node.attr[part].func.name for part in ("cond", "body"))
    dtypes = list(map(graph.type_of, given))
    changing = [
        n
        for n, dtype in enumerate(dtypes)
        if dtype != tf.resource and not returns_unchanged(graph, body, n)
    ]

    def put(op: str, n: int, *inputs: str, **attributes: Any) -> str:
        return graph.put(f"{name}/{op}_{n}", op, inputs, T=dtypes[n], **attributes)

    control_inputs, results = node.input[len(given) :], list(given)
    values = [
        put("Enter", n, x, *control_inputs, frame_name=name, is_constant=n not in changing)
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


def returns_unchanged(graph: Graph, body: str, place: int) -> bool:
    """Returns whether a `While` op's body passes loop variable number `place` through unchanged.

    `body` is the name of the body's function in the graph's library.
    """
    function = function_of(graph, body)
    nodes, signature = {node.name: node for node in function.node_def}, function.signature
    tensor = function.ret[signature.output_arg[place].name]
    while (node := nodes.get(node_of(tensor))) and node.op == "Identity":
        tensor = node.input[0]
    return bool(tensor == signature.input_arg[place].name)


def function_of(graph: Graph, name: str) -> Any:
    """Returns the FunctionDef `name` from the graph's library.

    Raises `InputError` if it is missing, or uses an op that the installed TensorFlow lacks.
    """
    functions = {function.signature.name: function for function in graph.library.function}
    if name not in functions:
        raise InputError(
            f"--checkpoint: the graph calls the function {name}, which is missing from its "
            "function library. Save the graph again from the program that built it."
        )
    for node in functions[name].node_def:
        if node.op not in functions and op_definition(node.op) is None:
            raise InputError(
                f"the node {node.name} ({node.op}), in the function {name}, is not an op of this "
                f"TensorFlow installation. {EXCLUDE_NODE}, by leaving out the call to that "
                "function."
            )
    return functions[name]
