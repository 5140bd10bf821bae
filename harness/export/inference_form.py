"""Turns the parts of a stranger's graph that train into their inference form, or refuses them."""

import logging
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from harness.compat import op_definition, tf
from harness.errors import InputError
from harness.export.graph import Graph, Node, node_of
from harness.export.simplifying import BATCH_NORMS, VARIABLES

log = logging.getLogger(__name__)

PLACEHOLDERS = {"Placeholder", "PlaceholderWithDefault"}

_TRAINING_SWITCH = re.compile(r"train|phase", re.IGNORECASE)
_READS = {"ReadVariableOp", "ResourceGather"}
_ASSIGNMENTS = {"Assign", "AssignSub", "AssignVariableOp", "AssignSubVariableOp"}
# What lies between a batch's statistic and the update of its moving average.
_AVERAGING = {"Sub", "Mul", "Add", "AddV2", "Identity", "Cast", "Switch", "RefSwitch", "Merge"}
_MAX_AVERAGING_OPS = 12
_SIDE_EFFECTS = {"NoOp", "Assert", "PrintV2"}


def is_training_switch(node: Node) -> bool:
    is_flag = node.op in PLACEHOLDERS and node.attr["dtype"].type == tf.bool
    return is_flag and not node.attr["shape"].shape.dim and bool(_TRAINING_SWITCH.search(node.name))


def fix_switches(graph: Graph, constants: Mapping[str, float]) -> None:
    """Placeholders that are not inputs get the given value, False or their default."""
    needed = {node.name for node in graph.ancestors(graph.outputs)}
    for node in list(graph.nodes.values()):
        if node.name in constants and node.op not in PLACEHOLDERS:
            raise InputError(f"--constants: {node.name} is a {node.op}. Name a placeholder.")
        if node.op not in PLACEHOLDERS or node.name in graph.inputs:
            continue
        if node.name in constants or is_training_switch(node):
            kind = tf.as_dtype(node.attr["dtype"].type).as_numpy_dtype
            graph.constant(node.name, value := kind(constants.get(node.name, False)))
            if node.name in needed:
                log.info("%s is fixed at %s.", node.name, value)
        elif node.op == "PlaceholderWithDefault":
            graph.put(node.name, "Identity", node.input[:1], T=node.attr["dtype"])


def drop_side_effects(graph: Graph) -> None:
    """Keeps only the control edges by which a branch or a loop holds its constants."""
    for node in graph.nodes.values():
        node.input[:] = [x for x in node.input if x[0] != "^" or _is_pivot(graph, x)]
        if node.op in ("HorovodBroadcast", "Print"):
            graph.put(node.name, "Identity", node.input[:1], T=node.attr["T"])


def _is_pivot(graph: Graph, tensor: str) -> bool:
    node = graph.producer(tensor)
    while node.op == "Identity":
        node = graph.producer(node.input[0])
    return node.op in ("Switch", "Merge")


def rewrite_training_ops(graph: Graph) -> bool:
    """Returns whether there were any. `graph` must still hold its moving-average updates."""
    consumers, norms, dropouts = graph.consumers(), 0, 0
    for node in graph.ancestors(graph.outputs):
        if node.op in BATCH_NORMS and (
            "is_training" not in node.attr or node.attr["is_training"].b
        ):
            for port in (1, 2):
                variable = _moving_average(graph, consumers, f"{node.name}:{port}")
                variable = variable or _variable_behind(graph, node.input[port + 2])
                if variable is None:
                    raise _refusal(node, "is batch norm in training mode, with no moving averages")
                node.input[port + 2] = _read(graph, variable, f"{node.name}/moving_{port}")
            node.attr["is_training"].b = False
            norms += 1
        elif node.op == "Squeeze":
            norms += _replace_moment(graph, consumers, node)
        elif (kept := _without_dropout(graph, node)) is not None:
            graph.put(node.name, "Identity", [kept], T=node.attr["T"])
            dropouts += 1
    if norms or dropouts:
        log.info("In inference form now: %d batch statistic(s), %d dropout(s).", norms, dropouts)
    return bool(norms or dropouts)


def require_stateless(graph: Graph) -> None:
    for node in graph.ancestors(graph.outputs):
        definition = op_definition(node.op)
        if node.op.startswith(("Horovod", "Collective", "Nccl")):
            raise _refusal(node, "needs the other ranks")
        if definition is None:
            raise _refusal(node, "is not an op of this TensorFlow")
        if "Random" in node.op or "Multinomial" in node.op or node.op == "TruncatedNormal":
            raise _refusal(node, "is random, and not part of a known form of dropout")
        is_loop_storage = node.op.startswith("TensorArray")
        is_harmless = node.op in VARIABLES | _READS | _SIDE_EFFECTS or is_loop_storage
        if (definition.is_stateful or "Assign" in node.op) and not is_harmless:
            raise _refusal(node, "reads or changes state that a frozen graph cannot hold")
        if node.op == "Placeholder" and node.name not in graph.inputs:
            raise InputError(
                f"the outputs also need the placeholder {node.name}. Add it to "
                f"--input_node_names, or fix it with --constants={node.name}=VALUE."
            )


def _refusal(node: Node, cause: str) -> InputError:
    return InputError(
        f"the node {node.name} ({node.op}) {cause}. Cut it off with --input_node_names, choose "
        "other --output_node_names, or save a graph that was built for inference."
    )


def _variable_behind(graph: Graph, tensor: str) -> Node | None:
    node = graph.producer(tensor)
    while node.op in ("Identity", "Switch", "RefSwitch", "ReadVariableOp"):
        node = graph.producer(node.input[0])
    return node if node.op in VARIABLES else None


def _moving_average(graph: Graph, consumers: Mapping[str, list[Node]], tensor: str) -> Node | None:
    """The one variable into which `tensor` is averaged."""
    found, frontier = {}, {tensor}
    for _ in range(_MAX_AVERAGING_OPS):
        readers = [node for x in frontier for node in consumers.get(x, ())]
        for node in readers:
            if node.op in _ASSIGNMENTS and (variable := _variable_behind(graph, node.input[0])):
                found[variable.name] = variable
        if found:
            return next(iter(found.values())) if len(found) == 1 else None
        steps = [node for node in readers if node.op in _AVERAGING | {"Squeeze"}]
        frontier = {x for node in steps for x in (node.name, f"{node.name}:1")}
    return None


def _read(graph: Graph, variable: Node, name: str) -> str:
    if variable.op != "VarHandleOp":
        return str(variable.name)
    kind = variable.attr["dtype"]
    return graph.put(graph.unused_name(name), "ReadVariableOp", [variable.name], dtype=kind)


def _replace_moment(graph: Graph, consumers: Mapping[str, list[Node]], squeeze: Node) -> bool:
    """Unfused batch norm takes its statistics from `tf.nn.moments`, which ends in a Squeeze."""
    is_over_batch = 0 in squeeze.attr["squeeze_dims"].list.i
    variable = _moving_average(graph, consumers, squeeze.name) if is_over_batch else None
    if variable:
        read = _read(graph, variable, f"{squeeze.name}/moving")
        graph.put(squeeze.name, "Identity", [read], T=squeeze.attr["T"])
    return variable is not None


def _without_dropout(graph: Graph, node: Node) -> str | None:
    """The x of `x / keep * mask` or `where(mask, x * scale, 0)`, if that is what `node` is."""
    if node.op not in ("Mul", "Select", "SelectV2"):
        return None
    scaled, mask = node.input[:2] if node.op == "Mul" else (node.input[1], node.input[0])
    scaling = _skipping(graph, scaled, "Identity")
    threshold = _skipping(graph, mask, "Identity", "Cast")
    if scaling.op not in ("Mul", "RealDiv", "Div") or threshold.op not in ("GreaterEqual", "Floor"):
        return None
    if not _is_uniform_noise(graph, threshold, depth=4):
        return None
    if any(node.name in graph.inputs for node in graph.ancestors([scaling.input[1]])):
        return None
    is_floor = threshold.op == "Floor"
    level = graph.producer(threshold.input[0]).input[0] if is_floor else threshold.input[1]
    if known := _evaluate(graph, [scaling.input[1], level]):
        factor = known[0] if scaling.op == "Mul" else 1 / known[0]
        if not np.allclose(factor * (known[1] if is_floor else 1 - known[1]), 1, atol=0.01):
            return None  # The factor does something else than make up for the dropped values.
    return str(scaling.input[0])


def _evaluate(graph: Graph, tensors: list[str]) -> list[Any]:
    """Their values if constants decide them, and otherwise none."""
    if any(not node.input and node.op != "Const" for node in graph.ancestors(tensors)):
        return []
    with graph.running(tensors) as run:
        values = run({})
    return [values[tensor] for tensor in tensors]


def _skipping(graph: Graph, tensor: str, *ops: str) -> Node:
    node = graph.producer(tensor)
    return _skipping(graph, node.input[0], *ops) if node.op in ops else node


def _is_uniform_noise(graph: Graph, node: Node, depth: int) -> bool:
    if "RandomUniform" in node.op:
        return True
    steps = ("GreaterEqual", "Floor", "Add", "AddV2", "Mul")
    sources = (graph.nodes[node_of(x)] for x in node.input) if depth and node.op in steps else ()
    return any(_is_uniform_noise(graph, source, depth - 1) for source in sources)
