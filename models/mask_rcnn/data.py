"""Builds Mask R-CNN's training and evaluation inputs, and computes its COCO metrics."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.cli.flagset import Flags, require
from harness.data.discovery import FilePatterns
from harness.data.input import Input, Scorer
from harness.errors import InputError
from harness.logs.dllogger import print_line
from harness.models.detection import coco_files, drawing, label_map, scoring
from harness.models.detection.converting import Collection
from harness.models.detection.label_map import LabelMap
from harness.models.detection.records import Layout
from harness.models.mask_rcnn.config import MAX_OBJECTS, Params

_PICTURES, _DRAWN_FROM = 10, 0.5


def layout(params: Params, names: LabelMap | None) -> Layout:
    """Returns the `Layout` that says which classes TFRecords may hold, and if they need masks.

    `params` holds the model's hyperparameters, and `names` is the label map, if there is one.
    """
    most = params.num_classes - 1 if params.use_category else label_map.MAX_ID
    return Layout(
        most,
        names,
        prefers_text=False,
        needs_masks=params.include_mask,
        has_classes=params.use_category,
    )


class Data:
    """Finds a job's TFRecords and label map, and builds its training and evaluation `Input`s.

    Args:
        flags: The parsed flags. The training files are needed only with --do_train.
        params: The model's hyperparameters.
        evaluates: Whether the job evaluates, and so needs --validation_file_pattern.
    """

    def __init__(self, flags: Flags, params: Params, evaluates: bool) -> None:
        self._flags, self._params = flags, params
        self._training = _files(flags, "training_file_pattern") if flags.do_train else None
        self._validation = _files(flags, "validation_file_pattern") if evaluates else None
        self._instances: Collection | None = None
        if evaluates and flags.val_json_file and not flags.include_groundtruth_in_features:
            self._instances = _instances(flags.val_json_file, params.include_mask)
        self.names = self._label_map()
        self._layout = dataclasses.replace(
            layout(params, self.names), skips_bad_boxes=flags.skip_bad_boxes
        )

    def for_training(self) -> Input | None:
        """Returns the training `Input`, or None if the job does not train."""
        if self._training is None:
            return None
        limited, flags = dataclasses.replace(self._layout, max_objects=MAX_OBJECTS), self._flags

        def decode(features: Mapping[str, Any], key: Any) -> Mapping[str, Any]:
            from harness.models.mask_rcnn import inputs

            return inputs.for_training(features, key, self._params, limited)

        return Input(
            self._training,
            limited.schema(),
            flags.train_batch_size,
            decode,
            repeats_first_batch=flags.use_fake_data,
        )

    def for_evaluation(self) -> Input | None:
        """Returns the evaluation `Input`, with COCO's metrics, or None if nothing is evaluated."""
        if self._validation is None:
            return None
        # An instances file has the masks, so the records need none.
        needs_masks = self._params.include_mask and self._instances is None
        read = dataclasses.replace(self._layout, needs_masks=needs_masks)

        def decode(features: Mapping[str, Any], key: Any) -> Mapping[str, Any]:
            from harness.models.mask_rcnn import inputs

            return inputs.for_evaluation(features, self._params, read)

        return Input(
            self._validation, read.schema(), self._flags.eval_batch_size, decode, self._scorer()
        )

    def _label_map(self) -> LabelMap | None:
        if path := self._flags.label_map_path:
            return LabelMap.read(Path(path).expanduser(), "--label_map_path")
        files = self._training or self._validation
        beside = label_map.beside(files) if files else None
        return beside or (self._instances.classes if self._instances else None)

    def _scorer(self) -> Scorer:
        flags, has_classes = self._flags, self._params.use_category
        kinds = {"": "bbox", "mask_": "segm"} if self._params.include_mask else {"": "bbox"}
        names = self.names.names if self.names and has_classes else {}

        def conclude(images: list[Any], directory: Path | None) -> dict[str, float]:
            images, found = images[: flags.eval_samples], dict[str, float]()
            if self._instances:
                images = scoring.with_truth_of(images, self._instances, has_classes)
            for prefix, kind in kinds.items():
                scores = scoring.score(images, self._layout.scored_classes, kind)
                print_line(scores.summary)
                found.update(
                    zip((prefix + name for name in scoring.NAMES), scores.statistics, strict=True)
                )
            return found

        return Scorer(
            lambda predictions: scoring.rows(predictions, uses_areas=True),
            conclude,
            [prefix + name for prefix in kinds for name in scoring.NAMES],
            lambda predictions, row: drawing.from_predictions(
                predictions, row, names, _DRAWN_FROM, None
            ),
            _PICTURES * flags.visualize_images_summary,
        )


def _instances(path: str, with_masks: bool) -> Collection:
    found = coco_files.read(path, "", with_masks, "--val_json_file")
    objects = [each for image in found.images for each in image.objects]
    if with_masks and objects and not any(each.outline for each in objects):
        raise InputError(
            f"--val_json_file: {path} has no segmentations to evaluate the masks against. Pass a "
            "file with segmentations, or remove --val_json_file to use the masks in the records."
        )
    return found


def _files(flags: Flags, name: str) -> FilePatterns:
    require(flags, name)
    return FilePatterns(f"--{name}", getattr(flags, name))
