"""Builds SSD's training and evaluation inputs from the readers in its pipeline.config."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.cli.flagset import Flags
from harness.data.discovery import FilePatterns
from harness.data.input import Input, Scorer
from harness.logs.dllogger import print_line
from harness.models.detection import drawing, label_map, scoring
from harness.models.detection.label_map import LabelMap
from harness.models.detection.records import Layout
from harness.models.images.datasets import Synthetic
from harness.models.ssd import logs
from harness.models.ssd.config import SsdConfig
from harness.models.ssd.pipeline import Pipeline


class Reader:
    """Finds the TFRecords and label map of one input reader of a pipeline.config.

    `for_training` and `for_evaluation` then return the `Input` that reads those records.

    Args:
        pipeline: The parsed pipeline.config.
        flags: The parsed flags, whose paths override the pipeline's.
        role: "train" for `train_input_reader`, or "eval" for the first `eval_input_reader`.
    """

    def __init__(self, pipeline: Pipeline, flags: Flags, role: str) -> None:
        self._pipeline, self._flags, name = pipeline, flags, f"{role}_input_reader"
        message = getattr(pipeline.message, name)
        self._message = message if role == "train" else message[0] if message else message.add()
        listed = ",".join(map(pipeline.locate, self._message.tf_record_input_reader.input_path))
        if given := flags[f"{role}_input_path"].value:
            self._files = FilePatterns(f"--{role}_input_path", given)
        elif listed:
            self._files = FilePatterns(f"{name}'s input_path", listed)
        else:
            raise pipeline.error(
                name,
                "names no records. Set its tf_record_input_reader.input_path, or pass "
                f"--{role}_input_path",
            )
        self.label_map = self._read_label_map(name)

    def for_training(self, config: SsdConfig) -> Input:
        """Returns the training `Input`, which augments images and computes anchor targets."""
        training, most = self._pipeline.message.train_config, self._message.max_number_of_boxes
        layout = self._layout(config, most)

        def decode(features: Mapping[str, Any], key: Any) -> Mapping[str, Any]:
            from harness.models.ssd import inputs

            return inputs.for_training(
                features, key, config, layout, training.data_augmentation_options
            )

        return Input(
            self._files, layout.schema(), self._flags.batch_size or training.batch_size, decode
        )

    def for_evaluation(self, config: SsdConfig, every: int | None) -> Input:
        """Returns the evaluation `Input`, which reads only one in `every` records.

        If `every` is None, the reader's `sample_1_of_n_examples` is used.
        """
        settings, layout = self._pipeline.message.eval_config, self._layout(config, None)

        def decode(features: Mapping[str, Any], key: Any) -> Mapping[str, Any]:
            from harness.models.ssd import inputs

            return inputs.for_evaluation(features, config, layout)

        scorer, every = _scorer(layout, settings), every or self._message.sample_1_of_n_examples
        return Input(
            self._files, layout.schema(), settings.batch_size, decode, scorer, eval_stride=every
        )

    def _layout(self, config: SsdConfig, most: int | None) -> Layout:
        skips = self._flags.skip_bad_boxes
        return Layout(
            config.ssd.num_classes, self.label_map, skips_bad_boxes=skips, max_objects=most
        )

    def _read_label_map(self, name: str) -> LabelMap | None:
        if self._flags.label_map_path:
            return LabelMap.read(Path(self._flags.label_map_path).expanduser(), "--label_map_path")
        if path := self._message.label_map_path:
            return LabelMap.read(self._pipeline.locate(path), f"{name}'s label_map_path")
        return label_map.beside(self._files)


def benchmark_input(flags: Flags) -> Input:
    """Returns the input of the inference benchmark.

    Its records only set the number of images. The `model_fn` generates random pixels.
    """
    wanted = Synthetic(flags.warmup_iters + flags.benchmark_iters).input(flags.batch_size or 1)
    scorer = Scorer(lambda predictions: [], lambda rows, directory: {})
    return dataclasses.replace(wanted, scorer=scorer)


def _scorer(layout: Layout, settings: Any) -> Scorer:
    names = layout.label_map.names if layout.label_map else {}
    keys = [logs.PREFIX + key for key in logs.KEYS]

    def conclude(images: list[Any], directory: Path | None) -> dict[str, float]:
        scores = scoring.score(images, layout.scored_classes, "bbox")
        print_line(scores.summary)
        found = dict(zip(keys, scores.statistics, strict=True))
        for label, value in (
            scores.by_class.items() if settings.include_metrics_per_category else ()
        ):
            found[f"{logs.PREFIX}PerformanceByCategory/mAP/{names.get(label, label)}"] = value
        return found

    limits = (settings.min_score_threshold, settings.max_num_boxes_to_visualize or None)
    return Scorer(
        lambda predictions: scoring.rows(predictions, uses_areas=False),
        conclude,
        keys,
        lambda predictions, row: drawing.from_predictions(predictions, row, names, *limits),
        settings.num_visualizations,
    )
