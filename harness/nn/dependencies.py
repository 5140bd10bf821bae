"""What an op depends on, and which ops change state."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from harness.compat import successors, tf

PYTHON_OPS = frozenset({"EagerPyFunc", "PyFunc", "PyFuncStateless"})
# The collectives through which ranks combine their gradients.
EXCHANGES = frozenset({"HorovodAllgather", "HorovodAllreduce", "HorovodGroupedAllreduce"})
# The ops that run a function which may touch state.
CALLS = frozenset({"Case", "If", "StatefulPartitionedCall", "While"})

_WRITES = re.compile("Assign|Apply|Scatter|Inplace|LookupTable(Insert|Remove|Import)")


def predecessors(op: Any) -> list[Any]:
    """The ops that give this one its inputs, and its control inputs."""
    return [*(x.op for x in op.inputs), *op.control_inputs]


def ancestors(ends: Iterable[Any]) -> list[Any]:
    """These ops, and all that run before them."""
    return reachable(ends, predecessors)


def descendants(starts: Iterable[Any]) -> list[Any]:
    """These ops, and all that wait for them."""
    return reachable(starts, successors)


def reachable(ops: Iterable[Any], neighbours: Callable[[Any], list[Any]]) -> list[Any]:
    """These ops, their neighbours, the neighbours of those, and so on."""
    pending, seen = list(ops), dict[Any, None]()
    while pending:
        if (op := pending.pop()) not in seen:
            seen[op] = None
            pending += neighbours(op)
    return list(seen)


def may_write(op: Any) -> bool:
    """Whether it changes a variable or a table, or hands one to a function."""
    takes_state = any(x.dtype == tf.resource or x.dtype != x.dtype.base_dtype for x in op.inputs)
    return takes_state and (op.type in CALLS or bool(_WRITES.search(op.type)))
