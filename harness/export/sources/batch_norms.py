"""Makes batch norm in training mode use the moving averages that the graph updates."""

import collections
import logging
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from harness.errors import InputError
from harness.export.graph import scalars, splicing, writes
from harness.export.graph.editable import COPIES, Graph, Node, data_inputs, node_of, port_of
from harness.export.sources.averages import Averages
from harness.export.sources.dependence import is_training_norm
from harness.export.sources.inference_form import refusal

log = logging.getLogger(__name__)


@dataclass
class Plan:
    """What turns a graph's batch norms into their inference form."""

    # For each statistic of the batch, the variable that takes its place.
    averages: dict[str, str] = field(default_factory=dict)
    # Batch renormalization also reads averages of its own, to correct the batch's statistics.
    # Each gives way to the tensor or the number that it averages, so that nothing is corrected.
    helpers: dict[str, str | float] = field(default_factory=dict)
    # For each variable, the tensor by which its update reaches it inside any loop.
    handles: dict[str, str] = field(default_factory=dict)
    shapes: dict[str, list[int]] = field(default_factory=dict)

    def fits(self, graph: Graph) -> bool:
        helpers = (x for x in self.helpers.values() if isinstance(x, str))
        tensors = (*self.averages, *self.handles.values(), *helpers)
        return all(node_of(tensor) in graph.nodes for tensor in tensors)


def plan(averages: Averages, shadows: Collection[str], is_alone: bool) -> Plan:
    """Finds the variable that averages each batch statistic which the outputs need.

    `shadows` are averages of other variables. A graph that takes one example `is_alone`, and may
    be meant to keep its own statistics. A statistic with no average is left as it is: it may be
    that of a layer norm, and otherwise the check of independent examples finds it.
    """
    graph, found = averages.graph, Plan()
    nodes = graph.ancestors(graph.outputs)
    needed = {node.name for node in nodes}
    trackers = _trackers(averages, needed, shadows)
    fixed: set[str] = set()
    for node in nodes:
        for tensor in _statistics(averages, node):
            inputs = [x for x in data_inputs(node) if averages.dependence.is_statistic(x)]
            if node.op in scalars.OPS and fixed.issuperset(inputs):
                fixed.add(tensor)
            elif variable := _chosen(averages, tensor, trackers[tensor], needed):
                found.averages[tensor] = variable
                fixed.add(tensor)
    for tensor in fixed:
        for name in set(trackers[tensor]) & needed - set(found.averages.values()):
            found.helpers[name] = min(tensor, str(found.helpers.get(name, tensor)))
    for variable in found.averages.values():
        updates = averages.updates.get(variable, [])
        found.handles[variable] = _handle(graph, updates[0].node) if updates else variable
        for name in {x for update in updates for x in update.reads} & needed - set(found.helpers):
            if limit := averages.limit(name, {}):
                found.helpers[name] = limit.value
    _require_whole(graph, found)
    found.shapes = _shapes(averages, found.averages)
    return found if _were_trained(found, averages.values, is_alone) else Plan()


def apply(found: Plan, graph: Graph) -> None:
    needed = graph.ancestors(graph.outputs) if found.helpers else []
    for node in (node for node in needed if not writes.is_write(node)):
        for place, tensor in enumerate(data_inputs(node) if node.op not in COPIES else ()):
            variable = writes.variable_read(graph, tensor)
            if variable and variable.name in found.helpers and node.op != "ReadVariableOp":
                if isinstance(value := found.helpers[variable.name], float):
                    number = graph.type_of(tensor).as_numpy_dtype(value)
                    value = graph.constant(graph.unused_name(f"{variable.name}/limit"), number)
                node.input[place] = value
    for tensor, variable in found.averages.items():
        node, kind = graph.producer(tensor), graph.type_of(tensor)
        name, read = f"{node.name}/moving_{port_of(tensor)}", found.handles[variable]
        stored = graph.nodes[variable].attr["dtype"]
        if graph.nodes[variable].op == "VarHandleOp":
            read = graph.put(graph.unused_name(name), "ReadVariableOp", [read], dtype=stored)
        else:
            read = graph.put(graph.unused_name(name), "Identity", [read], T=stored)
        if tensor in found.shapes:
            shape = graph.constant(graph.unused_name(name), np.array(found.shapes[tensor], "i4"))
            graph.nodes[shape].input.append(f"^{read}")
            read = graph.put(graph.unused_name(name), "Reshape", [read, shape], T=stored)
        if stored.type != kind.as_datatype_enum:
            read = graph.put(graph.unused_name(name), "Cast", [read], SrcT=stored, DstT=kind)
        if port_of(tensor):
            node.input[port_of(tensor) + 2] = read
            node.attr["is_training"].b = False
        else:
            graph.put(node.name, "Identity", [read], T=kind)


def require_understood(averages: Averages, found: Plan) -> None:
    """Refuses a statistic that goes into a variable in some way other than as an average.

    A graph for one example needs this, since no batch could show that it is in training mode.
    """
    graph = averages.graph
    needed = {node.name for node in graph.ancestors(graph.outputs)}
    for variable in averages.updates if not found.averages else ():
        sources = (x for x in averages.sources(variable) if node_of(x) in needed)
        statistic = min(filter(averages.dependence.is_statistic, sources), default=None)
        if statistic and variable not in needed and not averages.statistics(variable, needed):
            cause = f"is a statistic of the batch that goes into {variable}, but not as an average"
            raise refusal(graph.producer(statistic), cause)


def _statistics(averages: Averages, node: Node) -> list[str]:
    if is_training_norm(node):
        return [f"{node.name}:1", f"{node.name}:2"]
    return [node.name] if averages.dependence.is_statistic(node.name) else []


def _trackers(
    averages: Averages, needed: Collection[str], shadows: Collection[str]
) -> dict[str, list[str]]:
    """For each statistic that the outputs need, the variables that average it."""
    graph, found = averages.graph, collections.defaultdict(list)
    for variable in (name for name in averages.updates if name not in shadows):
        tracked = averages.statistics(variable, needed)
        # Of a statistic and its copies or multiples, the average is that of the last one.
        earlier = {x for tensor in tracked for x in _formula(graph, tensor)}
        for tensor in tracked - earlier:
            found[tensor].append(variable)
    return found


def _formula(graph: Graph, tensor: str) -> Iterator[str]:
    node = graph.producer(tensor)
    for operand in scalars.operands(node) if node.op in scalars.OPS else ():
        yield operand
        yield from _formula(graph, operand)


def _chosen(
    averages: Averages, tensor: str, trackers: list[str], needed: Collection[str]
) -> str | None:
    """Of the variables that average a statistic, the one that inference reads."""
    graph, node = averages.graph, averages.graph.producer(tensor)
    if not trackers and port_of(tensor):
        # The fused op of TensorFlow 2 is handed the averages in training too.
        variable = writes.variable_read(graph, node.input[port_of(tensor) + 2])
        return variable.name if variable else None
    # Zero-debiasing derives the average from an accumulator.
    limits = filter(None, (averages.limit(name, {tensor: 1.0}) for name in trackers))
    accumulators = {name for x in limits if x.decay < 0.01 for name in x.update.reads}
    left = [name for name in trackers if name not in accumulators]
    # An average that training never reads can only be there for inference.
    left = [name for name in left if name not in needed] or left
    if len(left) > 1:
        names = " and ".join(sorted(left))
        raise refusal(node, f"is a statistic of the batch with several moving averages, {names}")
    return left[0] if left else None


def _handle(graph: Graph, update: Node) -> str:
    node = graph.producer(update.input[0])
    while node.op not in writes.VARIABLES and not node.op.endswith("Enter"):
        node = graph.producer(node.input[0])
    return str(node.name)


def _shapes(averages: Averages, chosen: Mapping[str, str]) -> dict[str, list[int]]:
    """The shapes of those statistics that have more or fewer axes than their variables."""
    graph, found = averages.graph, {}
    shapes = {x: graph.saved_shape(x) for x in chosen if not port_of(x)}
    if unknown := [tensor for tensor, shape in shapes.items() if shape.rank is None]:
        shapes |= splicing.inferred_shapes(graph, unknown)
    for tensor, shape in shapes.items():
        if shape.rank not in (None, np.ndim(averages.values.get(chosen[tensor], ()))):
            found[tensor] = [side or -1 for side in shape.as_list()]
    return found


def _were_trained(found: Plan, values: Mapping[str, Any], is_alone: bool) -> bool:
    saved = {name: values[name] for name in found.averages.values() if name in values}
    if not saved or not all((x == 0).all() or (x == 1).all() for x in saved.values()):
        return True
    if not is_alone:
        raise InputError(
            f"batch norm is in training mode, and its moving averages, such as {min(saved)}, were "
            "never updated. Train with the ops in UPDATE_OPS; or add --nobatched to normalize "
            "whatever is fed by its own statistics, as training did."
        )
    log.info("Batch norm has no trained averages, so it keeps the statistics of its input.")
    return False


def _require_whole(graph: Graph, found: Plan) -> None:
    """Refuses a fused batch norm of which only the mean or only the variance has an average."""
    for tensor in found.averages:
        if port_of(tensor) and f"{node_of(tensor)}:{3 - port_of(tensor)}" not in found.averages:
            cause = "is batch norm in training mode, and lacks one of its two moving averages"
            raise refusal(graph.producer(tensor), cause)
