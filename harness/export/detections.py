"""Makes two runs of a detector comparable, though close scores may swap its boxes' places."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from harness.spec import Aligner

OUTPUTS = ("detection_boxes", "detection_scores", "detection_classes", "num_detections")
MASKS = "detection_masks"
# Scores this close may swap places between two runtimes.
_TIE = 1e-5
# Of this many detections, one may hang on an overlap that is right at its threshold.
_ONE_IN = 20
# The last node of a graph that the Object Detection API exported for TFLite, and its other ports.
POST_PROCESS = "TFLite_Detection_PostProcess"
_PORTS = dict(zip((POST_PROCESS + x for x in ("", "_2", "_1", "_3")), OUTPUTS, strict=True))


def aligner(keys: Mapping[str, str]) -> Aligner | None:
    """For a graph whose outputs have those keys, if they are the Object Detection API's."""
    usual = {name: _PORTS.get(key, key) for name, key in keys.items()}
    if not set(OUTPUTS) <= set(usual.values()):
        return None

    def align_all(expected: Any, found: Any, is_exact: bool) -> Any:
        sides = [{usual[name]: x for name, x in side.items()} for side in (expected, found)]
        others = [key for key in sides[0] if "raw_" in key or "detection" not in key]
        pairs = zip(align(sides[0], sides[1], is_exact), sides, strict=True)
        return tuple({**aligned, **{key: side[key] for key in others}} for aligned, side in pairs)

    return align_all


def align(
    expected: Mapping[str, Any], found: Mapping[str, Any], is_exact: bool
) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """Pairs each detection of either run with the nearest of its class in the other.

    Each becomes its score, and its box and mask times that score, so that noise among the least
    likely ones counts for little.
    """
    lefts, rights = [], []
    for row in range(len(expected[OUTPUTS[0]])):
        one, other = _table(expected, row), _table(found, row)
        lefts += [one[:, 1:], _partners(other, one, is_exact)]
        rights += [_partners(one, other, is_exact), other[:, 1:]]
    return {"detections": np.vstack(lefts)}, {"detections": np.vstack(rights)}


def _table(outputs: Mapping[str, Any], row: int) -> Any:
    """Rows of class, score, and the rest times the score."""
    boxes, scores, classes, count = (np.asarray(outputs[name][row]) for name in OUTPUTS)
    rest = [boxes, outputs[MASKS][row].mean((1, 2))[:, None]] if MASKS in outputs else [boxes]
    return np.column_stack([classes, scores, np.hstack(rest) * scores[:, None]])[: int(count)]


def _partners(table: Any, others: Any, is_exact: bool) -> Any:
    own = table[:, 1:]
    if not (len(table) and len(others)):
        return np.zeros_like(own)
    gaps = np.abs(own[:, None] - others[:, 1:]).max(-1)
    gaps[table[:, :1] != others[:, 0]] = np.inf
    partners = np.where(np.isfinite(gaps.min(1))[:, None], others[gaps.argmin(1), 1:], 0)
    if is_exact:
        has_twin = (np.abs(own[:, :1] - own[:, 0]) <= _TIE).sum(1) > 1
        is_excused = has_twin & (np.abs(own[:, :1] - others[:, 1]) <= _TIE).any(1)
        misses = np.where(is_excused, 0, np.abs(own - partners).max(1))
        is_excused[np.argsort(-misses)[: len(own) // _ONE_IN]] = True
        partners[is_excused] = own[is_excused]
    return partners
