"""Works out what a graph's own update ops make its variables averages of.

A variable averages a tensor if the updates drive it to that tensor's value while the tensor stands
still. That holds however the update is spelled: with a decay or a momentum, with zero-debiasing,
or through further variables as in batch renormalization.
"""

import collections
import contextlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from harness.export.graph import flow, scalars, writes
from harness.export.graph.editable import Graph, Node, data_inputs, node_of
from harness.export.sources import dependence

# By op: the share of the old value and of the operand in the new value.
_ASSIGNMENTS = {
    f"Assign{kind}{suffix}": shares
    for kind, shares in (("", (0, 1)), ("Add", (1, 1)), ("Sub", (1, -1)))
    for suffix in ("", "VariableOp")
}
# Stands for a count that grows with training, and for the number of values in a batch.
_MANY = 1e9
# Stands for a decay that is fed, or that comes from a schedule.
_SOME_DECAY = 0.5
# The small one shows an epsilon that was added.
_PROBES = (1e-5, 3.0)
_TOLERANCE = 1e-3
# Bessel's correction, n / (n - 1), is largest for two values. Keras takes a further epsilon off.
_MAX_CORRECTION = 2.01


class Update(NamedTuple):
    """An assignment, and what its value is computed from."""

    node: Node
    # Every tensor of the formula.
    tensors: frozenset[str]
    # The other variables that it reads.
    reads: frozenset[str]


class Limit(NamedTuple):
    """The value that an update drives its variable to."""

    value: float
    # The share of its old value that each update keeps. It is 0 for a derived variable.
    decay: float
    update: Update


class Averages:
    """The updates of a graph's variables. `values` are those of the checkpoint."""

    def __init__(self, graph: Graph, values: Mapping[str, Any]) -> None:
        self.graph, self.values, self.dependence = graph, values, dependence.analyse(graph)
        self._settings: dict[str, Any] = {}
        self.updates: dict[str, list[Update]] = collections.defaultdict(list)
        for node in graph.nodes.values():
            if node.op in _ASSIGNMENTS and (variable := writes.variable_read(graph, node.input[0])):
                update = self._update(node, variable.name)
                # An initializer, a restore op and a plain copy of another variable are no updates.
                is_copy = node.op in writes.OVERWRITES and (
                    writes.variable_read(graph, node.input[1])
                    or not (update and (update.reads or self._has_state(update)))
                )
                if update and not is_copy:
                    self.updates[variable.name].append(update)
        self.updates = dict(self.updates)

    def ratio(self, variable: str, tensor: str) -> float | None:
        """The constant factor between a tensor and the variable's limit, if there is one."""
        limits = [self.limit(variable, {tensor: probe}) for probe in _PROBES]
        low, high = (x.value / y if x else np.nan for x, y in zip(limits, _PROBES, strict=True))
        return float(high) if abs(low - high) <= _TOLERANCE * abs(high) else None

    def is_average(self, variable: str, tensor: str, most: float = 1.0) -> bool:
        """`most` allows for a larger average, as Bessel's correction makes that of a variance."""
        ratio = self.ratio(variable, tensor) or 0
        return 1 - _TOLERANCE <= ratio <= most + _TOLERANCE

    def sources(self, variable: str) -> set[str]:
        """The tensors that a variable is updated from, also by way of other variables."""
        found: set[str] = set()
        seen, pending = {variable}, [variable]
        while pending:
            for update in self.updates.get(pending.pop(), ()):
                found |= update.tensors
                pending += update.reads - seen
                seen |= update.reads
        return found

    def statistics(self, variable: str, nodes: Collection[str]) -> set[str]:
        """The statistics of a batch that a variable averages, among the results of these nodes."""
        return {
            tensor
            for tensor in self.sources(variable)
            if node_of(tensor) in nodes and self.dependence.is_statistic(tensor)
            if self.is_average(variable, tensor, _MAX_CORRECTION)
        }

    def limit(
        self, variable: str, given: Mapping[str, float], waiting: tuple[str, ...] = ()
    ) -> Limit | None:
        """`given` holds tensors or variables still. `waiting` are the variables that ask."""
        for update in self.updates.get(variable, ()) if variable not in waiting else ():
            with contextlib.suppress(scalars.Unknown):
                new = [self._step(variable, update, given, waiting, old) for old in (0, 1, 2)]
                if not np.isclose(new[2] - new[1], decay := new[1] - new[0]):
                    continue
                if -_TOLERANCE < decay < 1 - 1e-12:
                    return Limit(float(new[0] / (1 - decay)), float(decay), update)
        return None

    def _step(
        self,
        variable: str,
        update: Update,
        given: Mapping[str, float],
        waiting: tuple[str, ...],
        old: float,
    ) -> Any:
        graph = self.graph

        def otherwise(tensor: str) -> Any:
            node = graph.producer(tensor)
            if other := writes.variable_read(graph, tensor):
                asking = (*waiting, variable)
                return old if other.name == variable else self._settled(other.name, given, asking)
            if self._is_carrier(tensor):
                return scalars.evaluate(graph, node.input[0], given, otherwise)
            if self.dependence.is_statistic(tensor) or self.dependence.is_per_example(tensor):
                raise scalars.Unknown(tensor)
            if node.op == "Size" and self.dependence.is_statistic(node.input[0]):
                return 1
            return self._setting(tensor)

        kept, added = _ASSIGNMENTS[update.node.op]
        return kept * old + added * scalars.evaluate(graph, update.node.input[1], given, otherwise)

    def _setting(self, tensor: str) -> Any:
        """A single number that no simple formula gives, such as a count or a decay."""
        if tensor not in self._settings:
            known = flow.constant_values(self.graph, [tensor])
            if known and np.size(known[0]) > 1:
                raise scalars.Unknown(tensor)
            guess = _MANY if self._is_a_count(self.graph.producer(tensor)) else _SOME_DECAY
            self._settings[tensor] = np.ravel(known[0])[0] if known else guess
        return self._settings[tensor]

    def _settled(self, variable: str, given: Mapping[str, float], waiting: tuple[str, ...]) -> Any:
        """The value that another variable has after a long time."""
        if variable in given:
            return given[variable]
        if limit := self.limit(variable, given, waiting):
            return limit.value
        saved = np.asarray(self.values.get(variable, ()))
        if saved.size != 1 or saved.dtype == object:
            raise scalars.Unknown(variable)
        # Zero-debiasing counts its steps in a float. A schedule of decays reads the global step.
        if saved.dtype.kind == "f":
            return _MANY if variable in self.updates else saved.item()
        return max(saved.item(), 1)

    def _update(self, node: Node, variable: str) -> Update | None:
        """None for an optimizer's update, or any other that reads single examples."""
        tensors, reads, pending = set(), set(), [node.input[1]]
        while pending:
            if (tensor := pending.pop()) in tensors:
                continue
            tensors.add(tensor)
            source = self.graph.producer(tensor)
            if other := writes.variable_read(self.graph, tensor):
                reads.add(other.name)
            elif self.dependence.is_per_example(tensor):
                return None
            elif source.op in scalars.OPS:
                pending += scalars.operands(source)
            elif self._is_carrier(tensor):
                pending.append(source.input[0])
        return Update(node, frozenset(tensors), frozenset(reads - {variable}))

    def _has_state(self, update: Update) -> bool:
        return any(
            self.dependence.is_statistic(x) or writes.variable_read(self.graph, x)
            for x in update.tensors
        )

    def _is_carrier(self, tensor: str) -> bool:
        """Whether it averages the statistics of virtual batches, which are taken to be equal."""
        node = self.graph.producer(tensor)
        is_mean = node.op == "Mean" and "keep_dims" in node.attr and node.attr["keep_dims"].b
        if not is_mean or dependence.pools_first_axis(self.graph, node):
            return False
        return self.dependence.is_statistic(node.input[0])

    def _is_a_count(self, node: Node, depth: int = 4) -> bool:
        if node.op in dependence.SHAPE_OPS:
            return True
        sources = (self.graph.nodes[node_of(x)] for x in data_inputs(node) if depth)
        return any(self._is_a_count(source, depth - 1) for source in sources)
