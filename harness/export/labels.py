"""Class names: the file that holds them, beside a run's data, its checkpoints and its exports."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from harness.storage import files, placeholders

NAME = "labels.txt"
TOP_KEYS = ("top_classes", "top_scores")
MAX_BYTES = 64 << 20


def read(path: str | Path, flag: str = "--labels_file") -> list[str]:
    """One a line, the first being class 0."""
    return list(filter(None, map(str.strip, files.read_lines(path, flag, MAX_BYTES))))


def as_asset(names: Sequence[str]) -> dict[str, bytes]:
    return {NAME: "".join(f"{name}\n" for name in names).encode()} if names else {}


def beside_data(place: str | None) -> dict[str, bytes]:
    """For `Job.assets`. `place` is a folder of records, or a pattern in one."""
    path = Path(place or "").expanduser()
    found = (x for x in (path / NAME, path.parent / NAME)[: 1 + (not path.is_dir())])
    listing = next(filter(placeholders.is_file, found), None) if place else None
    return as_asset(read(listing, "the class names")) if listing else {}


def top(scores: Any, names: Sequence[str], count: int) -> dict[str, list[Any]]:
    """The likeliest classes, by name where they have one, and their scores."""
    best = np.argsort(-scores, kind="stable")[:count].tolist()
    classes = [names[n] if n < len(names) else str(n) for n in best]
    return dict(zip(TOP_KEYS, (classes, scores[best].tolist()), strict=True))
