"""Reads the notes of one run as the history of its losses and variables."""

import collections
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.verify.probe.notes import Notes

Vector = Any


class History:
    """What one run did. Updates are counted from 1, and variables go by their index in this run.

    Args:
        notes: The notes of the run.
        repeated: The notes of a later run of the same side, from moved weights. They give the
            starts, the losses and the changes. `notes` still describes the variables and inputs.

    Attributes:
        notes: The run's own notes.
        variables: The description of each variable, with its name and first values.
        labels: Each variable's name, numbered if an earlier one has it too, as in a second session.
        updates: The number of updates that the run completed.
        index_of: This run's index of each variable of the reference, where it has been paired.
    """

    def __init__(self, notes: Notes, repeated: Notes | None = None) -> None:
        self.notes, self._trained = notes, repeated or notes
        self.variables: list[dict[str, Any]] = notes.data["variables"]
        self.labels: list[str] = []
        counts = collections.Counter[str]()
        for name in (x["name"] for x in self.variables):
            counts[name] += 1
            self.labels.append(f"{name} #{counts[name]}" if counts[name] > 1 else name)
        self._updates = [x for x in self._trained.data["updates"] if x]
        self.updates = len(self._updates)
        self.index_of = {x["paired"]: i for i, x in enumerate(self.variables) if "paired" in x}
        self._load = functools.cache(self._trained.load)
        self._snapshot = functools.cache(self._read_snapshot)

    def losses(self, update: int) -> list[float]:
        """Returns the losses whose gradients an update computed."""
        return list(self._updates[update - 1]["losses"])

    def seconds(self) -> float:
        """Returns the median time of an update. The first, which sets up, counts only if alone."""
        return float(np.median([x["seconds"] for x in self._updates[1:] or self._updates]))

    def start(self, index: int) -> Vector:
        """Returns the sketch of a variable before its first update."""
        number, first, size = self._trained.data["variables"][index]["start"]
        return self._load(number)[first : first + size]

    def change(self, index: int, update: int) -> Vector:
        """Returns the sketch of a variable's change from its start to the end of an update.

        It is None if the variable did not exist in that update, or has changed its size.
        """
        found, start = self._snapshot(update).get(index), self.start(index)
        return found[0] - start if found and found[0].shape == start.shape else None

    def not_finite(self, index: int, update: int) -> int:
        """Returns how many of a variable's values are NaN or infinite after an update."""
        return self._snapshot(update).get(index, (None, 0))[1]

    def _read_snapshot(self, update: int) -> dict[int, tuple[Vector, int]]:
        noted, first, found = self._updates[update - 1], 0, {}
        for index, size, not_finite in noted["variables"]:
            found[index] = self._load(noted["sketches"])[first : first + size], not_finite
            first += size
        return found


@dataclass(frozen=True)
class Runs:
    """The runs of one comparison.

    Attributes:
        reference: The script on the old TensorFlow.
        noise: The same, with each weight changed in its last bit before each update.
        coarse: The same with larger changes. These runs are made only to confirm a difference.
        ours: The script under harness.
    """

    reference: History
    noise: History
    coarse: Sequence[History]
    ours: History

    @property
    def updates(self) -> int:
        """The number of updates that all runs completed."""
        return min(x.updates for x in (self.reference, self.noise, *self.coarse, self.ours))


def size_of(item: dict[str, Any]) -> int:
    """Returns the number of values of a described variable or input."""
    return int(math.prod(item["shape"]))


def length(vector: Vector) -> float:
    """Returns the Euclidean norm of a vector."""
    return float(np.linalg.norm(vector))
