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
    """A graph edit that makes each increment of the global step wait for the reads it races with.

    Without these control dependencies, an update may get the learning rate of either its own step
    or the next. A racing bias correction, `1 - beta ** step`, is changed to use `step + 1`.

    Args:
        spec: The `EstimatorSpec` whose train op and loss will be run, or None for a script that
            runs its own session. With None, a read counts if some op depends on both that read and
            the increment. The script may still run the increment alone, so the increment then waits
            only for ops that need no feed and change nothing.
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
    """Adds control dependencies, so that `write` runs after the reads that it would race with.

    It also changes each bias correction, `1 - beta ** step`, that uses such a read to `step + 1`.

    Args:
        write: An op that increments or sets the global step.
        run: The ops that run in the same `session.run`. Other reads of the global step are ignored.
        may_wait_for: Tells whether an op may become a control input of `write`.
    """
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
    """Returns the graph's global step variable, or None if it has none, several or a mirrored one.

    A mirrored variable of `tf.distribute` has no single op that could be edited.
    """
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
    """Returns the ops that read or write `step`, the global step variable.

    That includes those that reach it through ops which share its buffer, such as `Identity`.
    """
    aliases = _reached(step.op, _ALIASES)
    users = (op for alias in aliases for op in consumers(alias) if op not in aliases)
    return list(dict.fromkeys(users))


def _reached(start: Any, types: frozenset[str]) -> list[Any]:
    """Returns the op `start`, and the ops that its value reaches through ops of `types` alone."""
    return reachable([start], lambda op: [x for x in consumers(op) if x.type in types])


def _outlets(reader: Any, write: Any) -> list[Any]:
    """Returns the ops that `write` can take as control inputs, to be sure that `reader` has run.

    That is usually `reader` itself. For a function call it is the call's consumers, and for an op
    in a TF1 branch or loop it is the `Merge` or `Exit` ops by which its results leave. The list is
    empty if no op is safe to wait for.

    Args:
        reader: An op that reads the global step.
        write: An op that increments the global step.
    """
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
    """Returns whether the op `end` may lie in an untaken `tf.cond` branch when the op `write` runs.

    If so, `write`, which increments the global step, must not get `end` as a control input.

    An op that waits for one in an untaken branch is silently skipped. TensorFlow does not record
    that the gradient of a branch lies in that branch, so this follows the edges to `Switch` ops.
    """
    step = _step(write.graph).op
    return any(
        op.type.endswith("Switch") and (runs_whenever(op, step) or not runs_whenever(op, write))
        for op in reachable([end], lambda op: [] if op.type in _JOINS else predecessors(op))
    )


def _has_no_side_effects(end: Any) -> bool:
    """Returns whether running the op `end`, with all that it depends on, is harmless.

    That means that none of those ops needs a feed, or is stateful other than by reading a variable.
    """
    return not any(
        op.type == "Placeholder"
        or may_write(op)
        or (op.op_def.is_stateful and op.type not in _VARIABLE_READS)
        for op in ancestors([end])
    )


def _bias_corrections(reader: Any) -> list[Any]:
    """Returns the `Pow` op of each `1 - beta ** step` that takes its step from `reader`.

    `reader` is an op that reads the global step. Optimizers such as Adam and LAMB divide by that
    term to correct the bias of their moments.
    """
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
    """Edits the graph to add 1 to the exponent of each `Pow` op in `powers`, and warns if any.

    Each is part of an optimizer's bias correction, `1 - beta ** global_step`. The optimizer divides
    by that term, which would otherwise be 0 at step 0.
    """
    if powers:
        log.warning(
            "The optimizer's bias correction raced with the increment of the global step. "
            "It now always uses the incremented step."
        )
    for power in powers:
        with in_branch_of(power):
            reroute(power.inputs[1], power.inputs[1] + 1, [power])
