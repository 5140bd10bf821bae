"""Counts a script's updates, notes each one, and ends the script after the last."""

import os
import sys
import time
from typing import Any, List, Optional

import numpy as np

from . import isolation
from .batches import Batches
from .notes import Notes, Settings
from .variables import Store, Variable, Variables

# With gradient accumulation, or a rate that starts at 0, most runs of the train op change no
# weight. The recording then goes on, for at most this many times the updates that were asked for.
_PATIENCE, _CHANGES_NEEDED = 12, 2


class Watcher:
    """Follows one run of a script. The hooks for sessions and for eager code both report to it.

    Attributes:
        settings: What this run does.
        notes: What it has seen so far.
        variables: Aligns the variables.
        batches: Aligns the inputs.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings, self.notes = settings, Notes(settings.directory)
        self._recorded = Notes.read(settings.replayed) if settings.replayed else None
        self.variables = Variables(settings, self.notes, self._recorded)
        self.batches = Batches(self.notes, self._recorded)
        self._process, self._changes, self._began = os.getpid(), 0, 0.0
        self._weights: Optional[bytes] = None

    @property
    def update(self) -> int:
        """The number of the latest update that has begun, counted from 1. It is 0 before any."""
        return len(self.notes.data["updates"])

    @property
    def is_watching(self) -> bool:
        """Whether this is the script's own process, and not one that it has forked."""
        return os.getpid() == self._process

    def begin_update(self, store: Store, variables: List[Variable]) -> None:
        """Prepares an update of these variables, which must all have been adopted."""
        self.notes.data["updates"].append({})
        if self._recorded and self.update > len(self._recorded.data["updates"]):
            self.stop()
        self.variables.nudge(store, variables)
        self._began = time.perf_counter()

    def end_update(
        self,
        store: Store,
        variables: List[Variable],
        losses: List[Any],
        seconds: Optional[float] = None,
    ) -> None:
        """Notes the result of the update, and exits if it was the last to compare.

        `seconds` is how long it took. The default is the time since it began.
        """
        seconds = time.perf_counter() - self._began if seconds is None else seconds
        snapshot = self.variables.snapshot(store, variables)
        totals = [float(np.sum(x, dtype=np.float64)) for x in losses]
        self.notes.data["updates"][-1].update(snapshot, losses=totals, seconds=seconds)
        self._count_change(snapshot, variables)
        if self._has_enough():
            self.stop()
        self.write()

    def _count_change(self, snapshot: Any, variables: List[Variable]) -> None:
        sizes = [size for _, size, _ in snapshot["variables"]]
        is_trained = np.repeat([x.has_gradient for x in variables], sizes).astype(bool)
        weights = self.notes.load(snapshot["sketches"])[is_trained].tobytes()
        self._changes += self._weights not in (None, weights)
        self._weights = weights

    def _has_enough(self) -> bool:
        if self._recorded is not None:
            recorded = self._recorded.data
            return bool(recorded["is_stopped"]) and self.update == len(recorded["updates"])
        wanted = self.settings.updates
        has_trained = self._changes >= min(_CHANGES_NEEDED, wanted - 1)
        return self.update >= (wanted if has_trained else _PATIENCE * wanted)

    def write(self) -> None:
        """Writes the notes so far."""
        for remark in isolation.notes():
            self.notes.add_once("remarks", remark)
        self.notes.write()

    def stop(self) -> None:
        """Ends the process at once, since a script may catch any exception, and go on training."""
        self.notes.data["is_stopped"] = True
        self.write()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)
