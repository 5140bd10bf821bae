"""Finds the first op whose output differs, by walking back from the variables that differ."""

import collections
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from harness.verify.job.history import History, Vector, length

Op = dict[str, Any]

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


def _outputs(history: History) -> dict[str, Vector]:
    """Returns the sketch of each traced op that has one, by the op's name."""
    trace = history.notes.data["trace"]
    sketches = history.notes.load(trace["sketches"])
    noted = (x for x in trace["ops"] if "sketch" in x)
    return {x["name"]: sketches[x["sketch"][0] : sum(x["sketch"])] for x in noted}


class _Reference:
    """The reference's trace, against which our ops are judged.

    Args:
        coarse: Two traced runs of the reference, nudged in opposite directions. Their mean stands
            for the reference, and their distance for its noise.
        ours: A traced run under harness.
    """

    def __init__(self, coarse: Sequence[History], ours: History) -> None:
        self.ops: list[Op] = coarse[0].notes.data["trace"]["ops"]
        self._named = {x["name"]: x for x in self.ops}
        up, down, self._own = map(_outputs, (*coarse, ours))
        self._expected, self._by_shape = {}, collections.defaultdict(list)
        for name, a in up.items():
            if name in down and (b := down[name]).shape == a.shape:
                allowed = max(_TIMES_NOISE * length(a - b), _FLOOR * length(a))
                self._expected[name] = (a + b) / 2, allowed
                self._by_shape[tuple(self._named[name]["shape"])].append(self._named[name])

    def _twin(self, op: Op) -> Op | None:
        """Returns the reference's op of the same name and type."""
        twin = self._named.get(op["name"])
        return twin if twin and _kind(twin) == _kind(op) else None

    def _matches(self, op: Op, others: Iterable[Op | None]) -> bool | None:
        """Returns whether one of `others` has our op's value, or None if none can be compared."""
        alike = (x for x in others if x and "sketch" in op and x.get("shape") == op["shape"])
        expected = [self._expected[x["name"]] for x in alike if x["name"] in self._expected]
        close = (length(self._own[op["name"]] - value) <= allowed for value, allowed in expected)
        return any(close) if expected else None

    def agrees(self, op: Op) -> bool | None:
        """Returns None if the op has no sketch, or the reference has no such op."""
        verdict = self._matches(op, [self._twin(op)])
        # Releases build some formulas from other ops, so any op with this value will do. That is
        # too likely a coincidence for a scalar.
        if "sketch" not in op or (verdict is not None and self._own[op["name"]].size == 1):
            return verdict
        return self._matches(op, self._by_shape[tuple(op["shape"])]) or verdict

    def wrong_input(self, op: Op, ops: Sequence[Op]) -> Op | None:
        """Returns an input of our op whose value the reference's op of that name does not get.

        Such an input may have no twin, or equal some other op of the reference, as a gradient does
        when its weight decay or its clipping is lost.
        """
        theirs = [self.ops[x] for x in twin["inputs"]] if (twin := self._twin(op)) else []
        if len(theirs) != len(op["inputs"]):
            return None
        for place, other in zip(op["inputs"], theirs, strict=True):
            # A release may swap the operands of a sum or a product.
            own: Op = ops[place]
            if self._matches(own, [other]) is False and not self._matches(own, theirs):
                return own
        return None

    def values(self, op: Op) -> tuple[float, float] | None:
        """Returns our value and the reference's, if the op gives one number, and that differs."""
        if self._matches(op, [self._twin(op)]) is not False or self._own[op["name"]].size != 1:
            return None
        return float(self._own[op["name"]][0]), float(self._expected[op["name"]][0][0])


def find(coarse: Sequence[History], ours: History, variables: Collection[int]) -> Parting | None:
    """Returns the earliest differing op from which the variables' updates follow.

    Args:
        coarse: Two traced runs of the reference, nudged in opposite directions.
        ours: A traced run under harness.
        variables: Our indices of the variables that differ.
    """
    traces = [x.notes.data["trace"] for x in (*coarse, ours)]
    if not all(traces) or len({x["update"] for x in traces}) > 1:
        return None
    reference, ops = _Reference(coarse, ours), traces[-1]["ops"]
    # The cause is then an op that is missing, and the later ones may just be numbered otherwise.
    unwritten = {ours.variables[x].get("paired") for x in set(variables) - _written(ops)}
    if unwritten & {coarse[0].variables[x].get("paired") for x in _written(reference.ops)} - {None}:
        return None
    writes = [place for place, op in enumerate(ops) if _written([op]) & set(variables)]
    # In `assign(weight - step)` the weight drowns a small error in the step, so look behind that.
    values = (x for place in writes if "Assign" in ops[place]["type"] for x in ops[place]["inputs"])
    terms = [x for place in values for x in ops[place]["inputs"]]
    differing = _differing(reference, ops, writes) or _differing(reference, ops, terms)
    if not (differing or writes):
        return None
    op = ops[min(differing or writes)]
    # Only ops outside loops have sketches, so this walk cannot go round in a circle.
    while earlier := reference.wrong_input(op, ops):
        op = earlier
    # A variable has no inputs and no sketch. It agrees, since this is the first update to differ.
    computed = (ops[x] for x in op["inputs"] if ops[x]["inputs"] or "sketch" in ops[x])
    is_exact = all(map(reference.agrees, computed))
    return Parting(op["name"], op["type"], op["line"], reference.values(op), is_exact)


def _differing(reference: _Reference, ops: Sequence[Op], starts: Sequence[int]) -> list[int]:
    """Returns the places of the ops that differ, walking back from `starts` until ops agree."""
    verdicts: dict[int, bool | None] = {}
    waiting = list(starts)
    while waiting:
        if (place := waiting.pop()) not in verdicts:
            verdicts[place] = reference.agrees(ops[place])
            waiting += [] if verdicts[place] else ops[place]["inputs"]
    return [place for place, verdict in verdicts.items() if verdict is False]


def _written(ops: Iterable[Op]) -> set[int]:
    return {index for op in ops for index in op.get("writes", ())}


def _kind(op: Op) -> str:
    return str(op["type"].translate(_VERSIONS))
