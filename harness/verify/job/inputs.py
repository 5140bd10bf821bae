"""Compares the batches that each side's own input gave, before the replay replaced them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from harness.verify.job.history import Runs, size_of

Items = list[dict[str, Any]]

# A few batches say little, so only a difference that is both large and beyond chance counts.
_STANDARD_ERRORS, _MIN_SHIFT, _MIN_RATIO, _MIN_VALUES = 8, 0.5, 1.5, 32
# A size or a bound that varies stays the same in this many batches, on both sides and at two
# different values, at most once in 2,000 times.
_MIN_BATCHES = 6
# Releases of SciPy or Pillow change fewer ids than this share, and values by less than this one.
_MIN_RELABELLED, _MIN_DISTANCE = 0.2, 1e-3


@dataclass
class Input:
    """One input of the model, with the description of each batch of it on each side.

    Attributes:
        name: Its name on the reference.
        theirs: The reference's batches.
        ours: The corresponding batches under harness.
        must_be_equal: Whether it is fed, is the same in each run of the reference, and belongs to
            examples that another input shows to be the same on both sides.
    """

    name: str
    theirs: Items = field(default_factory=list)
    ours: Items = field(default_factory=list)
    must_be_equal: bool = False

    def difference(self) -> str:
        """Returns how our batches differ from the reference's, or "" if chance may explain it."""
        return (
            self._shapes_differ()
            or self._values_differ()
            or self._labels_differ()
            or self._bounds_differ()
            or self._ranges_differ()
        )

    def _shapes_differ(self) -> str:
        theirs, ours = shape_of(self.theirs), shape_of(self.ours)
        # A length that varies may be the same in a few batches by chance, but not in many.
        pairs = zip(theirs, ours, strict=True)
        if len(self.ours) >= _MIN_BATCHES and any(a != b and None not in (a, b) for a, b in pairs):
            return f"has the shape {ours}, and on the reference {theirs}"
        return ""

    def _values_differ(self) -> str:
        """Notices the same examples at another scale, which needs no large difference."""
        # A batch with one value, as a sparse mask can be, has no correlation.
        pairs = [(a, b) for a, b in zip(self.theirs, self.ours, strict=True) if a.get("std")]
        if len(pairs) < 2 or not all(
            x.get("correlation", 0) > 0.9999 and x["distance"] > _MIN_DISTANCE and size_of(x) >= 8
            for _, x in pairs
        ):
            return ""
        # Two runs of consecutive positions or times correlate too, but at a new offset each time.
        scale = np.mean([b["std"] / a["std"] for a, b in pairs])
        offsets = [b["mean"] - scale * a["mean"] for a, b in pairs]
        if np.ptp(offsets) > 0.02 * max(x["std"] for _, x in pairs):
            return ""
        return f"has the same examples, but scaled or shifted: {self._both_ranges()}"

    def _labels_differ(self) -> str:
        """Notices labels that have come apart from their examples, which no range shows."""
        share = np.mean([x.get("relabelled", 0) for x in self.ours])
        if self.must_be_equal and share > _MIN_RELABELLED:
            return "has other labels for the same examples, as when they are out of step"
        return ""

    def _bounds_differ(self) -> str:
        """Notices a small change of scale in other examples, if each batch spans the range."""
        if len(self.ours) < _MIN_BATCHES or not all(x.get("std") for x in self.theirs + self.ours):
            return ""
        moved, width = 0, self.theirs[0]["max"] - self.theirs[0]["min"]
        for end in ("min", "max"):
            theirs, ours = ({x[end] for x in items} for items in (self.theirs, self.ours))
            if len(theirs) == len(ours) == 1:
                moved += abs(theirs.pop() - ours.pop()) > _MIN_DISTANCE * width
        # One side may lack a rare class or length by chance, but hardly at both ends.
        is_whole = all(x[end] % 1 == 0 for x in self.theirs + self.ours for end in ("min", "max"))
        return f"has another range: {self._both_ranges()}" if moved > is_whole else ""

    def _ranges_differ(self) -> str:
        sides = [[x for x in items if "mean" in x] for items in (self.theirs, self.ours)]
        if any(sum(map(size_of, items)) < _MIN_VALUES for items in sides):
            return ""
        theirs, ours = (np.array([[x["mean"], x["std"]] for x in items]) for items in sides)
        if not np.isfinite(theirs).all():
            return ""
        if not np.isfinite(ours).all():
            return "has values that are not finite, and on the reference none"
        # Examples are the independent draws. The values of one example, as in an image, are not.
        count = min(sum((x["shape"] or [1])[0] for x in items) for items in sides)
        spreads = [
            math.hypot(x[:, 0].std(), np.sqrt(np.mean(x[:, 1] ** 2))) for x in (theirs, ours)
        ]
        errors = np.sqrt(theirs.var(0) / len(theirs) + ours.var(0) / len(ours))
        if min(len(theirs), len(ours)) < _MIN_BATCHES:
            # So few batches do not show how far their means scatter, as those of a time series do.
            errors += math.inf, max(spreads) / math.sqrt(count)
        shifts = np.abs(theirs.mean(0) - ours.mean(0))
        is_beyond_chance = shifts > _STANDARD_ERRORS * errors
        is_shifted = is_beyond_chance[0] and shifts[0] > _MIN_SHIFT * max(spreads)
        is_scaled = is_beyond_chance[1] and max(spreads) > _MIN_RATIO * min(spreads)
        return f"has another range: {self._both_ranges()}" if is_shifted or is_scaled else ""

    def _both_ranges(self) -> str:
        return f"{range_of(self.ours)}, and on the reference {range_of(self.theirs)}"


def shape_of(items: Items) -> list[int | None]:
    """Returns the shape of an input's batches, with None for a dimension that varies."""
    sizes = zip(*(x["shape"] for x in items), strict=False)
    return [x[0] if len(set(x)) == 1 else None for x in sizes]


def range_of(items: Items) -> str:
    """Returns the range and the mean of an input's batches as text, or "" if it holds strings."""
    if not (numbers := [x for x in items if "mean" in x]):
        return ""
    low, high = min(x["min"] for x in numbers), max(x["max"] for x in numbers)
    return f"{low:.4g} to {high:.4g} with mean {np.mean([x['mean'] for x in numbers]):.4g}"


def paired(runs: Runs) -> list[Input]:
    """Returns the inputs that were replayed, by their names on the reference."""
    recorded = {tuple(x["key"]): x["tensors"] for x in runs.reference.notes.data["inputs"]}
    found: dict[tuple[Any, ...], Input] = {}
    for read in runs.ours.notes.data["inputs"]:
        theirs = {x["name"]: x for x in recorded.get(tuple(read["key"]), ())}
        for item in read["tensors"]:
            if name := item.get("paired"):
                key = read["key"][1], name, len(item["shape"])
                entry = found.setdefault(key, Input(name))
                entry.theirs.append(theirs[name])
                entry.ours.append(item)
    # TensorFlow's own seeded draws differ between releases, so only fed inputs can be held to this.
    fed = [entry for key, entry in found.items() if key[0] == "feeds"]
    if any(map(_shows_the_same_examples, fed)):
        again = (x for read in runs.noise.notes.data["inputs"] for x in read["tensors"])
        varying = {x.get("paired") for x in again if not x.get("is_equal")}
        for entry in fed:
            entry.must_be_equal = entry.name not in varying
    return list(found.values())


def _shows_the_same_examples(entry: Input) -> bool:
    """Returns whether an input changes from batch to batch, and is the same on both sides."""
    changes = len({x.get("mean") for x in entry.ours}) > 1
    return changes and all(x["is_equal"] for x in entry.ours)


def kinds_differ(runs: Runs) -> Iterator[str]:
    """Yields a sentence for each input that could not be replayed, as it has another type or rank.

    An input that only one side has, as Keras's sample weights can be, is no such case.
    """
    theirs: dict[Any, Items] = {}
    ours: dict[Any, Items] = {}
    for history, reads in ((runs.reference, theirs), (runs.ours, ours)):
        for read in history.notes.data["inputs"]:
            # The source of an eager read also lists its types.
            update, source, count = read["key"]
            reads[update, source.split()[0], count] = read["tensors"]
    seen = set()
    for key in filter(theirs.__contains__, ours):
        if key[0] and len(theirs[key]) == len(ours[key]):
            for a, b in zip(theirs[key], ours[key], strict=True):
                kinds = [f"{x['dtype']} of rank {len(x['shape'])}" for x in (b, a)]
                is_new = a["name"] == b["name"] and a["name"] not in seen
                if is_new and "paired" not in b and kinds[0] != kinds[1]:
                    seen.add(a["name"])
                    yield f"The input {a['name']} is {kinds[0]}, and on the reference {kinds[1]}."
