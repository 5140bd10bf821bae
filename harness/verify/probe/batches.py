"""Records the batches and other inputs of a script's updates, or swaps in the recorded ones."""

import collections
import threading
from typing import Any, Dict, List, Optional

import numpy as np

from . import arrays, pairing
from .notes import Notes

# An eager script may read a whole dataset between two updates, to evaluate or to count it.
_MAX_READS, _MAX_BYTES = 1000, 1 << 30
# What is left, as a share of the largest entry, when two float64 numbers cancel.
_ROUNDED_ZERO = 1e-12
# How many of a batch's class ids are compared one by one.
_MAX_IDS = 10000


def as_array(value: Any) -> Any:
    """Like `np.asarray`, which would drop the zero bytes that end a single record."""
    return np.asarray(value, object if isinstance(value, bytes) else None)


def _kind(item: Dict[str, Any]) -> Any:
    return item["dtype"], len(item["shape"])


def _exact_kind(item: Dict[str, Any]) -> Any:
    return item["dtype"], tuple(item["shape"])


class Batches:
    """Exchanges the inputs of one run for those of the recorded run.

    Args:
        notes: This run's notes, whose list "inputs" this class fills.
        recorded: The notes of the run to replay, or None if this run records.
    """

    def __init__(self, notes: Notes, recorded: Optional[Notes]) -> None:
        self._notes, self._recorded, self._lock = notes, recorded, threading.Lock()
        self._reads: Any = collections.Counter()
        self._bytes: Any = collections.Counter()
        reads = recorded.data["inputs"] if recorded else ()
        self._recorded_reads = {tuple(x["key"]): x["tensors"] for x in reads}

    def is_full(self, source: str) -> bool:
        """Returns whether a source has been read so often in this update that it is left alone."""
        key = len(self._notes.data["updates"]), source
        return bool(self._reads[key] >= _MAX_READS or self._bytes[key] > _MAX_BYTES)

    def exchange(self, source: str, names: List[str], values: List[Any]) -> List[Any]:
        """Returns the values that the script is to use in place of those it has just read.

        The script's own input still runs, so that it must work, and can be compared.

        Args:
            source: What was read, such as "feeds". The reads of one source during one update
                correspond, in their order, to those of the recorded run.
            names: A name for each value.
            values: The arrays that were read.
        """
        with self._lock:
            update, own = len(self._notes.data["updates"]), list(map(as_array, values))
            count, is_full = self._reads[update, source], self.is_full(source)
            self._reads[update, source] += 1
            if not own or is_full:
                return values
            self._bytes[update, source] += sum(x.nbytes for x in own)
            described = map(arrays.describe, _without_rounded_zeros(own))
            items = [{"name": name, **x} for name, x in zip(names, described)]
            self._notes.data["inputs"].append({"key": [update, source, count], "tensors": items})
            if self._recorded is None:
                for item, value in zip(items, own):
                    item["values"] = self._notes.save(value)
                return values
            theirs = self._recorded_reads.get((update, source, count), [])
            # Keras reads a batch or two before it trains, and each release does so differently.
            if not theirs and not update:
                return values
            return self._replace(items, own, theirs, self._recorded)

    def _replace(
        self, items: List[Any], own: List[Any], theirs: List[Any], recorded: Notes
    ) -> List[Any]:
        stored = [recorded.load(x["values"], x["dtype"] == "string") for x in theirs]
        pairs = pairing.pair(dict(enumerate(items)), dict(enumerate(theirs)), [_kind, _exact_kind])
        result = list(own)
        for index, (item, value) in enumerate(zip(items, own)):
            if index in pairs:
                other = stored[pairs[index]]
                item.update(_likeness(value, other), paired=theirs[pairs[index]]["name"])
                result[index] = other if item["dtype"] == "string" else other.astype(value.dtype)
            elif item.get("min", 0) != item.get("max", value.size) and not any(
                np.array_equal(value, x) for x in stored
            ):
                self._notes.add_once("unshared", f"the input {item['name']}")
        return result


def _without_rounded_zeros(values: List[Any]) -> List[Any]:
    """Returns the arrays of one read, less the entries of sparse tensors that are only rounding.

    SciPy drops an entry that cancels to 0, and keeps one that cancels to 1e-16. Which happens
    depends on its release, and would otherwise look like a batch of another shape.
    """
    result = list(values)
    for first in range(len(values) - 1):
        for i, j in ((first, first + 1), (first + 1, first)):
            indices, entries = result[i], result[j]
            is_sparse = indices.ndim == 2 and entries.shape == indices.shape[:1]
            if is_sparse and indices.dtype == np.int64 and entries.dtype.kind == "f":
                sizes = np.abs(entries).astype(np.float64)
                kept = ~((sizes > 0) & (sizes < _ROUNDED_ZERO * sizes.max(initial=0)))
                result[i], result[j] = indices[kept], entries[kept]
    return result


def _likeness(own: Any, recorded: Any) -> Dict[str, Any]:
    """Returns whether two batches are equal and, if only their shapes are, how alike they are."""
    if own.shape != recorded.shape:
        return {"is_equal": False}
    if own.dtype.kind in "OSUc" or np.array_equal(own, recorded):
        return {"is_equal": bool(np.array_equal(own.astype(recorded.dtype), recorded))}
    a, b = (np.ravel(x).astype(np.float64) for x in (own, recorded))
    with np.errstate(all="ignore"):
        return {
            "is_equal": False,
            "relabelled": _relabelled_share(own, recorded),
            "distance": float(np.linalg.norm(a - b) / np.linalg.norm(b)),
            "correlation": float(np.mean((a - a.mean()) * (b - b.mean())) / (a.std() * b.std())),
        }


def _relabelled_share(own: Any, recorded: Any) -> float:
    """Returns the share of class ids that differ, beyond what numbering the classes anew explains.

    It is 0 unless the batches hold integers or one-hot rows.
    """
    if own.dtype.kind == "f":
        is_one_hot = own.ndim > 1 and all(
            np.all((x == 0) | (x == 1)) and np.all(x.sum(-1) == 1) for x in (own, recorded)
        )
        if not is_one_hot:
            return 0.0
        own, recorded = own.argmax(-1), recorded.argmax(-1)
    pairs = collections.Counter(zip(*(np.ravel(x)[:_MAX_IDS].tolist() for x in (own, recorded))))
    most: Dict[Any, int] = {}
    for (_, theirs), count in pairs.items():
        most[theirs] = max(count, most.get(theirs, 0))
    return 1 - sum(most.values()) / sum(pairs.values())
