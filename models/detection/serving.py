"""The inputs and outputs of an exported detector, and how `harness.predict` runs one."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from harness.cli.flagset import Flags
from harness.compat import Tensor, tf
from harness.data.discovery import FilePatterns
from harness.data.input import Input
from harness.export import detections, examples
from harness.export.graph.editable import Runner
from harness.models.detection import drawing, objects, records, results, scoring
from harness.models.detection.nms import Detections
from harness.models.images import image_files, predicting
from harness.models.images.batches import decode_rgb
from harness.spec import Answer, Predictor, Serving, ToInputs
from harness.storage import atomic, files

INPUT = "image_tensor"
_PATCH = 16


def outputs(found: Detections) -> dict[str, Tensor]:
    """Returns the batch of detections `found` as a dictionary of named output tensors.

    The names are those of the Object Detection API's exporter: `detection_boxes`,
    `detection_scores`, `detection_classes` and `num_detections`. As there, the padding rows have
    class 1.
    """
    values = (found.boxes, found.scores, tf.maximum(found.classes, 1.0), found.number)
    return dict(zip(detections.OUTPUTS, values, strict=True))


def detector(
    detect: Callable[[Tensor], Mapping[str, Tensor]],
    layout: records.Layout,
    usual_size: Sequence[int],
    fixed_size: Sequence[int | None],
) -> Serving:
    """Returns the `Serving` that exports a detector and lets `harness.predict` run it.

    Args:
        detect: Builds the named outputs for uint8 images of shape [batch, height, width, 3].
        layout: The classes, label map and masks of the TFRecords to calibrate or evaluate on.
        usual_size: The height and width of the sample images that an export is checked on.
        fixed_size: The input's height and width. None allows any size in that dimension.
    """
    size = [fixed or usual for fixed, usual in zip(fixed_size, usual_size, strict=True)]
    names = layout.label_map.names if layout.label_map else {}
    # These records are not trained on, so a bad object only needs a warning.
    layout = dataclasses.replace(layout, skips_bad_boxes=True)

    def sample(batch: int, random: np.random.Generator) -> dict[str, Any]:
        patches = random.integers(0, 200, (batch, *(-(-length // _PATCH) for length in size), 3))
        pixels = patches.repeat(_PATCH, 1).repeat(_PATCH, 2)[:, : size[0], : size[1]]
        return {INPUT: (pixels + random.integers(0, 56, pixels.shape)).astype(np.uint8)}

    def fitted(image: Tensor) -> Tensor:
        if not any(fixed_size):
            return image[None]
        sides = [fixed or tf.shape(image)[axis] for axis, fixed in enumerate(fixed_size)]
        return tf.cast(tf.round(tf.image.resize_bilinear(image[None], sides)), tf.uint8)

    def decode(features: Mapping[str, Tensor], key: Tensor) -> dict[str, Tensor]:
        return objects.for_scoring(features, *objects.decode(features, layout))

    def to_inputs(batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {INPUT: fitted(decode_rgb(batch["truth/image"][0]))}

    def from_records(flag: str, place: str, held_out: bool) -> tuple[Input, ToInputs]:
        return Input(FilePatterns(flag, place), layout.schema(), 1, decode), to_inputs

    load = predicting.image_loader(lambda encoded: fitted(decode_rgb(encoded)), INPUT)

    def answer(run: Runner, flags: Flags, operands: list[str]) -> Iterator[Answer]:
        pictures = _Pictures(flags, names)
        for operand in operands:
            paths = predicting.find_images(operand)
            if not paths and not image_files.is_image_name(Path(operand)):
                wanted, _ = from_records("the records", operand, True)
                batches = examples.each_record(wanted, lambda x: {**x, **to_inputs(x)})
                yield from _score(run, batches, layout, pictures, flags)
                continue
            paths = paths or [Path(operand)]
            for path, batch in zip(paths, load(paths), strict=True):
                encoded, _, (width, height), *_ = image_files.load(path)
                found = drawing.likely(
                    results.ImageDetections.of(run(batch), 0, (height, width)), flags.min_score
                )
                pictures.save(path.stem, encoded, found)
                line = "\t".join([str(path), *_described(found, names)])
                yield Answer(line, {"file": str(path), **_fields(found, names)})

    return Serving(
        sample,
        lambda inputs: detect(inputs[INPUT]),
        signature_keys={INPUT: "inputs"},
        free_axes={INPUT: [axis for axis, fixed in enumerate(fixed_size, 1) if not fixed]},
        align=detections.align,
        preprocessing={"pixels": "RGB from 0 to 255; the graph resizes and normalises them"},
        records=from_records,
        predictor=Predictor(answer, predicting.find_images, load),
    )


def _described(found: results.ImageDetections, names: Mapping[int, str]) -> Iterator[str]:
    for (x, y, across, down), score, label in zip(*found[1:4], strict=True):
        yield f"{names.get(label, label)} {score:.4f} at {x:.0f},{y:.0f} {across:.0f}x{down:.0f}"


def _fields(found: results.ImageDetections, names: Mapping[int, str]) -> dict[str, Any]:
    classes = [names.get(label, str(label)) for label in found.classes]
    return {"classes": classes, "scores": found.scores, "boxes": found.boxes}


def _score(
    run: Runner,
    batches: Iterator[Mapping[str, Any]],
    layout: records.Layout,
    pictures: "_Pictures",
    flags: Flags,
) -> Iterator[Answer]:
    """Runs an exported detector on TFRecords, and yields the results that `harness.predict` prints.

    It yields each record's detections if --output_file is set, and at the end COCO's summary of
    average precision and recall, for boxes and for any masks.

    Args:
        run: Runs the exported model on one batch of inputs.
        batches: The records, one per batch, each with the model's input and the `truth/` features.
        layout: Says which classes to evaluate, and whether there are masks.
        pictures: Saves each image with its detections drawn on it, if --output_dir is set.
        flags: The flags of `harness.predict`.
    """
    images = []
    for batch in batches:
        predictions = {**batch, **run({INPUT: batch[INPUT]})}
        images += scoring.rows(predictions, uses_areas=layout.needs_masks)
        found = results.ImageDetections.of(predictions, 0, images[-1]["size"])
        pictures.save(f"record-{len(images)}", batch["truth/image"][0], found)
        if flags.output_file:
            likely = drawing.likely(found, flags.min_score)
            yield Answer("", {"record": len(images), **_fields(likely, pictures.names)})
    for kind, title in (("bbox", "Boxes"), ("segm", "Masks"))[: 1 + layout.needs_masks]:
        yield Answer(f"{title}, on {len(images)} images:", {})
        yield Answer(scoring.score(images, layout.scored_classes, kind).summary, {})


class _Pictures:
    """Saves each image, with its detections drawn on it, in --output_dir if that is set.

    `flags` are those of `harness.predict`, whose --min_score is the lowest score to draw. `names`
    holds the class names by id.
    """

    def __init__(self, flags: Flags, names: Mapping[int, str]) -> None:
        self._directory = Path(flags.output_dir).expanduser() if flags.output_dir else None
        self._min_score, self.names = flags.min_score, names
        self._used: set[str] = set()

    def save(self, stem: str, encoded: bytes, found: results.ImageDetections) -> None:
        if self._directory is None:
            return
        stems = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        self._used.add(stem := next(name for name in stems if name not in self._used))
        files.make_directory(self._directory, "--output_dir")
        # The suffix prevents overwriting an input image that is in the same directory.
        with atomic.replacing(self._directory / f"{stem}.detections.png") as scratch:
            scratch.write_bytes(
                drawing.draw(encoded, drawing.likely(found, self._min_score), self.names)
            )
