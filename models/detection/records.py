"""The features of the Object Detection API's TFRecords, and the checks on each record's objects."""

import io
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

from harness.cli.flagset import FlagSet
from harness.data.schema import Bound, Feature, Schema
from harness.models.detection.label_map import LabelMap

log = logging.getLogger(__name__)

IMAGE, SOURCE_ID, FILE_NAME = "image/encoded", "image/source_id", "image/filename"
EDGES = tuple(f"image/object/bbox/{edge}" for edge in ("ymin", "xmin", "ymax", "xmax"))
LABEL, TEXT = "image/object/class/label", "image/object/class/text"
CROWD, AREA, WEIGHT, MASK = (f"image/object/{x}" for x in ("is_crowd", "area", "weight", "mask"))
# As fractions of the image: a box that extends outside by up to ROUNDING is clipped silently, and
# by up to MAX_OVERSHOOT with a warning. Beyond that, its coordinates are probably in the wrong
# unit.
ROUNDING, MAX_OVERSHOOT = 1e-4, 0.1
_MAX_WARNINGS = 20


def define_flags(flags: FlagSet) -> None:
    """Defines --skip_bad_boxes, which both detectors have."""
    flags.switch(
        "skip_bad_boxes",
        False,
        "Warn and skip, instead of stopping, when an object has an unknown class, or a box that "
        "is inverted or far outside its image.",
    )


@dataclass(frozen=True)
class Layout:
    """What a detector expects of its TFRecords: classes, masks, and the handling of bad boxes."""

    num_classes: int
    label_map: LabelMap | None = None
    # Whether the class name wins over the numeric label, in a record that has both.
    prefers_text: bool = True
    needs_masks: bool = False
    skips_bad_boxes: bool = False
    # If False, every object is treated as class 1.
    has_classes: bool = True
    # The largest number of objects per image that training uses.
    max_objects: int | None = None
    _reported: set[str] = field(default_factory=set, compare=False)

    @property
    def scored_classes(self) -> list[int]:
        """The class ids that evaluation computes metrics for."""
        if not self.has_classes:
            return [1]
        known = self.label_map.names if self.label_map else range(1, self.num_classes + 1)
        return [label for label in known if label <= self.num_classes]

    def schema(self) -> Schema:
        """Returns the `Schema` that parses these records and checks their objects."""
        texts = (SOURCE_ID, FILE_NAME, TEXT, *[MASK] * self.needs_masks)
        features = [
            Feature(IMAGE, "bytes", Bound(1)),
            *(Feature(x, "float", None, may_be_nan=x in EDGES) for x in (*EDGES, AREA, WEIGHT)),
            *(Feature(name, "int64", None) for name in (LABEL, CROWD)),
            *(Feature(name, "bytes", None) for name in texts),
        ]
        return Schema(tuple(features), FILE_NAME, self._audit)

    def _audit(self, found: Mapping[str, list[Any]], place: str) -> str | None:
        name = (found.get(FILE_NAME) or found.get(SOURCE_ID) or [b""])[0][:200].decode(
            errors="replace"
        )
        count = len(found.get(EDGES[0], ()))
        for key in (*EDGES, LABEL, TEXT, CROWD, AREA, WEIGHT, *[MASK] * self.needs_masks):
            size = len(found.get(key, ()))
            if size != count and (size or key in EDGES):
                return (
                    f"the image {name!r} has {count} boxes, but {size} values of {key}. Write the "
                    "records again, with one value per box"
                )
        if not count:
            return None
        if self.needs_masks and not found.get(MASK):
            return (
                f"the image {name!r} has no masks. Write the records again with masks, or use a "
                "model that is trained with --noinclude_mask"
            )
        if self.needs_masks and (problem := _mask_problem(found[IMAGE][0], found[MASK])):
            return f"the image {name!r} {problem}. Correct the mask, and write the records again"
        classes = self._classes(found)
        if classes is None:
            return (
                f"the image {name!r} has no numeric class labels. To look its class names up in a "
                "label map, pass --label_map_path when you train or freeze the model"
            )
        boxes = zip(*(found[edge] for edge in EDGES), strict=True)
        for number, (box, (label, text)) in enumerate(zip(boxes, classes, strict=True)):
            fault, is_grave = self._fault(box, label, text)
            if is_grave and not self.skips_bad_boxes:
                return (
                    f"object {number} of {name!r} {fault}. Correct the annotation, or add "
                    "--skip_bad_boxes to ignore such objects"
                )
            if fault:
                fate = "clipped" if "outside" in fault and not is_grave else "left out"
                self._warn(f"{place}: object {number} of {name!r} {fault}, and is {fate}.")
        if count > (self.max_objects or count):
            self._warn(
                f"{place}: the image {name!r} has {count} objects, and training uses only the "
                f"first {self.max_objects}."
            )
        return None

    def _classes(self, found: Mapping[str, list[Any]]) -> list[tuple[int, str]] | None:
        """Returns each object's class id, paired with its stored label as text for error messages.

        `found` maps the record's feature names to lists of values. If there is a label map, class
        names are looked up in it, and an unknown name gets id 0. Numeric labels are used if names
        cannot be, or if the record has both and `prefers_text` is false. The result is None if the
        record has no labels that can be used.
        """
        if self.label_map and found.get(TEXT) and (self.prefers_text or not found.get(LABEL)):
            texts = (text.decode(errors="replace") for text in found[TEXT])
            return [(self.label_map.ids.get(text, 0), repr(text[:60])) for text in texts]
        return [(label, str(label)) for label in found.get(LABEL, ())] or None

    def _fault(self, box: tuple[float, ...], label: int, text: str) -> tuple[str, bool]:
        """Returns what is wrong with an object ("" if nothing), and whether that is an error.

        An unknown class, or a box that is inverted or far outside the image, is an error, which
        stops the run unless --skip_bad_boxes is set. The other faults only need a warning.

        Args:
            box: The object's (ymin, xmin, ymax, xmax), which should run from 0 to 1.
            label: Its class id.
            text: Its class as the record states it, for the message: a quoted name, or a number.
        """
        top, left, bottom, right = box
        shown = f"(ymin, xmin, ymax, xmax = {', '.join(f'{x:.4g}' for x in box)})"
        if not 0 < label <= self.num_classes:
            is_name = text[0] in "'\"" and not label
            known = "in the label map" if is_name else f"from 1 to {self.num_classes}"
            return f"has the class {text}, which is not {known}", True
        if any(x != x for x in box):
            return f"has a coordinate that is not a number {shown}", False
        if top > bottom or left > right:
            return f"is inverted {shown}", True
        overshoot = max(-top, -left, bottom - 1, right - 1)
        if overshoot > MAX_OVERSHOOT:
            return f"lies outside the image, whose coordinates run from 0 to 1 {shown}", True
        if min(bottom, 1) <= max(top, 0) or min(right, 1) <= max(left, 0):
            return f"is empty {shown}", False
        return (f"reaches outside the image {shown}" if overshoot > ROUNDING else ""), False

    def _warn(self, message: str) -> None:
        if len(self._reported) < _MAX_WARNINGS and message not in self._reported:
            self._reported.add(message)
            last = " No more such warnings follow." * (len(self._reported) == _MAX_WARNINGS)
            log.warning("%s%s", message, last)


def _mask_problem(image: bytes, masks: list[bytes]) -> str | None:
    """Returns a phrase that says what is wrong with a record's masks, or None if they are valid.

    Each of `masks` must be a readable PNG of the same size as the encoded `image`. An image that
    cannot be opened is not reported here, because decoding it will report that.
    """
    wanted = _size(image, None)
    for number, mask in enumerate(masks):
        if (size := _size(mask, ["PNG"])) is None:
            return f"has a broken PNG as the mask of object {number}"
        if wanted and size != wanted:
            return f"is {wanted[0]}x{wanted[1]}, but its mask {number} is {size[0]}x{size[1]}"
    return None


def _size(encoded: bytes, formats: list[str] | None) -> tuple[int, int] | None:
    try:
        with Image.open(io.BytesIO(encoded), formats=formats) as image:
            image.verify()
            return image.size
    except (OSError, SyntaxError, ValueError, IndexError, Image.DecompressionBombError):
        return None
