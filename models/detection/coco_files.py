"""Reads and validates COCO's instances JSON files."""

import logging
import math
from pathlib import Path
from typing import Any

from harness.data.formats.json_nodes import Node
from harness.models.detection import label_map
from harness.models.detection.converting import Annotated, Annotation, Collection

log = logging.getLogger(__name__)

MAX_BYTES = 1 << 30
_MAX_COORDINATE = 1 << 20


def read(path: str, folder: str, with_masks: bool, flag: str = "the instances file") -> Collection:
    """Returns the images, objects and classes that a COCO instances file lists.

    Args:
        path: The JSON file.
        folder: The folder that its `file_name` entries are relative to.
        with_masks: Whether to read the segmentations, if the file has any.
        flag: How error messages name the file.
    """
    root = Node.read(str(Path(path).expanduser()), flag, MAX_BYTES)
    names, shift = _categories(root)
    images: dict[str, Annotated] = {}
    for node in root.children("images"):
        key, size = str(node.get("id", int, str)), (node.get("width", int), node.get("height", int))
        if key in images:
            raise node.error(f"the image id {key[:60]} is used twice. Give each image a unique id.")
        name = node.get("file_name", str).replace("\\", "/")
        images[key] = Annotated(Path(folder).expanduser() / name, key, size, [])
    if not images:
        raise root.error(
            "the 'images' list is empty. Pass a COCO instances file that lists images."
        )
    annotations = root.children("annotations", optional=True)
    with_masks &= any(node.content.get("segmentation") for node in annotations)
    for node in annotations:
        image = images.get(str(node.get("image_id", int, str)))
        label = node.get("category_id", int) + shift
        if image is None or label not in names:
            unknown = "image_id" if image is None else "category_id"
            raise node.error(
                f"the {unknown} {node.content[unknown]!r} is not listed in the file's 'images' or "
                "'categories'. Correct the id, or remove the annotation."
            )
        image.objects.append(_annotation(node, image, label, with_masks))
    return Collection(list(images.values()), label_map.LabelMap.of(names))


def _categories(root: Node) -> tuple[dict[int, str], int]:
    """Returns the class names by id, and the offset (0 or 1) that was added to the file's ids.

    `root` is the parsed COCO instances file. Id 0 is reserved for the background, so if a category
    has it, all ids are raised by 1, with a warning. Invalid categories raise `InputError`.
    """
    nodes = root.children("categories")
    used = {node.get("category_id", int) for node in root.children("annotations", optional=True)}
    # Roboflow's exports begin with an unused parent category of id 0, which may share a child's
    # name.
    named = [node.get("name", str) for node in nodes]
    if nodes and nodes[0].get("id", int) == 0 and 0 not in used and named.count(named[0]) > 1:
        nodes = nodes[1:]
    names = {node.get("id", int): node.get("name", str) for node in nodes}
    if not names or len(set(names.values()) - {""}) < len(nodes):
        raise root.error(
            "'categories' must list at least one class, each with a unique id and a unique, "
            "non-empty name. Correct that list."
        )
    if min(names) < 0 or max(names) >= label_map.MAX_ID:
        raise root.error(
            f"category ids must run from 0 to below {label_map.MAX_ID:,}. Renumber them."
        )
    if shift := int(0 in names):
        log.warning(
            "%s: all category ids are raised by 1, because 0 is the background's id.", root.where
        )
    return {number + shift: name for number, name in names.items()}, shift


def _annotation(node: Node, image: Annotated, label: int, with_masks: bool) -> Annotation:
    box, area = node.get("bbox", list), node.get("area", float, int, optional=True)
    if len(box) != 4 or not _are_numbers(box):
        raise node.error(
            "'bbox' must be four numbers in pixels. Write it as [x, y, width, height]."
        )
    if not (area is None or (math.isfinite(area) and area >= 0)):
        raise node.error(
            f"'area' is {area}, but must be finite and at least 0. Correct or remove it."
        )
    is_crowd = bool(node.get("iscrowd", int, bool, optional=True))
    name = f"{node.where}, of {image.path.name},"
    has_outline = with_masks and min(box[2:]) > 0
    outline = _outline(node, image) if has_outline else _blank(image) if with_masks else None
    return Annotation(name, box, label, is_crowd, False, area, outline)


def _blank(image: Annotated) -> dict[str, Any]:
    """Returns an all-zero mask of the image's size, in COCO's uncompressed run-length encoding.

    It stands in for the segmentation of an object with an empty box, whose polygon is seldom valid.
    """
    width, height = image.size or (0, 0)
    return {"size": [height, width], "counts": [width * height]}


def _outline(node: Node, image: Annotated) -> Any:
    """Returns the segmentation of the COCO annotation `node`, as polygons or uncompressed RLE.

    Raises `InputError` unless it has a valid polygon, or run lengths that cover exactly the size of
    `image`. It is validated here because pycocotools does not check its input.
    """
    outline, (width, height) = node.content.get("segmentation"), image.size or (0, 0)
    if isinstance(outline, list) and all(isinstance(x, list) and _are_numbers(x) for x in outline):
        # pycocotools would read a polygon of two points as a box.
        polygons = [x for x in outline if len(x) >= 6 and len(x) % 2 == 0]
        if polygons:
            return polygons
    elif isinstance(outline, dict) and outline.get("size") == [height, width]:
        counts = outline.get("counts")
        runs = _unpacked(counts) if isinstance(counts, str) else counts
        is_list = isinstance(runs, list) and all(type(x) is int and x >= 0 for x in runs)
        if is_list and sum(runs or ()) == width * height:
            return {"size": [height, width], "counts": runs}
    raise node.error(
        "'segmentation' holds neither polygons nor a run-length encoding of the image's size. "
        "Correct the annotation, or convert without masks by passing --noinclude_masks to "
        "harness.records."
    )


def _unpacked(text: str) -> list[int]:
    """Returns the run lengths in one of COCO's compressed RLE strings.

    Each length is packed in 5-bit groups. From the fourth on, it is stored as the difference from
    the length two before it.
    """
    runs: list[int] = []
    value = bits = 0
    for code in (ord(character) - 48 for character in text):
        value, bits = value | (code & 31) << bits, bits + 5
        if not code & 32 or bits > 60:
            value -= (code & 16) << (bits - 4)
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = bits = 0
    return runs


def _are_numbers(values: list[Any]) -> bool:
    return all(type(x) in (int, float) and abs(x) < _MAX_COORDINATE for x in values)
