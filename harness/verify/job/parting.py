"""Finds the first op whose output differs, by walking back from the variables that differ."""

import collections
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from harness.verify.job.history import History, Vector, length

_TIMES_NOISE, _FLOOR = 3, 1e-4
# Ops that were given a second version, which computes the same.
_VERSIONS = str.maketrans("", "", "V234")


@dataclass(frozen=True)
class Parting:
    """The op at which the two sides part.

    Attributes:
        name: The op's name under harness.
        type: Its type.
        line: The place in the user's code that created it, as FILE:LINE, if that is known.
        values: Our value and the reference's, if the op gives one number.
        is_exact: Whether its inputs are known to agree. If not, the cause may lie before it.
    """

    name: str
    type: str
    line: str | None
    values: tuple[float, float] | None
    is_exact: bool


def _outputs(history: History) -> dict[str, tuple[dict[str, Any], Vector]]:
    """Returns each traced op that has a sketch, and that sketch, by the op's name."""
    trace = history.notes.data["trace"]
    sketches = history.notes.load(trace["sketches"])
    noted = (x for x in trace["ops"] if "sketch" in x)
    return {x["name"]: (x, sketches[x["sketch"][0] : sum(x["sketch"])]) for x in noted}


def find(coarse: Sequence[History], ours: History, variables: Collection[int]) -> Parting | None:
    """Returns the earliest differing op from which the variables' updates follow.

    Args:
        coarse: Two traced runs of the reference, nudged in opposite directions. Their mean stands
            for the reference, and their distance for its noise.
        ours: A traced run under harness.
        variables: Our indices of the variables that differ.
    """
    traces = [x.notes.data["trace"] for x in (*coarse, ours)]
    if not all(traces) or len({x["update"] for x in traces}) > 1:
        return None
    up, down, own = map(_outputs, (*coarse, ours))
    expected, by_shape = {}, collections.defaultdict(list)
    for name, (item, a) in up.items():
        if name in down and (b := down[name][1]).shape == a.shape:
            allowed = max(_TIMES_NOISE * length(a - b), _FLOOR * length(a))
            expected[name] = item, (a + b) / 2, allowed
            by_shape[tuple(item["shape"])].append(expected[name])

    def agrees(op: dict[str, Any]) -> bool | None:
        """Returns None if the op has no sketch, or the reference has no such op."""
        if op["name"] not in own:
            return None
        twin, value = expected.get(op["name"]), own[op["name"]][1]
        if twin and (twin[0]["shape"] != op["shape"] or _kind(twin[0]) != _kind(op)):
            twin = None
        # Releases build some formulas from other ops, so any op with this value will do. That is
        # too likely a coincidence for a scalar.
        others = [twin] if twin and value.size == 1 else by_shape[tuple(op["shape"])]
        if any(length(value - theirs) <= allowed for _, theirs, allowed in others):
            return True
        return False if twin else None

    ops = traces[-1]["ops"]
    writes = [place for place, op in enumerate(ops) if set(op.get("writes", ())) & set(variables)]
    verdicts: dict[int, bool | None] = {}
    waiting = list(writes)
    while waiting:
        if (place := waiting.pop()) not in verdicts:
            verdicts[place] = agrees(ops[place])
            waiting += [] if verdicts[place] else ops[place]["inputs"]
    differing = [place for place, verdict in verdicts.items() if verdict is False]
    if not (differing or writes):
        return None
    op = ops[min(differing or writes)]
    values = None
    if differing and own[op["name"]][1].size == 1:
        values = float(own[op["name"]][1][0]), float(expected[op["name"]][1][0])
    # A variable has no inputs and no sketch. It agrees, since this is the first update to differ.
    computed = (x for x in op["inputs"] if ops[x]["inputs"] or "sketch" in ops[x])
    is_exact = all(verdicts[x] for x in computed)
    return Parting(op["name"], op["type"], op["line"], values, is_exact)


def _kind(op: dict[str, Any]) -> str:
    return str(op["type"].translate(_VERSIONS))
