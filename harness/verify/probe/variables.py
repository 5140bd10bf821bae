"""Gives a script's variables their recorded first values, and notes how each one changes."""

from typing import Any, Dict, Iterator, List, Optional, Tuple

import numpy as np

from . import arrays, pairing
from .notes import Notes, Settings

# Variables are read in groups of about this many values, so that a large model is never in
# memory twice.
_GROUP_SIZE = 32 << 20
# Keras's metrics count right answers, which one rounding error can change by a whole example.
_METRICS = ("total", "count", "accumulator", "total_confusion_matrix")
_METRIC_ENDS = ("_positives", "_negatives")
# A cast to 16 bits would round a nudge away. At these multiples, one weight in 8 keeps it.
_NUDGE_SCALES = {"float16": 1 << 10, "bfloat16": 1 << 13}
_MIXED_REMARK = (
    "The script computes in {}, so the noise is that of those 16 bits. A run in float32 would show "
    "smaller faults."
)


class Variable:
    """One of the script's variables.

    Args:
        name: Its name, without ":0".
        size: Its number of values, or 0 if that is not known before it is read.
        is_trainable: Its `trainable` attribute. Stand-alone Keras sets that on all variables.
        handle: Whatever its `Store` needs to read and write it.
    """

    def __init__(self, name: str, size: int, is_trainable: bool, handle: Any) -> None:
        self.name, self.size, self.is_trainable, self.handle = name, size, is_trainable, handle
        self.has_gradient = False
        # Its place in the notes, and the sketch of all the nudges that it has had.
        self.index = -1
        self.nudges: Any = 0


class Store:
    """Reads and writes variables: those of one session, or the eager ones."""

    def read(self, variables: List[Variable]) -> List[Any]:
        """Returns the variables' values."""
        raise NotImplementedError

    def write(self, variables: List[Variable], values: List[Any]) -> None:
        """Assigns the values to the variables."""
        raise NotImplementedError


def is_compared(name: str, dtype: Any, is_weight: bool) -> bool:
    """Returns whether a variable holds real numbers, and is not the state of a metric."""
    stem = pairing.stem(name)
    is_metric = not is_weight and (stem in _METRICS or stem.endswith(_METRIC_ENDS))
    return bool(dtype.is_floating or dtype.is_integer or dtype.is_bool) and not is_metric


def _exact_kind(item: Dict[str, Any]) -> Any:
    return tuple(item["shape"]), item["dtype"], pairing.stem(item["name"])


def _eager_kind(item: Dict[str, Any]) -> Any:
    # Later optimizers name a slot after its weight, as in "m/dense/kernel".
    return _exact_kind(item), item["is_weight"]


def _loose_kind(item: Dict[str, Any]) -> Any:
    # Slots all start as zeros, so under other names nothing yet tells them apart.
    is_distinct = item["is_weight"] or item.get("min") != item.get("max")
    return (tuple(item["shape"]), item["dtype"]) if is_distinct else None


class Variables:
    """Aligns and observes the variables of one run.

    Args:
        settings: What this run does.
        notes: Its notes, whose list "variables" this class fills.
        recorded: The notes of the run to replay, or None if this run records.
    """

    def __init__(self, settings: Settings, notes: Notes, recorded: Optional[Notes]) -> None:
        self._settings, self._notes, self._recorded = settings, notes, recorded
        self._described: List[Dict[str, Any]] = notes.data["variables"]
        self._latest: Dict[str, Any] = {}
        # An eager variable may start as a copy of another, whose own draw was already replaced.
        self._replaced_draws: Dict[int, int] = {}
        self._unpaired = dict(enumerate(recorded.data["variables"] if recorded else ()))

    def adopt(self, store: Store, variables: List[Variable], is_complete: bool) -> None:
        """Describes the first values of new variables, and stores or else replaces those values.

        `is_complete` says whether these are all the variables that the coming update adds.
        """
        update = len(self._notes.data["updates"])
        for group, values in _groups(store, variables):
            for variable, value in zip(group, values):
                item = {"name": variable.name, "update": update, **arrays.describe(value)}
                # An eager variable is adopted before anything has taken its gradient.
                item["is_weight"] = variable.has_gradient if is_complete else variable.is_trainable
                fingerprint = arrays.draw_fingerprint(value)
                item["fingerprint"] = self._replaced_draws.get(fingerprint, fingerprint)
                # An Estimator opens a new session for each call of `train`, and restores into it.
                if is_complete and variable.name in self._latest:
                    latest = self._latest[variable.name]
                    item["is_restored"] = bool(np.array_equal(arrays.sketch(value)[0], latest))
                    item["fingerprint"] = 0
                if self._recorded is None and item.get("min") != item.get("max"):
                    item["values"] = self._notes.save(value)
                variable.index = len(self._described)
                self._described.append(item)
        if self._recorded is not None:
            self._pair(variables, update, is_complete)
            self._load(store, variables, self._recorded)
        self.note_start(store, variables)

    def _pair(self, variables: List[Variable], update: int, is_complete: bool) -> None:
        own = {x.index: self._described[x.index] for x in variables}
        # A later session has variables of the same names, which wait for their own turn.
        due = {k: x for k, x in self._unpaired.items() if x["update"] <= update or not is_complete}
        kinds = [_exact_kind if is_complete else _eager_kind, _loose_kind]
        for index, theirs in pairing.pair(own, due, kinds, is_complete).items():
            own[index]["paired"] = theirs
            del self._unpaired[theirs]

    def _load(self, store: Store, variables: List[Variable], recorded: Notes) -> None:
        """Assigns the recorded first values to those variables that may have drawn other ones."""
        sources = {}
        for variable in variables:
            own = self._described[variable.index]
            if "paired" in own:
                theirs = recorded.data["variables"][own["paired"]]
                # A scalar that is not trained is a setting, such as the rate, and must stay ours.
                is_loaded = own["shape"] or own["is_weight"]
                is_equal = all(own.get(x) == theirs.get("min") for x in ("min", "max"))
                if is_loaded and ("values" in theirs or not is_equal):
                    sources[variable] = theirs
                    if theirs["fingerprint"] and own["fingerprint"]:
                        self._replaced_draws.setdefault(theirs["fingerprint"], own["fingerprint"])

        def first_value(item: Dict[str, Any]) -> Any:
            if "values" not in item:
                return np.full(item["shape"], item["min"])
            value, offset = recorded.load(item["values"]), self._settings.offset
            is_moved = offset and item["is_trained"] and item["dtype"] == "float32"
            return arrays.nudged(value, offset, item["values"]) if is_moved else value

        for group in _split(list(sources)):
            store.write(group, [first_value(sources[x]) for x in group])

    def note_start(self, store: Store, variables: List[Variable]) -> None:
        """Notes the values from which the variables' changes are measured."""
        start, first = self.snapshot(store, variables), 0
        for index, size, _ in start["variables"]:
            self._described[index]["start"] = [start["sketches"], first, size]
            first += size

    def note_cast(self, dtype: str) -> None:
        """Notes that the script casts float32 to this type, which may call for larger nudges."""
        if dtype in _NUDGE_SCALES and self._recorded is None:
            self._notes.data["nudge_scale"] = _NUDGE_SCALES[dtype]
            self._notes.add_once("remarks", _MIXED_REMARK.format(dtype))

    def nudge(self, store: Store, variables: List[Variable]) -> None:
        """Changes the weights in their last bits, if this run measures the noise.

        The nudges are left out of later snapshots, so that those show only their consequences.
        """
        if not self._settings.nudge or self._recorded is None:
            return
        update, scale = len(self._notes.data["updates"]), self._recorded.data.get("nudge_scale", 1)
        for group, values in _groups(store, list(filter(self._is_weight, variables))):
            for position, (variable, value) in enumerate(zip(group, values)):
                key = 1 + variable.index + 1009 * update + 101 * abs(self._settings.nudge)
                units = self._settings.nudge * (scale if value.dtype == np.float32 else 1)
                values[position] = arrays.nudged(value, units, key)
                variable.nudges += arrays.sketch(values[position] - value)[0]
            store.write(group, values)

    def _is_weight(self, variable: Variable) -> bool:
        item = self._described[variable.index]
        is_drawn = variable.is_trainable and item.get("min") != item.get("max")
        return "float" in item["dtype"] and (variable.has_gradient or is_drawn)

    def snapshot(self, store: Store, variables: List[Variable]) -> Dict[str, Any]:
        """Stores the variables' sketches end to end, and returns where to find each.

        The result's "variables" has each one's index, the size of its sketch, and the count of its
        values that are not finite.
        """
        sketches, listed = [np.zeros(0)], []
        for group, values in _groups(store, variables):
            for variable, value in zip(group, values):
                sketch, not_finite = arrays.sketch(value)
                self._latest[variable.name] = sketch
                sketches.append(sketch - variable.nudges)
                listed.append([variable.index, sketch.size, not_finite])
                self._described[variable.index]["is_trained"] = variable.has_gradient
        return {"sketches": self._notes.save(np.concatenate(sketches)), "variables": listed}


def _split(variables: List[Variable]) -> Iterator[List[Variable]]:
    group: List[Variable] = []
    size = 0
    for variable in variables:
        if group and size + variable.size > _GROUP_SIZE:
            yield group
            group, size = [], 0
        group.append(variable)
        size += variable.size
    if group:
        yield group


def _groups(store: Store, variables: List[Variable]) -> Iterator[Tuple[List[Variable], List[Any]]]:
    for group in _split(variables):
        yield group, [np.asarray(x) for x in store.read(group)]
