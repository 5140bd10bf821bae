"""Pairs up the detections of two runs of an object detector, so that they can be compared.

Detections are sorted by score, so two runtimes may return nearly tied ones in different orders.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from harness.spec import Aligner

OUTPUTS = ("detection_boxes", "detection_scores", "detection_classes", "num_detections")
MASKS = "detection_masks"
# Scores this close may swap places between two runtimes.
_TIE = 1e-5
# One in this many detections may differ, since its IoU can lie right at the NMS threshold.
_ONE_IN = 20
# The last node of a graph that the Object Detection API exported for TFLite. _PORTS maps the names
# of its four outputs to the usual ones.
POST_PROCESS = "TFLite_Detection_PostProcess"
_PORTS = dict(zip((POST_PROCESS + x for x in ("", "_2", "_1", "_3")), OUTPUTS, strict=True))


def aligner(keys: Mapping[str, str]) -> Aligner | None:
    """Returns a function that pairs up two runs' detections, or None if this is no detector.

    Args:
        keys: The signature key of each node. The graph counts as a detector if these include the
            Object Detection API's four output names.
    """
    usual = {name: _PORTS.get(key, key) for name, key in keys.items()}
    if not set(OUTPUTS) <= set(usual.values()):
        return None

    def align_all(expected: Any, found: Any, is_exact: bool) -> Any:
        runs = [{usual[name]: x for name, x in run.items()} for run in (expected, found)]
        others = [key for key in runs[0] if "raw_" in key or "detection" not in key]
        pairs = zip(align(runs[0], runs[1], is_exact), runs, strict=True)
        return tuple({**aligned, **{key: run[key] for key in others}} for aligned, run in pairs)

    return align_all


def align(
    expected: Mapping[str, Any], found: Mapping[str, Any], is_exact: bool
) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """Pairs each detection of either run with the closest one of the same class in the other.

    Each detection becomes a row of its score, and its box and mask multiplied by that score, so
    that noise among unlikely detections counts for little.

    Args:
        expected: The outputs of the original model, by the names in `OUTPUTS`.
        found: The outputs of the export.
        is_exact: Whether the runs should agree up to rounding. If so, differences that tied scores
            or a borderline overlap can explain are ignored.

    Returns:
        The expected and the found rows, in matching order, each under the key "detections".
    """
    lefts, rights = [], []
    for row in range(len(expected[OUTPUTS[0]])):
        one, other = _table(expected, row), _table(found, row)
        lefts += [one[:, 1:], _partners(other, one, is_exact)]
        rights += [_partners(one, other, is_exact), other[:, 1:]]
    return {"detections": np.vstack(lefts)}, {"detections": np.vstack(rights)}


def _table(outputs: Mapping[str, Any], row: int) -> Any:
    """Returns a matrix of the detections in image number `row` of a detector's batch of outputs.

    Each valid detection has a row: its class, its score, its box times the score, and, if there are
    masks, its mask's mean times the score.
    """
    boxes, scores, classes, count = (np.asarray(outputs[name][row]) for name in OUTPUTS)
    rest = [boxes, outputs[MASKS][row].mean((1, 2))[:, None]] if MASKS in outputs else [boxes]
    return np.column_stack([classes, scores, np.hstack(rest) * scores[:, None]])[: int(count)]


def _partners(table: Any, others: Any, is_exact: bool) -> Any:
    """Returns, for each detection in `table`, the closest one of the same class in `others`.

    The results lack the class column, and are zeros where `others` has no detection of that class.

    Args:
        table: One run's detections in an image, each a row of class, score and score-weighted box.
        others: The other run's detections in that image.
        is_exact: Whether the runs should agree up to rounding. If so, detections with tied scores,
            and the worst 1 in 20 of all, are returned as their own partners, so that they show no
            difference.
    """
    own = table[:, 1:]
    if not (len(table) and len(others)):
        return np.zeros_like(own)
    gaps = np.abs(own[:, None] - others[:, 1:]).max(-1)
    gaps[table[:, :1] != others[:, 0]] = np.inf
    partners = np.where(np.isfinite(gaps.min(1))[:, None], others[gaps.argmin(1), 1:], 0)
    if is_exact:
        has_tie = (np.abs(own[:, :1] - own[:, 0]) <= _TIE).sum(1) > 1
        is_excused = has_tie & (np.abs(own[:, :1] - others[:, 1]) <= _TIE).any(1)
        misses = np.where(is_excused, 0, np.abs(own - partners).max(1))
        is_excused[np.argsort(-misses)[: len(own) // _ONE_IN]] = True
        partners[is_excused] = own[is_excused]
    return partners
