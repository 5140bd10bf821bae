"""Writes annotated images as TFRecords that both SSD and Mask R-CNN read."""

import functools
import hashlib
import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from harness.data.formats import example, shards, tfrecord
from harness.errors import InputError
from harness.models.detection import label_map, records
from harness.models.detection.label_map import LabelMap
from harness.models.images import image_files, image_folders
from harness.models.images.image_files import BrokenImage, LoadedImage
from harness.models.images.image_folders import Encoded, Target

log = logging.getLogger(__name__)

_MAX_WARNINGS = 50
_REMEDY = "Correct the data"


class Annotation(NamedTuple):
    """One annotated object in an image: its box, its class and any mask."""

    # How error messages name this object.
    name: str
    # (x, y, width, height) in pixels.
    box: Sequence[float]
    label: int
    is_crowd: bool = False
    is_difficult: bool = False
    area: float | None = None
    # COCO's polygons or run lengths.
    outline: Any = None


class Annotated(NamedTuple):
    """An image file, and the objects that are annotated in it."""

    path: Path
    id: str
    # (width, height), if the annotations state it.
    size: tuple[int, int] | None
    objects: list[Annotation]


class Collection(NamedTuple):
    """A data set's annotated images, and its classes."""

    images: list[Annotated]
    classes: LabelMap


def existing_label_map(target: Target) -> Path | None:
    """Returns the path of label_map.pbtxt in `target.output_dir`, or None if there is none.

    Such a file is left by an earlier conversion, such as that of another split.
    """
    path = target.output_dir / label_map.FILE_NAME
    return path if path.exists() else None


def write(collection: Collection, target: Target) -> None:
    """Writes a data set as Object Detection API TFRecord shards, with a label map.

    Raises `InputError` if the output directory already has a label map with other classes.

    Args:
        collection: The annotated images and their classes, as read from COCO or Pascal VOC files.
        target: The output directory, the split's name, and the other options of the conversion.
    """
    images, classes = collection
    _refuse_relative_boxes(images)
    existing = existing_label_map(target)
    if existing and LabelMap.read(existing, "--output_dir").names != classes.names:
        raise InputError(
            f"--output_dir: the existing label map {existing} lists other classes than these "
            "annotations. Choose another --output_dir."
        )
    paths = [image.path for image in images]
    names = image_folders.shard_paths(target.output_dir, target.split, paths, target.num_shards)
    encode = functools.partial(_encode, classes, target.ignore_exif)
    depths = image_files.OneDepth(target.scale_each_image)
    with shards.writing(names, "--output_dir") as writer:
        objects, skipped = image_folders.write_images(
            "Writing", images, encode, target, writer, depths, _MAX_WARNINGS
        )
        if not writer.count:
            raise InputError("none of the images can be read. Check the path of the image folder.")
        if not existing:
            classes.write(target.output_dir / label_map.FILE_NAME)
    if not objects:
        log.warning(
            "the records hold no objects, so they are useless for training or evaluation. Check "
            "that the annotation files contain boxes."
        )
    log.info(
        "Wrote %d images with %d objects to %s, and skipped %d images or objects. The highest "
        "class id is %d.",
        writer.count,
        objects,
        target.output_dir / f"{target.split}-*",
        skipped,
        max(classes.names),
    )


def _refuse_relative_boxes(images: Sequence[Annotated]) -> None:
    objects = [each for image in images for each in image.objects]
    if objects and 0 < max(abs(value) for each in objects for value in each.box) <= 1:
        raise InputError(
            f"{objects[0].name} and every other box lie within one pixel, so the coordinates seem "
            "to run from 0 to 1. They must be in pixels: multiply them by each image's width and "
            "height."
        )


def _as_annotated(image: Annotated, ignore_exif: bool) -> LoadedImage:
    """Loads an annotated image's file in the orientation in which its boxes were drawn.

    Some tools annotate a photo after applying its EXIF orientation, and some before. The width and
    height in the annotations decide which. Where they cannot, the orientation is applied, and the
    result carries a warning in its `note`. With `ignore_exif`, it is never applied.
    """
    loaded = image_files.load(image.path, upright=not ignore_exif)
    stored_size = loaded.size[::-1] if loaded.orientation > 4 else loaded.size
    if loaded.orientation == 1 or image.size == loaded.size != stored_size:
        return loaded
    if image.size == stored_size != loaded.size:
        return image_files.load(image.path, upright=False)
    return loaded._replace(
        note=(
            "the EXIF orientation was applied, but the boxes may have been drawn without it. If "
            "the annotation tool ignored EXIF, convert again with --ignore_exif"
        )
    )


def _encode(classes: LabelMap, ignore_exif: bool, image: Annotated) -> Encoded:
    try:
        content, kind, (width, height), _, note, depth = _as_annotated(image, ignore_exif)
        if image.size not in (None, (width, height)):
            stated = "x".join(map(str, image.size or ()))
            raise BrokenImage(f"it is {width}x{height}, but is annotated as {stated}")
    except BrokenImage as error:
        problem = f"{image.path}: {error}"
        return Encoded(image.path, None, [problem], f"{problem}. {_REMEDY}")
    faults = [_fault(each.box, width, height) for each in image.objects]
    pairs = list(zip(image.objects, faults, strict=True))
    skipped = [f"{each.name} {fault}" for each, (fault, _) in pairs if fault]
    grave = (f"{each.name} {fault}. {_REMEDY}" for each, (fault, is_grave) in pairs if is_grave)
    kept = [each for each, (fault, _) in pairs if not fault]
    x, y, across, down = np.reshape([each.box for each in kept], (-1, 4)).T
    edges = np.clip([y / height, x / width, (y + down) / height, (x + across) / width], 0, 1)
    integers = {
        "image/height": [height],
        "image/width": [width],
        records.LABEL: [each.label for each in kept],
        records.CROWD: [int(each.is_crowd) for each in kept],
        "image/object/difficult": [int(each.is_difficult) for each in kept],
    }
    floats = dict(zip(records.EDGES, edges.tolist(), strict=True))
    floats[records.AREA] = [each.area or each.box[2] * each.box[3] for each in kept]
    strings: dict[str, bytes | Sequence[bytes]] = {
        records.IMAGE: content,
        records.SOURCE_ID: os.fsencode(image.id),
        records.FILE_NAME: os.fsencode(image.path.name),
        records.TEXT: [classes.names[each.label].encode() for each in kept],
        "image/format": kind.lower().encode(),
        "image/key/sha256": hashlib.sha256(content).hexdigest().encode(),
    }
    if any(each.outline for each in kept):
        strings[records.MASK] = [_mask(each.outline, width, height) for each in kept]
    record = tfrecord.frame(example.encode(integers, floats, strings))
    return Encoded(image.path, record, skipped, next(grave, None), note, depth, len(kept))


def _fault(box: Sequence[float], width: int, height: int) -> tuple[str, bool]:
    """Returns why a box cannot be used ("" if it can), and whether that is an error (True).

    `box` is (x, y, width, height) in pixels, in an image of `width` x `height`. A box that is
    inverted, not finite or far outside the image is an error, because skipping it would lose a real
    object. An empty box only needs a warning. A box that reaches a little outside is accepted, and
    the caller clips it.
    """
    x, y, across, down = box
    shown = f"(x, y, width, height = {', '.join(f'{value:g}' for value in box)})"
    if not all(map(math.isfinite, box)) or across < 0 or down < 0:
        return f"is inverted (has a negative size), or is not finite {shown}", True
    sides = ((x, across, width), (y, down, height))
    # Annotation tools round, and some count pixels from 1, so one pixel is always allowed.
    if any(
        max(-at, at + size - end) > max(records.MAX_OVERSHOOT * end, 1) for at, size, end in sides
    ):
        return f"reaches far outside its image of {width}x{height} {shown}", True
    if min(x + across, width) <= max(x, 0) or min(y + down, height) <= max(y, 0):
        return f"is empty {shown}", False
    return "", False


def _mask(outline: Any, width: int, height: int) -> bytes:
    from pycocotools import mask as masks

    runs = masks.frPyObjects(outline, height, width)
    pixels = masks.decode(masks.merge(runs) if isinstance(outline, list) else runs)
    return image_files.encode(Image.fromarray(pixels), "PNG")
