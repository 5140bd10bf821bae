"""Compares the values with which each side's variables would have started, had none been loaded."""

import collections
import math
from collections.abc import Iterator
from typing import Any

from harness.verify.job.history import History, Runs, length, size_of

_MOMENTS = ("min", "max", "mean", "std")
# Two draws from one distribution differ by this many standard errors once in 10**10 times, and a
# few times in a million if they have only _MIN_DRAWS values.
_STANDARD_ERRORS, _MIN_DRAWS = 6.5, 16
_ROUNDING = 1e-4
# The run that measures noise scales its draws by 0.999.
_ROUNDING_OF_DRAWS = 2e-3


def differences(runs: Runs) -> dict[int, str]:
    """Returns how each variable's first values differ, if they do, by its reference index."""
    found = {}
    for index, own in runs.ours.index_of.items():
        theirs, ours = runs.reference.variables[index], runs.ours.variables[own]
        if theirs.get("is_restored"):
            if not ours.get("is_restored"):
                found[index] = "is not restored in a later session, as it is on the reference"
        elif "mean" in theirs and index in runs.noise.index_of:
            again = runs.noise.variables[runs.noise.index_of[index]]
            if text := _values_differ(theirs, again, ours) or _start_differs(runs, index):
                found[index] = text
    return {**dict(_repeated_draws(runs.reference, runs.ours)), **found}


def _values_differ(theirs: dict[str, Any], again: dict[str, Any], ours: dict[str, Any]) -> str:
    """Returns how our first values differ from the reference's, which drew `theirs` and `again`."""
    if not all(math.isfinite(theirs[x]) for x in _MOMENTS):
        return ""
    # Integers that are drawn with a seed repeat on one release, and not on another.
    may_be_drawn = "float" not in theirs["dtype"] and theirs["std"]
    if all(theirs[x] == again[x] for x in _MOMENTS) and not may_be_drawn:
        scale = max(abs(theirs["min"]), abs(theirs["max"]))
        is_same = all(abs(ours[x] - theirs[x]) <= _ROUNDING * scale for x in _MOMENTS)
        prints = {theirs["fingerprint"], ours["fingerprint"]}
        is_repeatable = theirs["fingerprint"] == again["fingerprint"]
        if is_same and is_repeatable and all(prints) and len(prints) > 1:
            return "starts with the reference's values in another order, as if transposed"
    else:
        is_same = _may_be_one_distribution(theirs, again, ours)
    return "" if is_same else f"starts {_spread(ours)}, and on the reference {_spread(theirs)}"


def _may_be_one_distribution(theirs: Any, again: Any, ours: Any) -> bool:
    size = size_of(theirs)
    if not all(math.isfinite(ours[x]) for x in _MOMENTS):
        return False
    if all(map(_has_two_values, (theirs, again, ours))) and size >= _MIN_DRAWS:
        return _may_be_one_mask(theirs, again, ours)
    if not all(x["std"] for x in (theirs, again, ours)):
        # A draw that gives one value, such as a random scale, has no spread to compare. A small
        # mask has only one of its two values by chance.
        is_chance = bool(theirs["std"]) != bool(again["std"]) or all(
            _has_two_values(x) and _is_at_an_end(ours["mean"], x["min"], x["max"])
            for x in (theirs, again)
        )
        return is_chance or theirs["std"] == ours["std"] or "float" not in theirs["dtype"]
    if size < _MIN_DRAWS:
        return True

    def is_close(name: str, measure: Any, variance: float, floor: float) -> bool:
        a, b, c = (measure(x[name]) for x in (theirs, again, ours))
        # The values of one variable need not be independent, which the second draw would show.
        return bool(
            abs(c - a) <= max(_STANDARD_ERRORS * (variance / size) ** 0.5, 4 * abs(b - a), floor)
        )

    kurtosis = max(x["kurtosis"] for x in (theirs, again, ours))
    # A small sample may lack its tails by chance.
    tails = [x["kurtosis"] + 10 / math.sqrt(size) for x in (theirs, ours)]
    # A kurtosis varies far less if the tails are light. This fits a uniform and a normal, and lies
    # above a truncated normal.
    variance_of_kurtosis = sum(24 * (x / 3) ** 6 for x in tails)
    return (
        is_close("mean", float, theirs["std"] ** 2 + ours["std"] ** 2, 0.02 * theirs["std"])
        and is_close("std", lambda x: math.log(x or 1), (max(tails) - 1) / 2, 0.02)
        # This tells a uniform from a normal, and either from a truncated normal.
        and (kurtosis > 4 or is_close("kurtosis", float, variance_of_kurtosis, 0.1))
    )


def _has_two_values(item: dict[str, Any]) -> bool:
    """Returns whether all values lie at the ends of their range, as the variance then shows."""
    largest = (item["max"] - item["mean"]) * (item["mean"] - item["min"])
    return bool(item["std"] ** 2 >= (1 - _ROUNDING) * largest)


def _is_at_an_end(value: float, low: float, high: float) -> bool:
    return min(abs(value - low), abs(value - high)) <= _ROUNDING_OF_DRAWS * (high - low)


def _may_be_one_mask(*items: Any) -> bool:
    """Compares random masks by their count of high values, of which a sparse one may have none."""
    theirs, again, ours = items
    low, high = min(theirs["min"], again["min"]), max(theirs["max"], again["max"])
    if not (theirs["std"] or again["std"]):
        # One random number, such as a scale, fills the whole variable.
        return not ours["std"]
    if not all(_is_at_an_end(ours[x], low, high) for x in ("min", "max")):
        return False
    # On this scale, a share of `size` independent draws has a variance of `1 / size`.
    a, b, c = (
        2 * math.asin(math.sqrt(min(max((x["mean"] - low) / (high - low), 0), 1))) for x in items
    )
    return abs(c - a) <= max(_STANDARD_ERRORS * (2 / size_of(theirs)) ** 0.5, 4 * abs(b - a), 0.02)


def _spread(item: dict[str, Any]) -> str:
    if item["min"] == item["max"]:
        return f"at {item['min']:.6g}"
    moments = f"mean {item['mean']:.3g} and standard deviation {item['std']:.3g}"
    return f"from {item['min']:.3g} to {item['max']:.3g}, with {moments}"


def _start_differs(runs: Runs, index: int) -> str:
    """Returns a phrase if the script has set a variable to other values since it was loaded."""
    theirs = runs.reference.start(index)
    again, ours = (x.start(x.index_of[index]) for x in (runs.noise, runs.ours))
    if length(again - theirs) or length(ours - theirs) <= _ROUNDING * length(theirs):
        return ""
    return "has other values than on the reference when training begins, as after a failed restore"


def _repeated_draws(reference: History, ours: History) -> Iterator[tuple[int, str]]:
    """Yields the variables that repeat another's draw on one side only."""
    prints = {
        index: (reference.variables[index]["fingerprint"], ours.variables[own]["fingerprint"])
        for index, own in sorted(ours.index_of.items())
    }
    phrases = (
        "has a draw of its own, but on the reference repeats that of",
        "repeats the draw of",
    )
    for side, phrase in enumerate(phrases):
        groups = collections.defaultdict(list)
        for index, both in prints.items():
            if all(both):
                groups[both[side]].append(index)
        for first, *rest in groups.values():
            for index in rest:
                if prints[index][1 - side] != prints[first][1 - side]:
                    yield index, f"{phrase} {reference.variables[first]['name']}"
