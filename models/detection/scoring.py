"""Computes COCO's average precision and recall for boxes and masks, with `pycocotools`."""

import contextlib
import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from harness.errors import InputError
from harness.models.detection.converting import Collection
from harness.models.detection.results import ImageDetections, in_pixels

# The twelve statistics, in COCO's order.
NAMES = (
    *("AP", "AP50", "AP75", "APs", "APm", "APl"),
    *("ARmax1", "ARmax10", "ARmax100", "ARs", "ARm", "ARl"),
)


class Scores(NamedTuple):
    """COCO's twelve statistics, per-class AP and printed summary, for boxes or for masks."""

    statistics: list[float]
    # The AP of each class that has an object.
    by_class: dict[int, float]
    summary: str


def rows(predictions: Mapping[str, Any], uses_areas: bool) -> list[dict[str, Any]]:
    """Returns each image's id, size, ground truth and detections, as COCO annotations for `score`.

    Args:
        predictions: One batch's detection outputs, and its ground truth in the `truth/` features.
        uses_areas: Whether an object's area is the one in its record, if there is one, rather than
            that of its box.
    """
    images = []
    for row, size in enumerate(predictions["truth/size"]):
        found = ImageDetections.of(predictions, row, size)
        detections = [
            {"bbox": box, "area": box[2] * box[3], "score": score, "category_id": label}
            for box, score, label in zip(*(x.tolist() for x in found[1:4]), strict=True)
        ]
        for detection, mask in zip(detections, found.pasted(), strict=False):
            detection["segmentation"] = _run_lengths(mask)
        name = predictions["truth/id"][row].decode(errors="replace")
        truth = _truth(predictions, row, found.size, uses_areas)
        images.append({"id": name, "size": found.size, "truth": truth, "found": detections})
    return images


def score(images: Sequence[Mapping[str, Any]], classes: Sequence[int], kind: str) -> Scores:
    """Returns COCO's metrics for a set of images.

    Args:
        images: Each image's size, ground truth and detections, from `rows`, for all batches.
        classes: The class ids to evaluate.
        kind: "bbox" to evaluate boxes, or "segm" to evaluate masks.
    """
    from pycocotools.cocoeval import COCOeval

    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        evaluator = COCOeval(*(_coco(images, key, classes) for key in ("truth", "found")), kind)
        evaluator.evaluate()
        evaluator.accumulate()
        with contextlib.redirect_stdout(summary := io.StringIO()):
            evaluator.summarize()
    # [threshold, recall, class], for objects of all sizes and 100 detections.
    precision = evaluator.eval["precision"][..., 0, -1]
    means = zip(evaluator.params.catIds, precision.mean((0, 1)), strict=True)
    by_class = {int(label): float(mean) for label, mean in means if mean >= 0}
    return Scores(evaluator.stats.tolist(), by_class, summary.getvalue().rstrip())


def with_truth_of(
    images: Sequence[Mapping[str, Any]], instances: Collection, has_classes: bool
) -> list[dict[str, Any]]:
    """Returns copies of `images` whose ground truth is that of a COCO instances file.

    Images are matched by id. One that the file lacks, or lists at another size, raises
    `InputError`.

    Args:
        images: Each evaluated image's id, size, ground truth and detections, from `rows`.
        instances: The parsed --val_json_file.
        has_classes: Whether objects keep their classes. If False, every object gets class 1.
    """
    known, replaced = {image.id: image for image in instances.images}, []
    for image in images:
        annotated = known.get(image["id"])
        if annotated is None or annotated.size != (image["size"][1], image["size"][0]):
            raise InputError(
                f"--val_json_file has no image with the id {image['id'][:60]!r} and the size that "
                "it has in the records. Pass the file that the records were made from, or remove "
                "--val_json_file to evaluate against the records' own annotations."
            )
        truth = [
            {
                "bbox": each.box,
                "area": each.box[2] * each.box[3] if each.area is None else each.area,
                "category_id": each.label if has_classes else 1,
                "iscrowd": int(each.is_crowd),
                "segmentation": each.outline,
            }
            for each in annotated.objects
        ]
        replaced.append({**image, "truth": truth})
    return replaced


def _coco(images: Sequence[Mapping[str, Any]], key: str, classes: Sequence[int]) -> Any:
    from pycocotools.coco import COCO

    listed = [(number, each) for number, image in enumerate(images) for each in image[key]]
    coco = COCO()
    coco.dataset = {
        "images": [
            {"id": n, "height": x["size"][0], "width": x["size"][1]} for n, x in enumerate(images)
        ],
        "categories": [{"id": label} for label in classes],
        "annotations": [
            {"iscrowd": 0, **each, "id": index, "image_id": number}
            for index, (number, each) in enumerate(listed, 1)
        ],
    }
    coco.createIndex()
    return coco


def _truth(
    predictions: Mapping[str, Any], row: int, size: tuple[int, int], uses_areas: bool
) -> list[Any]:
    table, masks = (_array(predictions[f"truth/{name}"][row]) for name in ("objects", "masks"))
    boxes, truth = in_pixels(table[:, :4], *size).tolist(), []
    for box, (label, is_crowd, area), mask in zip(boxes, table[:, 4:].tolist(), masks, strict=True):
        area = area if uses_areas and area else box[2] * box[3]
        truth.append(
            {"bbox": box, "area": area, "category_id": int(label), "iscrowd": int(is_crowd)}
        )
        if mask:
            pixels = np.asarray(Image.open(io.BytesIO(mask), formats=["PNG"]))
            truth[-1]["segmentation"] = _run_lengths(np.atleast_3d(pixels)[..., 0] > 0)
    return truth


def _array(serialised: bytes) -> Any:
    from harness.compat import tf

    return tf.make_ndarray(type(tf.make_tensor_proto(0)).FromString(serialised))


def _run_lengths(mask: Any) -> dict[str, Any]:
    from pycocotools import mask as masks

    coded = masks.encode(np.asfortranarray(mask, np.uint8))
    return {"size": list(map(int, coded["size"])), "counts": coded["counts"].decode()}
