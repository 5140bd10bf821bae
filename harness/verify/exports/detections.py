"""Matches the detections of two object detectors, in whatever order each returns them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from harness.export.comparison import TOLERANCE
from harness.verify.exports.flags import Pair
from harness.verify.exports.judging import RARE, Case, Judged, Rule, judge_agreement
from harness.verify.outcome import Verdict

_MIN_OVERLAP, _TIE = 0.5, 1e-5
# A longer list is not a detector's result, but has an entry for every anchor, in a fixed order.
_MAX_DETECTIONS = 2048
_NMS = "(PostProcess|CombinedNonMaxSuppression)"
# What the names of a detector's outputs contain, and for `_NMS` ops, how they end.
_NAMES = {
    "boxes": rf"box|{_NMS}(:0)?$",
    "scores": r"score|PostProcess[:_]2$|CombinedNonMaxSuppression[:_]1$",
    "classes": r"class|label|PostProcess[:_]1$|CombinedNonMaxSuppression[:_]2$",
    "count": rf"num|valid|count|{_NMS}[:_]3$",
}


class Layout(NamedTuple):
    """Which outputs of a detector hold what."""

    boxes: Pair
    scores: Pair
    classes: Pair | None
    number: Pair | None
    # Further outputs with an entry for each detection, such as masks.
    others: Sequence[Pair]


def layout(names: Mapping[Pair, Sequence[str]], cases: Sequence[Case]) -> Layout | None:
    """Returns the layout of a detector's outputs, or None if the models are no detectors.

    `names` has all the names of each output in both models, and `cases` have all outputs by name.
    """
    # Scores for every anchor are in a fixed order, and are compared like any other output.
    names = {pair: x for pair, x in names.items() if not any("raw_" in name for name in x)}

    def shaped(pair: Pair, scores: Pair, rest: tuple[int, ...] | None) -> bool:
        for case in cases:
            for outputs, name, leader in zip(case[1:], pair, scores, strict=True):
                lead, shape = outputs[leader].shape, outputs[name].shape
                if not lead or lead[:-1] not in ((), (1,)) or outputs[name].dtype == object:
                    return False
                if lead[-1] > _MAX_DETECTIONS:
                    return False
                if shape[: len(lead)] != lead or rest not in (None, shape[len(lead) :]):
                    return False
        return True

    def named(role: str) -> list[Pair]:
        return [x for x in names if any(re.search(_NAMES[role], n, re.I) for n in names[x])]

    found = ((b, s) for b in named("boxes") for s in named("scores") if shaped(b, s, (4,)))
    if not (both := next(found, None)):
        return None
    boxes, scores = both
    classes = next((x for x in named("classes") if x != scores and shaped(x, scores, ())), None)
    counts = (x for x in named("count") if x not in (boxes, scores, classes))
    sizes = ((x, {y[n].size for c in cases for y, n in zip(c[1:], x, strict=True)}) for x in counts)
    count = next((x for x, size in sizes if size == {1}), None)
    rest = (x for x in names if x not in (boxes, scores, classes, count))
    return Layout(boxes, scores, classes, count, [x for x in rest if shaped(x, scores, None)])


class _Found(NamedTuple):
    """One model's detections in one image, without padding."""

    boxes: Any
    scores: Any
    classes: Any
    others: Sequence[Any]


def _found(where: Layout, outputs: Mapping[str, Any], side: int) -> _Found:
    lead = outputs[where.scores[side]].shape

    def rows(pair: Pair) -> Any:
        value = outputs[pair[side]]
        return value.reshape(lead[-1], *value.shape[len(lead) :])

    boxes, scores = rows(where.boxes), rows(where.scores)
    is_real = boxes.any(1) | (scores != 0)
    if where.number:
        is_real &= np.arange(len(scores)) < outputs[where.number[side]].item()
    classes = rows(where.classes) if where.classes else np.zeros_like(scores)
    others = [rows(pair)[is_real] for pair in where.others]
    return _Found(boxes[is_real], scores[is_real], classes[is_real], others)


def judge(
    where: Layout, cases: Sequence[Case], rule: Rule
) -> tuple[Judged, dict[Pair, list[Case]]]:
    """Gives each detection a partner in the other model, and judges the share that has one.

    Returns that judgement, and the values of the partners, for each output that is left to compare.
    """
    judged = Judged(Pair("detections", "detections"))
    pairs = [where.boxes, where.scores, *where.others]
    aligned: dict[Pair, list[Case]] = {pair: [] for pair in pairs}
    errors, counts, weights, tied = {}, np.zeros(2, int), np.zeros(2), 0
    for label, *outputs in cases:
        first, second = (_found(where, x, side) for side, x in enumerate(outputs))
        left, right = _partners(first, second, rule)
        columns = ([x.boxes, x.scores, *x.others] for x in (first, second))
        for pair, a, b in zip(pairs, *columns, strict=True):
            aligned[pair].append(Case(label, a[left], b[right]))
        lone = np.delete(first.scores, left), np.delete(second.scores, right)
        scores = np.concatenate(lone), np.concatenate([first.scores, second.scores])
        counts += [len(x) for x in scores]
        weights += [np.abs(x).sum() for x in scores]
        errors[label] = len(scores[0]) / max(1, len(scores[1]))
        is_tie = np.abs(lone[0][:, None] - lone[1]) <= _TIE
        tied += is_tie.any(0).sum() + is_tie.any(1).sum()
    judged.errors, (lone_count, total) = errors, counts
    if not total:
        return judged.fail(Verdict.INCONCLUSIVE, "is empty: neither model detects anything"), {}
    # Quantizing reshuffles the least likely detections, so there each counts by its score.
    share = lone_count / total if rule.max_error is None else weights[0] / (weights[1] or 1)
    judged.agreement = float(np.nan_to_num(1 - share))
    # Of two detections with the same score, either may be the one that is cut off or suppressed.
    if rule.min_agreement is not None or lone_count > min(tied, RARE * total):
        predicate = f"has no partner for {lone_count} of the two models' {total} detections"
        judge_agreement(judged, rule, predicate)
    return judged, aligned if lone_count < total else {}


def _partners(first: _Found, second: _Found, rule: Rule) -> tuple[list[int], list[int]]:
    """Returns the indices of the detections that are the same in both models, the closest first.

    They have the same class. If only rounding may differ, they have the same box and score, and
    otherwise their boxes overlap by half.
    """
    a, b = first.boxes[:, None].astype(float), second.boxes[None].astype(float)
    gaps = np.maximum(
        np.abs(a - b).max(-1) / (np.abs(a).max(initial=0) or 1),
        np.abs(first.scores[:, None] - second.scores) / (np.abs(first.scores).max(initial=0) or 1),
    )
    is_same = gaps <= TOLERANCE
    if rule.max_error is not None:
        sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
        shared = sides.clip(0).prod(-1)
        union = sum((x[..., 2:] - x[..., :2]).prod(-1) for x in (a, b)) - shared
        is_same |= (shared > 0) & (shared >= _MIN_OVERLAP * union)
        # Boxes with no area, or given by their centres, overlap with nothing.
        is_same |= gaps <= rule.max_error / 10
    is_same &= first.classes[:, None] == second.classes
    partners: dict[int, int] = {}
    taken = set()
    for left, right in np.argwhere(is_same)[np.argsort(gaps[is_same], kind="stable")].tolist():
        if left not in partners and right not in taken:
            partners[left] = right
            taken.add(right)
    return sorted(partners), [partners[left] for left in sorted(partners)]
