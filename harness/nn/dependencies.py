"""What an op depends on, and which ops change state."""

import re
from collections.abc import Iterable
from typing import Any

from harness.compat import tf

PYTHON_OPS = frozenset({"EagerPyFunc", "PyFunc", "PyFuncStateless"})
# The collectives through which ranks combine their gradients.
EXCHANGES = frozenset({"HorovodAllgather", "HorovodAllreduce", "HorovodGroupedAllreduce"})

_WRITES = re.compile("Assign|Apply|Scatter|Inplace|LookupTable(Insert|Remove|Import)")
_CALLS = frozenset({"Case", "If", "StatefulPartitionedCall", "While"})


def ancestors(ends: Iterable[Any]) -> list[Any]:
    """These ops, and all that run before them."""
    pending, seen = list(ends), dict[Any, None]()
    while pending:
        if (op := pending.pop()) not in seen:
            seen[op] = None
            pending += [*(x.op for x in op.inputs), *op.control_inputs]
    return list(seen)


def may_write(op: Any) -> bool:
    """Whether it changes a variable or a table, or hands one to a function."""
    takes_state = any(x.dtype == tf.resource or x.dtype != x.dtype.base_dtype for x in op.inputs)
    return takes_state and (op.type in _CALLS or bool(_WRITES.search(op.type)))
