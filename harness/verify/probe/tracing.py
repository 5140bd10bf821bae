"""Notes the output of each op of one update, so that the first op that differs can be found."""

import os
import sys
import time
from typing import Any, Callable, Dict, List, Optional

import numpy as np

from . import arrays, graphs
from .draws import SCOPE
from .notes import Notes
from .variables import Store, Variable

SKETCH_SIZE = 61
# Each group of tensors takes one run of the graph. One of unknown size is taken to be large.
_GROUP_SIZE, _UNKNOWN_DIMENSION, _MAX_SECONDS = 128 << 20, 64, 120
_LIBRARIES = ("site-packages", "dist-packages")


def trace(
    notes: Notes,
    plan: graphs.Plan,
    run: Callable[[List[Any], Dict[Any, Any]], List[Any]],
    feeds: Dict[Any, Any],
    store: Store,
    variables: Dict[Any, Variable],
) -> None:
    """Adds the update's ops to the notes, with a sketch of each float output that can be fetched.

    It leaves the variables as they are, and leaves out the later ops if time runs out.
    """
    ops = graphs.in_order(plan.ops)
    places = {op: place for place, op in enumerate(ops)}
    items = [
        {
            "name": op.name,
            "type": op.type,
            "inputs": [places[x.op] for x in op.inputs if x.op in places and _is_real(x)],
            "line": _user_line(op),
        }
        for op in ops
    ]
    written = {op: _written(op, variables) for op in plan.writes}
    for op, targets in written.items():
        items[places[op]]["writes"] = [x.index for x in targets]
    # The whole backward pass often waits for the updates of the moving statistics.
    early = list({x for op in written if op not in plan.after_training for x in written[op]})
    before = [np.array(x) for x in store.read(early)]
    sketches, filled, deadline = [np.zeros(0)], 0, time.monotonic() + _MAX_SECONDS
    for group in _groups([op.outputs[0] for op in ops if _can_fetch(op, plan)]):
        if time.monotonic() > deadline:
            break
        try:
            values = run(group, feeds)
        except sys.modules["tensorflow"].errors.OpError:
            continue  # Some tensor lies in a branch that was not taken.
        finally:
            store.write(early, before)
        for tensor, value in zip(group, values):
            sketches.append(arrays.sketch(value, SKETCH_SIZE)[0])
            found = {"shape": list(np.shape(value)), "sketch": [filled, sketches[-1].size]}
            items[places[tensor.op]].update(found)
            filled += sketches[-1].size
    stored = notes.save(np.concatenate(sketches))
    notes.data["trace"] = {"update": len(notes.data["updates"]), "ops": items, "sketches": stored}


def _written(op: Any, variables: Dict[Any, Variable]) -> List[Variable]:
    """Returns the variables that an op changes. An optimizer's kernel also changes its slots."""
    targets = (x for x in op.inputs if x.dtype.name == "resource" or x.dtype.name.endswith("_ref"))
    return [variables[x] for x in map(graphs.variable_of, targets) if x in variables]


def _is_real(tensor: Any) -> bool:
    """Returns whether a tensor can carry a rounding error, or a fault that looks like one."""
    return bool(tensor.dtype.base_dtype.is_floating or tensor.dtype.name in ("resource", "variant"))


def _can_fetch(op: Any, plan: graphs.Plan) -> bool:
    if (
        not op.outputs
        or not op.outputs[0].dtype.base_dtype.is_floating
        or op in plan.after_training
    ):
        return False
    is_branch = graphs.is_in_control_flow(op) or op.type.endswith(("Switch", "NextIteration"))
    is_random = "Random" in op.type or "TruncatedNormal" in op.type
    is_variable = op.type in graphs.VARIABLES or graphs.is_write(op)
    return not (is_branch or is_random or is_variable or SCOPE in op.name)


def _groups(tensors: List[Any]) -> List[List[Any]]:
    groups: List[List[Any]] = [[]]
    filled = 0
    for tensor in tensors:
        shape = [None] * 3 if tensor.shape.ndims is None else tensor.shape.as_list()
        size = int(np.prod([_UNKNOWN_DIMENSION if x is None else x for x in shape], dtype=float))
        # The gradient of a branch is not marked as one, so it may spoil its group.
        is_doubtful = "cond" in tensor.name
        was_doubtful = bool(groups[-1]) and "cond" in groups[-1][-1].name
        if filled + size > _GROUP_SIZE or is_doubtful != was_doubtful:
            groups.append([])
            filled = 0
        groups[-1].append(tensor)
        filled += size
    return groups


def _user_line(op: Any) -> Optional[str]:
    """Returns the innermost line of the user's own code that led to an op, as FILE:LINE."""
    ours = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    # harness is a library too, also where it runs from a checkout.
    harness = [x + os.sep for x in getattr(sys.modules.get("harness"), "__path__", ())]
    libraries = (ours, os.path.dirname(os.__file__), "<", *harness)
    for frame in reversed(list(op.traceback)):
        path, line = frame[0], frame[1]
        if not (any(x in path for x in _LIBRARIES) or path.startswith(libraries)):
            return f"{min(os.path.relpath(path), os.path.abspath(path), key=len)}:{line}"
    return None
