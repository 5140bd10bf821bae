"""Finds out which variables of a graph are moving averages, and of which tensors.

A variable is a moving average of a tensor if its update ops make it converge to that tensor's value
while the tensor is held constant. This test works however the update is written: with a decay or a
momentum, with zero-debiasing, or through further variables as in batch renormalization.
"""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from harness.export.graph import flow, scalars, writes
from harness.export.graph.editable import Graph, Node, data_inputs, node_of, reachable
from harness.export.sources import dependence

# For each assignment op: the coefficients of the old value and of the operand in the new value.
_ASSIGNMENTS = {
    f"Assign{kind}{suffix}": shares
    for kind, shares in (("", (0, 1)), ("Add", (1, 1)), ("Sub", (1, -1)))
    for suffix in ("", "VariableOp")
}
# The value assumed for a step counter, and for the number of values in a batch.
_MANY = 1e9
# The value assumed for a decay that is fed, or that comes from a schedule.
_SOME_DECAY = 0.5
# The values at which a tensor is held. The small one reveals an added epsilon.
_PROBES = (1e-5, 3.0)
_TOLERANCE = 1e-3
# An average may exceed its statistic by Bessel's correction, n / (n - 1), which is at most 2. The
# margin allows for the epsilon that Keras subtracts from n - 1.
_MAX_CORRECTION = 2.01


class Update(NamedTuple):
    """An op that assigns to a variable, and what the assigned value is computed from.

    `Averages` makes one for each op that might update a moving average.
    """

    node: Node
    # All tensors of the elementwise subgraph that computes the value.
    tensors: frozenset[str]
    # The other variables that it reads.
    reads: frozenset[str]


class Limit(NamedTuple):
    """The value that a variable converges to when an update op is run repeatedly.

    It also holds the decay of that update, and the `Update` itself.
    """

    value: float
    # The fraction of the old value that each update keeps. It is 0 if the variable is simply
    # computed from other variables.
    decay: float
    update: Update


class Averages:
    """Analyses a graph's assignment ops, to tell which variables are moving averages of what.

    Args:
        graph: The training graph, with its functions inlined.
        values: The checkpoint's value of each variable, by name.
    """

    def __init__(self, graph: Graph, values: Mapping[str, Any]) -> None:
        self.graph, self.values, self.dependence = graph, values, dependence.Dependence(graph)
        self._settings: dict[str, Any] = {}
        self.updates: dict[str, list[Update]] = {}
        for node in graph.nodes.values():
            if node.op in _ASSIGNMENTS and (variable := writes.variable_read(graph, node.input[0])):
                update = self._update(node, variable.name)
                # Initializers, restore ops and plain copies of another variable are not updates.
                is_copy = node.op in writes.OVERWRITES and (
                    writes.variable_read(graph, node.input[1])
                    or not (update and (update.reads or self._has_state(update)))
                )
                if update and not is_copy:
                    self.updates.setdefault(variable.name, []).append(update)

    def is_average(self, variable: str, tensor: str, most: float = 1.0) -> bool:
        """Returns whether the variable is a moving average of the tensor. Both are given by name.

        With the tensor held constant, the variable's updates must make it converge to c times the
        tensor, where 1 <= c <= `most`. A `most` above 1 allows for Bessel's correction of a
        variance. The updates are simulated with the tensor held at two different values, and both
        must give the same c.
        """
        limits = [self.limit(variable, {tensor: probe}) for probe in _PROBES]
        low, high = (x.value / y if x else np.nan for x, y in zip(limits, _PROBES, strict=True))
        is_proportional = abs(low - high) <= _TOLERANCE * abs(high)
        return is_proportional and 1 - _TOLERANCE <= high <= most + _TOLERANCE

    def sources(self, variable: str) -> set[str]:
        """Returns the tensors that a variable's updates read, directly or via other variables."""
        updates = self.updates.get
        read = reachable([variable], lambda name: (x for u in updates(name, ()) for x in u.reads))
        return {x for name in read for update in updates(name, ()) for x in update.tensors}

    def statistics(self, variable: str, nodes: Collection[str]) -> set[str]:
        """Returns the names of the batch statistics of which `variable` is a moving average.

        A batch statistic is a tensor that is reduced over the batch, such as batch norm's mean.
        Only the outputs of the nodes named in `nodes` are considered.
        """
        return {
            tensor
            for tensor in self.sources(variable)
            if node_of(tensor) in nodes and self.dependence.is_statistic(tensor)
            if self.is_average(variable, tensor, _MAX_CORRECTION)
        }

    def limit(
        self, variable: str, given: Mapping[str, float], waiting: tuple[str, ...] = ()
    ) -> Limit | None:
        """Returns the `Limit` that a variable converges to if its update op is run repeatedly.

        The updates are simulated with NumPy. Returns None if none of them can be evaluated and
        converges.

        Args:
            variable: The variable's name.
            given: The values at which to hold some tensors or variables constant, by name.
            waiting: The variables whose limits are being computed, to stop infinite recursion.
        """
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
        """Returns the variable's value after one simulated run of `update`, starting from `old`.

        Raises `scalars.Unknown` if that needs a value which is neither given nor can be assumed.

        Args:
            variable: The variable's name.
            update: One of the ops that assign to it.
            given: The values at which to hold some tensors or variables constant, by name.
            waiting: The variables whose limits are being computed, to stop infinite recursion.
            old: The variable's value before the update.
        """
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
        """Returns a value for a scalar that an update op reads, such as a decay or a count.

        It is the real value if constants determine it. Otherwise it is a very large number if the
        scalar comes from a tensor's shape, and 0.5 if not. Raises `scalars.Unknown` for a constant
        with several elements.
        """
        if tensor not in self._settings:
            known = flow.constant_values(self.graph, [tensor])
            if known and np.size(known[0]) > 1:
                raise scalars.Unknown(tensor)
            guess = _MANY if self._is_a_count(self.graph.producer(tensor)) else _SOME_DECAY
            self._settings[tensor] = np.ravel(known[0])[0] if known else guess
        return self._settings[tensor]

    def _settled(self, variable: str, given: Mapping[str, float], waiting: tuple[str, ...]) -> Any:
        """Returns the long-run value of a variable that another variable's update op reads.

        That is its entry in `given`, or else the value that its own updates converge to, or else
        its scalar value in the checkpoint. A float that is updated but does not converge is taken
        for a step counter, and gets a very large number. Raises `scalars.Unknown` if none of these
        applies. `given` and `waiting` are as in `limit`.
        """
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
        """Returns the `Update` for `node`, an op that assigns to the variable named `variable`.

        Returns None if the assigned value is computed elementwise from per-example values, and not
        from statistics of the batch, since such an op does not update a moving average.
        """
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
        """Returns whether an assigned value is computed from a batch statistic or a variable.

        An assignment that reads neither, such as an initializer, does not update a moving average.
        """
        return any(
            self.dependence.is_statistic(x) or writes.variable_read(self.graph, x)
            for x in update.tensors
        )

    def _is_carrier(self, tensor: str) -> bool:
        """Returns whether the tensor is the mean of the batch statistics of several sub-batches.

        Batch norm with `virtual_batch_size` computes such a mean. The simulation of an update
        assumes that the statistics of the sub-batches are equal, and so treats the mean as an
        Identity.
        """
        node = self.graph.producer(tensor)
        is_mean = node.op == "Mean" and "keep_dims" in node.attr and node.attr["keep_dims"].b
        if not is_mean or dependence.reduces_first_axis(self.graph, node):
            return False
        return self.dependence.is_statistic(node.input[0])

    def _is_a_count(self, node: Node, depth: int = 4) -> bool:
        """Returns whether the node is computed from a tensor's shape, within `depth` ops."""
        if node.op in dependence.SHAPE_OPS:
            return True
        sources = (self.graph.nodes[node_of(x)] for x in data_inputs(node) if depth)
        return any(self._is_a_count(source, depth - 1) for source in sources)
