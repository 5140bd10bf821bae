"""Reads and writes `labels.txt`, the class names that accompany data, checkpoints and exports."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from harness.storage import files, placeholders

NAME = "labels.txt"
TOP_KEYS = ("top_classes", "top_scores")
MAX_BYTES = 64 << 20


def read(path: str | Path, flag: str = "--labels_file") -> list[str]:
    """Returns the class names in a file with one per line, starting with class 0.

    Blank lines are skipped. `flag` names the file in error messages.
    """
    return list(filter(None, map(str.strip, files.read_lines(path, flag, MAX_BYTES))))


def as_asset(names: Sequence[str]) -> dict[str, bytes]:
    """Returns `{"labels.txt": content}` for these class names, or `{}` if there are none."""
    return {NAME: "".join(f"{name}\n" for name in names).encode()} if names else {}


def beside_data(place: str | None) -> dict[str, bytes]:
    """Returns `{"labels.txt": content}` for the class names that lie beside the training data.

    `place` is a directory of record files, or a file pattern. The result is empty if there is no
    such file. A model passes it as `Job.assets`, the files that are stored with its checkpoints.
    """
    path = Path(place or "").expanduser()
    found = (x for x in (path / NAME, path.parent / NAME)[: 1 + (not path.is_dir())])
    listing = next(filter(placeholders.is_file, found), None) if place else None
    return as_asset(read(listing, "the class names")) if listing else {}


def top(scores: Any, names: Sequence[str], count: int) -> dict[str, list[Any]]:
    """Returns `{"top_classes": [...], "top_scores": [...]}` for the `count` best classes.

    `scores` is one example's vector of class scores, and `names` holds the class names. The best
    class comes first. A class that has no entry in `names` is given by its number, as a string.
    """
    best = np.argsort(-scores, kind="stable")[:count].tolist()
    classes = [names[n] if n < len(names) else str(n) for n in best]
    return dict(zip(TOP_KEYS, (classes, scores[best].tolist()), strict=True))
