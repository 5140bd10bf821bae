"""Walks a graph's edges, and tells which ops change variables or lookup tables."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from harness.compat import successors, tf

PYTHON_OPS = frozenset({"EagerPyFunc", "PyFunc", "PyFuncStateless"})
# The collectives through which ranks combine their gradients.
EXCHANGES = frozenset({"HorovodAllgather", "HorovodAllreduce", "HorovodGroupedAllreduce"})
# The ops that run a function which may touch state.
CALLS = frozenset({"Case", "If", "StatefulPartitionedCall", "While"})

_READS_ONLY_SHAPE = frozenset({"OnesLike", "Rank", "Shape", "ShapeN", "Size", "ZerosLike"})
_WRITES = re.compile("Assign|Apply|Scatter|Inplace|LookupTable(Insert|Remove|Import)")


def producers(op: Any) -> list[Any]:
    """Returns the ops that produce the inputs of `op`."""
    return [x.op for x in op.inputs]


def predecessors(op: Any) -> list[Any]:
    """Returns the ops that produce the inputs of `op`, and its control inputs."""
    return [*producers(op), *op.control_inputs]


def consumers(op: Any) -> list[Any]:
    """Returns the ops that read an output of `op`."""
    return [consumer for output in op.outputs for consumer in output.consumers()]


def ancestors(ops: Iterable[Any]) -> list[Any]:
    """Returns the given ops, and all ops that they depend on through data or control edges."""
    return reachable(ops, predecessors)


def descendants(ops: Iterable[Any]) -> list[Any]:
    """Returns the given ops, and all ops that depend on them through data or control edges."""
    return reachable(ops, successors)


def reachable(ops: Iterable[Any], neighbours: Callable[[Any], list[Any]]) -> list[Any]:
    """Returns `ops`, and every op that is reached from them by calling `neighbours` repeatedly."""
    pending, seen = list(ops), dict[Any, None]()
    while pending:
        if (op := pending.pop()) not in seen:
            seen[op] = None
            pending += neighbours(op)
    return list(seen)


def within_rank(ops: Iterable[Any], neighbours: Callable[[Any], list[Any]]) -> set[Any]:
    """Returns `ops`, and all ops reached from them without entering an all-reduce or all-gather.

    `neighbours` maps an op to the next ops to visit, such as its consumers or its producers.
    """
    return set(reachable(ops, lambda op: [x for x in neighbours(op) if x.type not in EXCHANGES]))


def may_write(op: Any) -> bool:
    """Returns whether `op` may change a variable or a lookup table, judging by its type and inputs.

    A function call, `If`, `Case` or `While` counts if it gets any resource, whatever its body does.
    """
    return bool(_state_inputs(op)) and (op.type in CALLS or bool(_WRITES.search(op.type)))


def variables_written_by(ops: Iterable[Any], variables: Iterable[Any]) -> list[Any]:
    """Returns those of `variables` that any of `ops` may change."""
    # A variable enters a loop or a branch through ops that pass its handle or reference on.
    holders = set(reachable(filter(may_write, ops), _state_inputs))
    return [variable for variable in variables if variable.op in holders]


def unfoldable(tensor: Any) -> Any:
    """Returns the value of `tensor` in a form that TensorFlow cannot fold into a constant.

    Use it on the input of a Horovod op. Those ops are not marked as stateful, so TensorFlow would
    run an all-reduce of a constant whenever one rank optimizes its graph for new fetches, and wait
    for the other ranks for ever.

    If the value already depends on a stateful op or a placeholder, it returns `tensor` itself.
    Otherwise it adds a zero that is computed from the global step, which must exist.
    """
    pending, seen = [tensor.op], set()
    while pending:
        op = pending.pop()
        if op.op_def.is_stateful or op.type == "Placeholder":
            return tensor
        if op not in seen and op.type not in _READS_ONLY_SHAPE:
            seen.add(op)
            pending += [x.op for x in op.inputs]
    return tensor + tf.cast(tf.minimum(tf.train.get_global_step().read_value(), 0), tensor.dtype)


def _state_inputs(op: Any) -> list[Any]:
    return [x.op for x in op.inputs if x.dtype == tf.resource or x.dtype != x.dtype.base_dtype]
