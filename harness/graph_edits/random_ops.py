"""Moves the state of a graph's random ops, such as dropout's, into variables that can be saved.

TensorFlow's stateful ops run Philox from their two seeds, and advance it by 256 counts for each
random value. `RngReadAndSkip` advances a variable in the same way, so the values stay the same.
"""

from collections.abc import Iterable
from typing import Any

from harness.compat import Session, Tensor, in_branch_of, loops_around, reroute, set_attribute, tf
from harness.graph_edits.rule import Rule

_PHILOX = 1
_STATELESS = {
    "RandomStandardNormal": "StatelessRandomNormalV2",
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomUniformInt": "StatelessRandomUniformIntV2",
    "TruncatedNormal": "StatelessTruncatedNormalV2",
}


class SavedRandomOps(Rule):
    """A graph edit that replaces stateful random ops with stateless ones, whose state can be saved.

    The new ops give the same values, but keep their state in variables, so that a resumed run can
    continue the same random sequence. The variables are each rank's own, and are in no collection.
    Pass this rule to `rules.apply` with the training graph, and call `finish`. Then use `start` to
    load the states in a session, and `states` to read them.
    """

    def __init__(self) -> None:
        self._first_states: list[list[int]] = []
        # The handle of each state. That of an op inside a function is made by `finish`.
        self._handles: list[Tensor | None] = []
        self._loops: set[str] = set()
        # The types of the random ops whose state stays inside their kernel.
        self.unsaved: set[str] = set()

    def select(self, graph: Any) -> Iterable[Any]:
        return sorted(filter(is_random, graph.get_operations()), key=lambda op: op.name)

    def edit(self, op: Any) -> None:
        if op.type in _STATELESS:
            self._handles.append(_handle(len(self._handles)))
            self._replace(op, self._handles[-1])
        else:
            self.unsaved.add(op.type)

    def edit_function(self, graph: Any, is_control_flow: bool) -> None:
        """Makes the random ops stateless in the newly traced graph of a branch or loop body.

        The random ops of a `tf.function` stay as they are, because it may be compiled, or be called
        again in a graph without the state variables. Their types are added to `unsaved`.

        Args:
            graph: The `FuncGraph` to edit in place.
            is_control_flow: Whether it is a branch or a loop body outside any `tf.function`.
        """
        for op in filter(is_random, graph.get_operations()):
            if is_control_flow and op.type in _STATELESS:
                with graph.as_default(), tf.device("/cpu:0"):
                    handle = _handle(len(self._handles))
                self._replace(op, handle)
                self._handles.append(None)
            else:
                self.unsaved.add(op.type)
        self._keep_iterations_in_order(graph)

    def finish(self) -> None:
        """Adds to the default graph the ops by which `start` and `states` reach the states.

        Call it once, after all random ops have been replaced and before the graph is finalized.
        """
        with tf.device("/cpu:0"):
            self._handles = [_handle(n) if x is None else x for n, x in enumerate(self._handles)]
        self._keep_iterations_in_order(tf.get_default_graph())
        self._reads = [tf.raw_ops.ReadVariableOp(resource=x, dtype=tf.int64) for x in self._handles]
        self._given = tf.placeholder(tf.int64)
        self._writes = [
            tf.raw_ops.AssignVariableOp(resource=handle, value=self._given[number])
            for number, handle in enumerate(self._handles)
        ]

    def start(self, session: Session, saved: list[list[int]]) -> None:
        """Sets the state variable of each random op in `session`, before the ops run.

        `saved` is an earlier result of `states`. Unless it has exactly one state for each random
        op, as in a new run, every op starts from its own seeds instead.
        """
        states = saved if len(saved) == len(self._handles) else self._first_states
        session.run(self._writes, {self._given: states})

    def states(self, session: Session) -> list[list[int]]:
        """Returns the current state of each random op, for a checkpoint."""
        return [state.tolist() for state in session.run(self._reads)]

    def _keep_iterations_in_order(self, graph: Any) -> None:
        """Sets `parallel_iterations` to 1 on the graph's loops, to make random values repeatable.

        Parallel iterations would advance a random op's state variable in any order. It changes
        every `While` op and the TF1 loops that hold a replaced random op, unless no op was
        replaced.
        """
        for op in graph.get_operations() if self._handles else ():
            is_entry = (
                op.type.endswith("Enter") and op.get_attr("frame_name").decode() in self._loops
            )
            if is_entry or op.type == "While":
                set_attribute(op, "parallel_iterations", 1)

    def _replace(self, op: Any, handle: Tensor) -> None:
        self._loops.update(loops_around(op))
        self._first_states.append([0, op.get_attr("seed2"), op.get_attr("seed")])
        shape, *bounds = op.inputs
        own = dict(zip(("minval", "maxval"), bounds, strict=False)) or {
            "dtype": op.get_attr("dtype")
        }
        with in_branch_of(op):
            count = tf.cast(tf.reduce_prod(tf.cast(shape, tf.int64)), tf.uint64)
            state = tf.raw_ops.RngReadAndSkip(resource=handle, alg=_PHILOX, delta=count)
            counter, key = (tf.bitcast(part, tf.uint64) for part in (state[:2], state[2:]))
            stateless_op = getattr(tf.raw_ops, _STATELESS[op.type])
            values = stateless_op(shape=shape, key=key, counter=counter, alg=_PHILOX, **own)
        reroute(op.outputs[0], values)


def is_random(op: Any) -> bool:
    """Returns whether `op` is a stateful random op."""
    definition = op.op_def
    return bool(definition.is_stateful and any(x.name == "seed2" for x in definition.attr))


def _handle(number: int) -> Tensor:
    """Returns a handle to the variable with the state of the random op `number`.

    Handles with the same name on the same device refer to the same variable.
    """
    return tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[3], shared_name=f"random_state/{number}")
