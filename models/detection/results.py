"""Converts a detector's outputs for one image to NumPy boxes and masks in that image's pixels."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from harness.export.detections import MASKS, OUTPUTS


class ImageDetections(NamedTuple):
    """The boxes, scores, classes and any masks found in one image."""

    size: tuple[int, int]
    # (x, y, width, height), as COCO has them.
    boxes: Any
    scores: Any
    classes: Any
    # For each detection, a small grid of mask probabilities that covers its box.
    masks: Any | None

    @classmethod
    def of(cls, outputs: Mapping[str, Any], row: int, size: Any) -> "ImageDetections":
        """Returns one image's detections from a batch, without padding, and with boxes in pixels.

        Args:
            outputs: The detector's outputs as NumPy arrays, such as `detection_boxes`.
            row: The image's index in the batch.
            size: The image's original height and width.
        """
        boxes, scores, classes, count = (outputs[name][row] for name in OUTPUTS)
        count, (height, width) = int(count), map(int, size)
        masks = outputs[MASKS][row][:count] if MASKS in outputs else None
        pixels = in_pixels(boxes[:count], height, width)
        return cls((height, width), pixels, scores[:count], classes[:count].astype(int), masks)

    def pasted(self) -> Iterator[Any]:
        """Yields each detection's mask as a boolean array of the image's size."""
        masks = () if self.masks is None else self.masks
        return (paste(mask, box, self.size) for mask, box in zip(masks, self.boxes, strict=False))


def in_pixels(boxes: Any, height: int, width: int) -> Any:
    """Converts (ymin, xmin, ymax, xmax) boxes from 0 to 1 into (x, y, width, height) in pixels."""
    corners = np.asarray(boxes, np.float64)[:, [1, 0, 3, 2]] * [width, height, width, height]
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])


def paste(mask: Any, box: Any, size: tuple[int, int]) -> Any:
    """Resizes a predicted mask to its box, and returns it as a boolean array of the whole image.

    The mask is padded with zeros first, so that it fades out at the edge of the box.

    Args:
        mask: A small square grid of probabilities that covers the box. Above 0.5 counts as true.
        box: (x, y, width, height) in pixels.
        size: The image's height and width.
    """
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
