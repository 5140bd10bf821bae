"""Draws detections on their image."""

import colorsys
import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from harness.models.detection.results import ImageDetections

_MASK_OPACITY = 110
_GOLDEN_RATIO = 0.618034


def likely(found: ImageDetections, min_score: float, most: int | None = None) -> ImageDetections:
    """Returns those of an image's detections, `found`, that score at least `min_score`.

    `found` must be sorted by descending score. `most` limits their number, unless it is None.
    """
    count = int((found.scores[:most] >= min_score).sum())
    return ImageDetections(found.size, *(None if x is None else x[:count] for x in found[1:]))


def draw(encoded: bytes, found: ImageDetections, names: Mapping[int, str]) -> bytes:
    """Returns a PNG of an image, with boxes, masks, class names and scores drawn on it.

    Args:
        encoded: The content of the image's file, such as a JPEG.
        found: The image's detections, in pixels.
        names: The class names by id. A class with no name is shown as its id.
    """
    image = Image.open(io.BytesIO(encoded)).convert("RGB")
    for label, mask in zip(found.classes, found.pasted(), strict=False):
        image.paste(_colour(label), mask=Image.fromarray(mask.astype(np.uint8) * _MASK_OPACITY))
    pen, width = ImageDraw.Draw(image), max(1, round(max(image.size) / 300))
    # The best are drawn last, and so lie on top.
    for (x, y, across, down), score, label in reversed(list(zip(*found[1:4], strict=True))):
        pen.rectangle(
            (x, y, x + max(across, 0), y + max(down, 0)), outline=_colour(label), width=width
        )
        caption = f"{' '.join(names.get(label, str(label)).split())} {score:.2f}"
        corner = (x + width, y + width)
        pen.rectangle(pen.textbbox(corner, caption), _colour(label))
        pen.text(corner, caption, "black")
    image.save(drawn := io.BytesIO(), "PNG", compress_level=1)
    return drawn.getvalue()


def from_predictions(
    predictions: Mapping[str, Any],
    row: int,
    names: Mapping[int, str],
    min_score: float,
    most: int | None,
) -> bytes:
    """Returns a PNG of one image of an evaluation batch, with its detections drawn on it.

    Args:
        predictions: The batch's detections, with its encoded images (`truth/image`) and their
            sizes (`truth/size`).
        row: The image's index in the batch.
        names: The class names by id.
        min_score: The lowest score to draw.
        most: The largest number of detections to draw, or None for all.
    """
    found = ImageDetections.of(predictions, row, predictions["truth/size"][row])
    return draw(predictions["truth/image"][row], likely(found, min_score, most), names)


def _colour(label: int) -> tuple[int, ...]:
    return tuple(int(255 * x) for x in colorsys.hsv_to_rgb(label * _GOLDEN_RATIO % 1, 0.7, 1))
