"""Makes batch norm in training mode use the moving averages that the graph updates."""

import logging
from collections.abc import Mapping
from typing import Any

from harness.export.graph.editable import Graph, Node
from harness.export.graph.folding import BATCH_NORMS, VARIABLES
from harness.export.sources.inference_form import refusal

log = logging.getLogger(__name__)

_ASSIGNMENTS = {"Assign", "AssignSub", "AssignVariableOp", "AssignSubVariableOp"}
# What lies between a batch's statistic and the update of its moving average.
_AVERAGING = {"Sub", "Mul", "Add", "AddV2", "Identity", "Cast", "Switch", "RefSwitch", "Merge"}
_MAX_AVERAGING_OPS = 12


def use_moving_averages(graph: Graph, values: Mapping[str, Any], is_alone: bool) -> bool:
    """Returns whether it changed any. `graph` must still hold its moving-average updates.

    A graph that takes one example `is_alone`, and may be meant to keep its own statistics.
    """
    consumers, nodes = graph.consumers(), graph.ancestors(graph.outputs)
    fused = {x.name: _of_fused(graph, consumers, x) for x in nodes if _is_training(x)}
    # Unfused batch norm takes its statistics from `tf.nn.moments`, which ends in a Squeeze.
    squeezes = (x for x in nodes if x.op == "Squeeze" and 0 in x.attr["squeeze_dims"].list.i)
    moments = {x.name: _moving_average(graph, consumers, x.name) for x in squeezes}
    averages = [x for x in (*moments.values(), *(x for p in fused.values() for x in p)) if x]
    saved = [values[x.name] for x in averages if x.name in values]
    were_updated = not all((value == 0).all() or (value == 1).all() for value in saved)
    if not (fused or averages):
        return False
    if is_alone and not were_updated:
        log.warning("batch norm keeps each example's own statistics: it has no trained averages.")
        return False
    if saved and not were_updated:
        log.warning("batch norm's moving averages were never updated, so it does next to nothing.")
    for name, pair in fused.items():
        node = graph.nodes[name]
        for port, variable in enumerate(pair, 1):
            if variable is None:
                raise refusal(node, "is batch norm in training mode, with no moving averages")
            node.input[port + 2] = _read(graph, variable, f"{name}/moving_{port}")
        node.attr["is_training"].b = False
    for name, variable in moments.items():
        if variable:
            read = _read(graph, variable, f"{name}/moving")
            graph.put(name, "Identity", [read], T=graph.nodes[name].attr["T"])
    log.info("%d batch statistic(s) now come from moving averages.", len(averages))
    return True


def uses_batch_statistics(graph: Graph) -> bool:
    return any(map(_is_training, graph.nodes.values()))


def _is_training(node: Node) -> bool:
    return node.op in BATCH_NORMS and bool(node.attr["is_training"].b)


def _of_fused(graph: Graph, consumers: Mapping[str, list[Node]], node: Node) -> list[Node | None]:
    return [
        _moving_average(graph, consumers, f"{node.name}:{port}")
        or _variable_behind(graph, node.input[port + 2])
        for port in (1, 2)
    ]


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
