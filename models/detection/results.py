"""One image's detections in NumPy, in its own pixels."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

OUTPUTS = ("detection_boxes", "detection_scores", "detection_classes", "num_detections")
MASKS = "detection_masks"
# Scores this close may swap places between two runtimes.
_TIE = 1e-5
# Of this many detections, one may hang on an overlap that is right at its threshold.
_ONE_IN = 20


class Found(NamedTuple):
    size: tuple[int, int]
    # (x, y, width, height), as COCO has them.
    boxes: Any
    scores: Any
    classes: Any
    # Probabilities within each box.
    masks: Any | None

    @classmethod
    def of(cls, outputs: Mapping[str, Any], row: int, size: Any) -> "Found":
        boxes, scores, classes, count = (outputs[name][row] for name in OUTPUTS)
        count, (height, width) = int(count), map(int, size)
        masks = outputs[MASKS][row][:count] if MASKS in outputs else None
        pixels = in_pixels(boxes[:count], height, width)
        return cls((height, width), pixels, scores[:count], classes[:count].astype(int), masks)

    def pasted(self) -> Iterator[Any]:
        masks = () if self.masks is None else self.masks
        return (paste(mask, box, self.size) for mask, box in zip(masks, self.boxes, strict=False))


def in_pixels(boxes: Any, height: int, width: int) -> Any:
    corners = np.asarray(boxes, np.float64)[:, [1, 0, 3, 2]] * [width, height, width, height]
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])


def paste(mask: Any, box: Any, size: tuple[int, int]) -> Any:
    """A boolean image. A border of zeros makes the mask fade at the box's edge."""
    bordered, image = np.pad(mask, 1), np.zeros(size, bool, order="F")
    side = len(bordered)
    spans, weights = [], []
    for start, length, limit in ((box[1], box[3], size[0]), (box[0], box[2], size[1])):
        centre, reach = start + length / 2, length / 2 * side / len(mask)
        first, last = int(centre - reach), int(centre + reach)
        spans.append(range(max(first, 0), min(last + 1, limit)))
        # Bilinear, between the centres of pixels.
        source = (np.array(spans[-1]) - first + 0.5) * side / max(last - first + 1, 1) - 0.5
        weights.append(
            np.maximum(1 - np.abs(source.clip(0, side - 1)[:, None] - np.arange(side)), 0)
        )
    if all(spans):
        rows, columns = (slice(span.start, span.stop) for span in spans)
        image[rows, columns] = weights[0] @ bordered @ weights[1].T > 0.5
    return image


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
