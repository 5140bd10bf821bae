"""Converts training-mode batch norms to inference mode, using the graph's moving averages."""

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
    """The replacements that convert a graph's batch norms from training to inference mode."""

    # For each batch mean or variance tensor, the moving-average variable that replaces it.
    averages: dict[str, str] = field(default_factory=dict)
    # Batch renormalization reads extra moving averages to correct the batch statistics. Each is
    # replaced by the tensor or number that it averages, which turns the correction off.
    helpers: dict[str, str | float] = field(default_factory=dict)
    # For each variable, the tensor through which its update op accesses it, even inside a loop.
    handles: dict[str, str] = field(default_factory=dict)
    shapes: dict[str, list[int]] = field(default_factory=dict)

    def fits(self, graph: Graph) -> bool:
        """Returns whether `graph` has all the nodes that this plan refers to.

        If so, the plan can be applied to `graph` even if it was made for another version of that
        graph.
        """
        helpers = (x for x in self.helpers.values() if isinstance(x, str))
        tensors = (*self.averages, *self.handles.values(), *helpers)
        return all(node_of(tensor) in graph.nodes for tensor in tensors)


def plan(averages: Averages, shadows: Collection[str], is_alone: bool) -> Plan:
    """Returns a `Plan` that replaces the batch statistics of batch norms with moving averages.

    The graph is not changed until `apply` is called. A statistic without a moving average is left
    alone. It may belong to a layer norm, and if it does not, the check in `independence.py` reports
    it.

    Args:
        averages: The graph, its saved values, and the analysis of its update ops.
        shadows: The names of variables that average other variables, and so are not batch norm's
            averages.
        is_alone: Whether the graph takes a single example or has no batch dimension. Such a graph
            may be meant to normalize by the statistics of its own input. So if the averages were
            never updated, it gets an empty plan, while any other graph raises `InputError`.
    """
    graph, found = averages.graph, Plan()
    nodes = graph.needed_nodes()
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
    """Rewrites the graph in place to read moving averages in place of batch statistics.

    `found` is the result of `plan`, and says which variable replaces each statistic.
    """
    needed = graph.needed_nodes() if found.helpers else []
    for node in (node for node in needed if not writes.is_write(node)):
        for place, tensor in enumerate(data_inputs(node) if node.op not in COPIES else ()):
            variable = writes.variable_read(graph, tensor)
            if variable and variable.name in found.helpers and node.op != "ReadVariableOp":
                if isinstance(value := found.helpers[variable.name], float):
                    number = graph.type_of(tensor).as_numpy_dtype(value)
                    value = graph.constant(graph.unused_name(f"{variable.name}/limit"), number)
                node.input[place] = value
    for tensor, variable in found.averages.items():
        node, dtype = graph.producer(tensor), graph.type_of(tensor)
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
        if stored.type != dtype.as_datatype_enum:
            read = graph.put(graph.unused_name(name), "Cast", [read], SrcT=stored, DstT=dtype)
        if port_of(tensor):
            node.input[port_of(tensor) + 2] = read
            node.attr["is_training"].b = False
        else:
            graph.put(node.name, "Identity", [read], T=dtype)


def require_understood(averages: Averages, found: Plan) -> None:
    """Raises `InputError` if a batch statistic updates a variable, but not as a moving average.

    Graphs with a batch size of 1 need this check, since comparing batches cannot reveal that they
    are still in training mode.

    Args:
        averages: The graph, and the analysis of its update ops.
        found: The result of `plan`. If it replaces any statistic, nothing is checked.
    """
    graph = averages.graph
    needed = graph.needed_names()
    for variable in averages.updates if not found.averages else ():
        sources = (x for x in averages.sources(variable) if node_of(x) in needed)
        statistic = min(filter(averages.dependence.is_statistic, sources), default=None)
        if statistic and variable not in needed and not averages.statistics(variable, needed):
            cause = (
                f"is a batch statistic that updates the variable {variable}, but not as an "
                "average, so its value for inference is unknown"
            )
            raise refusal(graph.producer(statistic), cause)


def _statistics(averages: Averages, node: Node) -> list[str]:
    """Returns the names of the node's outputs that are batch statistics, such as a batch mean.

    `averages` is the analysis of the node's graph.
    """
    if is_training_norm(node):
        return [f"{node.name}:1", f"{node.name}:2"]
    return [node.name] if averages.dependence.is_statistic(node.name) else []


def _trackers(
    averages: Averages, needed: Collection[str], shadows: Collection[str]
) -> dict[str, list[str]]:
    """Maps the name of each batch statistic to the variables that are moving averages of it.

    Args:
        averages: The graph, and the analysis of its update ops.
        needed: The names of the nodes that the outputs depend on. Other statistics are ignored.
        shadows: The names of variables to ignore, because they average other variables.
    """
    graph, found = averages.graph, collections.defaultdict(list)
    for variable in (name for name in averages.updates if name not in shadows):
        tracked = averages.statistics(variable, needed)
        # If it matches a statistic and also copies or multiples of it, keep only the last of them.
        earlier = {x for tensor in tracked for x in _formula(graph, tensor)}
        for tensor in tracked - earlier:
            found[tensor].append(variable)
    return found


def _formula(graph: Graph, tensor: str) -> Iterator[str]:
    """Yields the tensors that `tensor` is computed from through elementwise ops."""
    node = graph.producer(tensor)
    for operand in scalars.operands(node) if node.op in scalars.OPS else ():
        yield operand
        yield from _formula(graph, operand)


def _chosen(
    averages: Averages, tensor: str, trackers: list[str], needed: Collection[str]
) -> str | None:
    """Returns the name of the variable to read in place of a batch statistic, or None.

    It prefers a moving average that the training graph's outputs do not read, and raises
    `InputError` if several candidates remain.

    Args:
        averages: The graph, and the analysis of its update ops.
        tensor: The name of the statistic, such as a batch mean.
        trackers: The names of all variables that are moving averages of that statistic.
        needed: The names of the nodes that the outputs depend on.
    """
    graph, node = averages.graph, averages.graph.producer(tensor)
    if not trackers and port_of(tensor):
        # TensorFlow 2's fused op takes the moving averages as inputs in training mode too.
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
        raise refusal(
            node,
            f"is a batch statistic with several moving averages, {names}, so it is unclear which "
            "one inference should use",
        )
    return left[0] if left else None


def _handle(graph: Graph, update: Node) -> str:
    """Returns the name of the node through which the assignment op `update` reaches its variable.

    That is the variable itself, or inside a loop, the Enter node that brings the variable in.
    """
    node = graph.producer(update.input[0])
    while node.op not in writes.VARIABLES and not node.op.endswith("Enter"):
        node = graph.producer(node.input[0])
    return str(node.name)


def _shapes(averages: Averages, chosen: Mapping[str, str]) -> dict[str, list[int]]:
    """Returns the shapes that moving averages must be given to replace their batch statistics.

    The result has an entry, by the statistic's name, only where the two differ in rank, as after
    `keepdims=True`. Unknown dimensions are -1.

    Args:
        averages: The graph, and the saved values of its variables.
        chosen: Maps the name of each statistic to the name of its moving-average variable.
    """
    graph, found = averages.graph, {}
    shapes = {x: graph.saved_shape(x) for x in chosen if not port_of(x)}
    if unknown := [tensor for tensor, shape in shapes.items() if shape.rank is None]:
        shapes |= splicing.inferred_shapes(graph, unknown)
    for tensor, shape in shapes.items():
        if shape.rank not in (None, np.ndim(averages.values.get(chosen[tensor], ()))):
            found[tensor] = [dim or -1 for dim in shape.as_list()]
    return found


def _were_trained(found: Plan, values: Mapping[str, Any], is_alone: bool) -> bool:
    """Returns False if all of batch norm's moving averages still hold their initial zeros or ones.

    If they have not, that is an error unless `is_alone` is set.

    Args:
        found: The plan that names the moving averages.
        values: The checkpoint's value of each variable, by name.
        is_alone: Whether the graph takes a single example or has no batch dimension. If not, this
            raises `InputError` instead of returning False.
    """
    saved = {name: values[name] for name in found.averages.values() if name in values}
    if not saved or not all((x == 0).all() or (x == 1).all() for x in saved.values()):
        return True
    if not is_alone:
        raise InputError(
            f"batch norm is in training mode, and its moving averages, such as {min(saved)}, were "
            "never updated. Train the model again, running the ops in tf.GraphKeys.UPDATE_OPS. Or "
            "add --nobatched, to normalize each input by its own statistics as in training."
        )
    log.info(
        "Batch norm's moving averages were never updated, so the export normalizes each input by "
        "its own statistics."
    )
    return False


def _require_whole(graph: Graph, found: Plan) -> None:
    """Raises `InputError` if a fused batch norm has a moving mean or variance, but not both.

    `found` is the plan that lists the moving average that was found for each batch statistic.
    """
    for tensor in found.averages:
        if port_of(tensor) and f"{node_of(tensor)}:{3 - port_of(tensor)}" not in found.averages:
            cause = (
                "is batch norm in training mode, and lacks either its moving mean or its moving "
                "variance"
            )
            raise refusal(graph.producer(tensor), cause)
