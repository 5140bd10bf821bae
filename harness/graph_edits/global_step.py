"""Makes a user's train op read the global step before it increments it.

Code with a hand-written optimizer often groups its update with `global_step.assign(step + 1)`.
Nothing orders the two, so the update from step s gets the learning rate of s or of s + 1, as the
threads happen to run. Here it always gets that of s.

NVIDIA's LAMB also divides by `1 - beta ** global_step`, which is 0 at step 0. It works only where
the increment wins the race, so such a bias correction is given s + 1.
"""

import functools
import logging
from collections.abc import Callable, Iterable
from typing import Any

from harness.compat import (
    in_branch_of,
    loops_around,
    reroute,
    runs_whenever,
    successors,
    tf,
    wait_for,
)
from harness.graph_edits.rule import Rule
from harness.nn.dependencies import (
    CALLS,
    ancestors,
    consumers,
    descendants,
    may_write,
    predecessors,
    reachable,
)

log = logging.getLogger("tensorflow")

_WRITES = frozenset({"Assign", "AssignAdd", "AssignAddVariableOp", "AssignVariableOp"})
# The output of these ops shares the buffer of a reference variable, and so sees a later write.
_ALIASES = frozenset({
    "Enter", "Exit", "ExpandDims", "Identity", "Merge", "RefEnter", "RefIdentity", "RefSwitch",
    "Reshape", "Squeeze", "StopGradient", "Switch",
})  # fmt: skip
# The attribute in which a call lists the variables that its function only reads.
_READ_ONLY = "_read_only_resource_inputs"
_JOINS = frozenset({"Exit", "Merge"})
_VARIABLE_READS = frozenset({"ReadVariableOp", "VarHandleOp", "VariableV2"})


class GlobalStepOrder(Rule):
    """Makes each increment of the global step wait for the reads of it that it would race with.

    Args:
        spec: The `EstimatorSpec` whose train op and loss will be run. Without one, as for a
            script's own session, a read counts if some op depends on both it and the increment.
            The script may still run the increment alone, so that then waits only for ops that need
            no feed and change nothing.
    """

    def __init__(self, spec: Any = None) -> None:
        self._spec = spec

    @functools.cached_property
    def _run(self) -> set[Any]:
        """The set of ops that the spec's train op and loss depend on."""
        fetches = tf.nest.flatten([self._spec.train_op, self._spec.loss])
        ops = (getattr(fetch, "op", fetch) for fetch in fetches)
        return set(ancestors(op for op in ops if isinstance(op, tf.Operation)))

    def select(self, graph: Any) -> Iterable[Any]:
        return [write for write in _writes(graph) if self._spec is None or write in self._run]

    def edit(self, op: Any) -> None:
        if self._spec is None:
            _order(op, set(ancestors(descendants([op]))), _has_no_side_effects)
        else:
            _order(op, self._run, lambda op: True)


def _order(write: Any, run: set[Any], may_wait_for: Callable[[Any], bool]) -> None:
    """Makes `write` wait for each read of the global step in `run` that is unordered with it."""
    writes = _writes(write.graph)
    readers = [op for op in _users(_step(write.graph)) if op in run and op not in writes]
    if not readers:
        return
    unordered = run.difference(ancestors([write]), descendants([write]))
    for reader in filter(unordered.__contains__, readers):
        awaited = [op for op in _outlets(reader, write) if op in run]
        if awaited and all(op in unordered and may_wait_for(op) for op in awaited):
            for op in awaited:
                wait_for(write, op)
            _count_from_one(_bias_corrections(reader))


def _step(graph: Any) -> Any:
    """Returns the graph's global step variable, or None if it has none or a mirrored one."""
    steps = graph.get_collection(tf.GraphKeys.GLOBAL_STEP)
    is_plain = len(steps) == 1 and isinstance(getattr(steps[0], "op", None), tf.Operation)
    return steps[0] if is_plain else None


def _writes(graph: Any) -> list[Any]:
    """Returns the ops that set the global step, apart from its initializer and those in a loop."""
    if (step := _step(graph)) is None:
        return []
    aliases, initializer = _reached(step.op, _ALIASES), getattr(step, "initializer", None)
    writes = [op for op in _users(step) if any(x.op in aliases for x in _written_inputs(op))]
    return [op for op in writes if op is not initializer and not loops_around(op)]


def _written_inputs(op: Any) -> list[Any]:
    if op.type in _WRITES:
        return [op.inputs[0]]
    if op.type not in CALLS or _READ_ONLY not in op.node_def.attr:
        return []
    spared = op.get_attr(_READ_ONLY)
    return [x for n, x in enumerate(op.inputs) if x.dtype == tf.resource and n not in spared]


def _users(step: Any) -> list[Any]:
    """Returns the ops that read or write the memory of the global step variable."""
    aliases = _reached(step.op, _ALIASES)
    users = (op for alias in aliases for op in consumers(alias) if op not in aliases)
    return list(dict.fromkeys(users))


def _reached(start: Any, types: frozenset[str]) -> list[Any]:
    """Returns `start`, and the ops that its value reaches through ops of the given types."""
    return reachable([start], lambda op: [x for x in consumers(op) if x.type in types])


def _outlets(reader: Any, write: Any) -> list[Any]:
    """Returns the ops that `write` can wait for to be sure that `reader` has run, if any."""
    if reader.type in CALLS:
        # Once a function is inlined, a control edge from its call does not wait for its reads.
        outlets = consumers(reader)
    elif runs_whenever(reader, write):
        outlets = [reader]
    else:
        inside = reachable([reader], lambda op: [] if runs_whenever(op, write) else successors(op))
        outlets = [op for op in inside if op.type in _JOINS]
    return [op for op in outlets if runs_whenever(op, write) and not _may_be_dead(op, write)]


def _may_be_dead(end: Any, write: Any) -> bool:
    """Returns whether `end` may lie in an untaken branch when `write` runs.

    An op that waits for one in an untaken branch is silently skipped. TensorFlow does not record
    that the gradient of a branch lies in that branch, so this follows the edges to `Switch` ops.
    """
    step = _step(write.graph).op
    return any(
        op.type.endswith("Switch") and (runs_whenever(op, step) or not runs_whenever(op, write))
        for op in reachable([end], lambda op: [] if op.type in _JOINS else predecessors(op))
    )


def _has_no_side_effects(end: Any) -> bool:
    """Returns whether the op can run without a feed, and touches no state but to read variables."""
    return not any(
        op.type == "Placeholder"
        or may_write(op)
        or (op.op_def.is_stateful and op.type not in _VARIABLE_READS)
        for op in ancestors([end])
    )


def _bias_corrections(reader: Any) -> list[Any]:
    """Returns the `Pow` op of each `1 - beta ** step` that takes its step from `reader`."""
    if reader.type not in ("Cast", "ReadVariableOp"):
        return []
    steps = _reached(reader, _ALIASES | {"Cast"})
    powers = (op for step in steps for op in consumers(step) if op.type == "Pow")
    return [
        power
        for power in dict.fromkeys(powers)
        if power.inputs[1].op in steps
        and any(
            op.type == "Sub" and tf.get_static_value(op.inputs[0]) == 1 for op in consumers(power)
        )
    ]


def _count_from_one(powers: list[Any]) -> None:
    """Adds 1 to the exponent of each `Pow` op, so that a bias correction is not 0 at step 0."""
    if powers:
        log.warning(
            "The optimizer's bias correction raced with the increment of the global step. "
            "It now always uses the incremented step."
        )
    for power in powers:
        with in_branch_of(power):
            reroute(power.inputs[1], power.inputs[1] + 1, [power])
