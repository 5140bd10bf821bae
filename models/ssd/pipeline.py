"""Parses a `pipeline.config`, and reports each unsupported or invalid field with its line."""

import functools
import glob
import logging
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.models.detection import backbones, label_map
from harness.models.detection.text_protos import MAX_BYTES, Source, choice
from harness.models.manifests import invalid_manifest
from harness.models.ssd import schema
from harness.storage import files

log = logging.getLogger(__name__)

ARCH_OF_TYPE = {f"ssd_{arch}_v1_fpn": arch for arch in backbones.ARCHS}
MAX_SIDE, MAX_ANCHORS_PER_CELL = 4096, 100
_FAULTS_SHOWN = 8
_SSD = "model.ssd"
_ANCHORS = f"{_SSD}.anchor_generator.multiscale_anchor_generator"
_EXTRACTOR = f"{_SSD}.feature_extractor"
_PREDICTOR = f"{_SSD}.box_predictor.weight_shared_convolutional_box_predictor"
_NMS = f"{_SSD}.post_processing.batch_non_max_suppression"
_MATCHER = f"{_SSD}.matcher.argmax_matcher"
_MOMENTUM = "train_config.optimizer.momentum_optimizer"
_TINY = 1e-12
# The allowed range of numeric fields, by field name. All other numbers must be at least 0.
_RANGES: dict[str, tuple[float, float]] = {
    **dict.fromkeys(("class_prediction_bias_init", "mean", "score_threshold"), (-1e30, 1e30)),
    **dict.fromkeys(("height", "width"), (32, MAX_SIDE)),
    **dict.fromkeys(("min_level", "max_level"), (2, 10)),
    **dict.fromkeys(("batch_size", "sample_1_of_n_examples"), (1, 1 << 20)),
    **dict.fromkeys(("max_total_detections", "max_detections_per_class"), (1, 10000)),
    **dict.fromkeys(("additional_layer_depth", "max_number_of_boxes"), (1, 1 << 14)),
    **dict.fromkeys(("kernel_size", "scales_per_octave"), (1, 15)),
    **dict.fromkeys(("y_scale", "x_scale", "height_scale", "width_scale", "delta"), (_TINY, 1e6)),
    **dict.fromkeys(("anchor_scale", "aspect_ratios", "logit_scale", "epsilon"), (_TINY, 1e6)),
    **dict.fromkeys(("min_aspect_ratio", "max_aspect_ratio"), (_TINY, 1e6)),
    **dict.fromkeys(
        ("matched_threshold", "unmatched_threshold", "min_area", "max_area"), (_TINY, 1)
    ),
    **dict.fromkeys(("iou_threshold", "alpha", "decay", "momentum_optimizer_value"), (0, 1)),
    **dict.fromkeys(("min_object_covered", "overlap_thresh", "random_coef"), (0, 1)),
    **dict.fromkeys(("probability", "color_ordering"), (0, 1)),
    "num_classes": (1, label_map.MAX_ID),
    "depth": (0, 1 << 14),
    "num_layers_before_predictor": (0, 64),
}
_REQUIRED = (
    f"{_SSD}.num_classes",
    f"{_SSD}.image_resizer.fixed_shape_resizer",
    f"{_SSD}.box_coder.faster_rcnn_box_coder",
    f"{_SSD}.loss.localization_loss.weighted_smooth_l1",
    f"{_ANCHORS}.aspect_ratios",
    _MATCHER,
    _NMS,
    *(f"{part}.conv_hyperparams.batch_norm" for part in (_EXTRACTOR, _PREDICTOR)),
)

# Messages that hold one of several alternatives.
_CHOICES = ("learning_rate", "classification_loss", "initializer")

Fault = tuple[str, str]


class Pipeline:
    """A parsed `pipeline.config`, whose protobuf is the attribute `message`.

    The constructor validates the `model` section, and `check_use` validates the other sections.

    Args:
        sources: The config's text, followed by any overrides.
        folder: The directory of the config file, in which relative paths are also looked up.
    """

    def __init__(self, sources: Sequence[Source], folder: Path | None = None) -> None:
        self.message, self._folder, self._where = schema.Pipeline(), folder, sources[0].where
        self._places: dict[str, str] = {}
        for source in sources:
            fields = source.merge_into(part := schema.Pipeline())
            self._places.update({path: f"{source.where}, line {line}" for path, line in fields})
            _lay_over(self.message, part)
        self._require_architecture()
        self._refuse([*self._unknown(_SSD), *self._bad_values(self.message.model.ssd, _SSD)])
        self._refuse(list(self._model_faults()))

    @classmethod
    def read(cls, path: str, override: str | None) -> "Pipeline":
        """Parses the config file at `path`, and then applies `override` to it.

        `override` is the protobuf text of --config_override, or None. Its fields replace the
        file's.
        """
        flag, file = "--pipeline_config_path", Path(path).expanduser()
        sources = [Source("\n".join(files.read_lines(file, flag, MAX_BYTES)), f"{flag}: {file}")]
        return cls([*sources, Source(override or "", "--config_override")], file.parent)

    @classmethod
    def stored(cls, serving: Mapping[str, Any], override: str | None = None) -> "Pipeline":
        """Parses the config that a checkpoint's manifest stores in its section `serving`.

        `override` is the protobuf text of --config_override, whose fields replace the stored ones.
        """
        if not isinstance(text := serving.get("pipeline"), str):
            raise invalid_manifest("pipeline config")
        return cls(
            [Source(text, "the checkpoint's manifest"), Source(override or "", "--config_override")]
        )

    def check_use(self, trains: bool) -> None:
        """Validates the evaluation sections, and the training sections too if `trains` is set.

        Unsupported or invalid fields raise `InputError`, with their line numbers. Fields that are
        harmless but have no effect here only get a warning.
        """
        sections = [
            name for name in schema.FIELDS if name != "model" and (trains or "eval" in name)
        ]
        faults = [fault for name in sections for fault in self._unknown(name)]
        faults += [
            (x, "is not supported") for x in self._places if "." not in x and x not in schema.FIELDS
        ]
        for field, value in self.message.ListFields():
            for part in _each(value) if field.name in sections else ():
                faults += self._bad_values(part, field.name)
        if set(self.message.eval_config.metrics_set) - {"coco_detection_metrics"}:
            faults.append(("eval_config.metrics_set", 'may only be "coco_detection_metrics"'))
        self._refuse(faults or list(self._training_faults() if trains else ()))
        unknown = (path for path in self._places if _first_unknown(path) == path)
        if idle := sorted({x.rpartition(".")[2] for x in unknown} & schema.HARMLESS):
            log.warning("%s: these fields have no effect here: %s.", self._where, ", ".join(idle))

    def locate(self, path: str) -> str:
        """Returns where to find a file, pattern or checkpoint prefix that the config names.

        If `path` matches nothing from the working directory, but does from the config file's
        folder, it is joined to that folder. Otherwise it is returned unchanged.
        """
        if self._folder is None or not path or _exists(path):
            return path
        return str(self._folder / path) if _exists(str(self._folder / path)) else path

    def error(self, path: str, problem: str) -> InputError:
        """Returns an `InputError` that names the field at dotted `path`, its line and `problem`."""
        return InputError(self._describe((path, problem)))

    def _describe(self, fault: Fault) -> str:
        path, problem = fault
        parents = (path.rsplit(".", depth)[0] for depth in range(path.count(".") + 1))
        place = next((self._places[x] for x in parents if x in self._places), self._where)
        return f"{place}: {path} {problem}."

    def _refuse(self, faults: Sequence[Fault]) -> None:
        if faults:
            shown = map(self._describe, list(dict.fromkeys(faults))[:_FAULTS_SHOWN])
            raise InputError(
                "\n".join(shown) + " Correct the config; docs/models/ssd.md lists the supported "
                "fields. To use other features, run the Object Detection API itself with the same "
                "flags: 'python -m harness.legacy object_detection/model_main.py'."
            )

    def _require_architecture(self) -> None:
        kind = self.message.model.ssd.feature_extractor.type
        other = next((x for x in self._places if re.fullmatch(r"model\.(?!ssd$)\w+", x)), None)
        if other or kind not in ARCH_OF_TYPE:
            found = "is another architecture" if other else f"is {kind!r}" if kind else "is missing"
            raise self.error(
                other or f"{_EXTRACTOR}.type",
                f"{found}. harness.ssd only supports model.ssd with the feature_extractor types "
                f"{', '.join(ARCH_OF_TYPE)}. Use one of those, or harness.mask_rcnn for NVIDIA's "
                "Mask R-CNN",
            )

    def _unknown(self, section: str) -> Iterator[Fault]:
        for path in self._places:
            is_new = path.startswith(f"{section}.") and _first_unknown(path) == path
            if is_new and path.rpartition(".")[2] not in schema.HARMLESS:
                yield path, "is not supported"

    def _bad_values(self, message: Any, parent: str) -> Iterator[Fault]:
        for field, content in message.ListFields():
            path = f"{parent}.{field.name}"
            is_fixed = field.name in schema.ONLY_DEFAULT or path == f"{_PREDICTOR}.score_converter"
            low, high = _RANGES.get(field.name, (0, 1e30))
            for value in _each(content):
                if field.message_type:
                    yield from self._bad_values(value, path)
                elif is_fixed and value != field.default_value:
                    shown = choice(message, field.name) if field.enum_type else str(value).lower()
                    yield path, f"is {shown}, which is not supported"
                elif type(value) in (int, float) and not (
                    math.isfinite(value) and low <= value <= high
                ):
                    yield path, f"is {value:g}, and must be from {low:g} to {high:g}"

    def _at(self, path: str) -> Any:
        return functools.reduce(getattr, path.split("."), self.message)

    def _one_of(self, path: str) -> Iterator[Fault]:
        if len(self._at(path).ListFields()) != 1:
            yield path, f"must set one of {', '.join(self._at(path).DESCRIPTOR.fields_by_name)}"

    def _model_faults(self) -> Iterator[Fault]:
        yield from ((path, "is missing") for path in _REQUIRED if not self._is_set(path))
        yield from self._one_of(f"{_SSD}.loss.classification_loss")
        for part in (_EXTRACTOR, _PREDICTOR):
            yield from self._one_of(f"{part}.conv_hyperparams.initializer")
            if not self._at(f"{part}.conv_hyperparams.batch_norm.scale"):
                yield f"{part}.conv_hyperparams.batch_norm.scale", "must be true"
        anchors, pyramid, predictor = map(self._at, (_ANCHORS, f"{_EXTRACTOR}.fpn", _PREDICTOR))
        if (anchors.min_level, anchors.max_level) != (pyramid.min_level, pyramid.max_level):
            yield _ANCHORS, "must have the same min_level and max_level as feature_extractor.fpn"
        if pyramid.min_level > min(pyramid.max_level, 5):
            yield f"{_EXTRACTOR}.fpn.min_level", "must be at most 5, and at most max_level"
        if len(anchors.aspect_ratios) * anchors.scales_per_octave > MAX_ANCHORS_PER_CELL:
            yield _ANCHORS, f"is over the limit of {MAX_ANCHORS_PER_CELL} anchors per cell"
        if predictor.num_layers_before_predictor and not predictor.depth:
            yield f"{_PREDICTOR}.depth", "is missing"
        if self._at(_MATCHER).unmatched_threshold > self._at(_MATCHER).matched_threshold:
            yield f"{_MATCHER}.unmatched_threshold", "exceeds matched_threshold"

    def _training_faults(self) -> Iterator[Fault]:
        training, path = self.message.train_config, f"{_MOMENTUM}.learning_rate"
        yield from self._one_of(path)
        if self.message.train_input_reader.sample_1_of_n_examples != 1:
            yield "train_input_reader.sample_1_of_n_examples", "may only be 1"
        cosine = self._at(path).cosine_decay_learning_rate
        manual = self._at(path).manual_step_learning_rate
        cosine_path = f"{path}.cosine_decay_learning_rate"
        if cosine.total_steps < cosine.warmup_steps:
            yield f"{cosine_path}.total_steps", "is below warmup_steps"
        if cosine.warmup_steps and cosine.learning_rate_base < cosine.warmup_learning_rate:
            yield f"{cosine_path}.warmup_learning_rate", "exceeds learning_rate_base"
        steps = [0, *(entry.step for entry in manual.schedule)]
        if steps != sorted(set(steps)):
            yield f"{path}.manual_step_learning_rate.schedule", "needs increasing steps above 0"
        if training.fine_tune_checkpoint_type not in ("", "classification", "detection"):
            yield (
                "train_config.fine_tune_checkpoint_type",
                'must be "classification" or "detection"',
            )
        for option in training.data_augmentation_options:
            path = "train_config.data_augmentation_options"
            if len(option.ListFields()) != 1:
                yield path, "must have exactly one augmentation in each entry"
            for step, settings in option.ListFields():
                for low in (x for x in step.message_type.fields_by_name if x.startswith("min")):
                    if getattr(settings, low) > getattr(settings, f"max{low[3:]}", math.inf):
                        yield f"{path}.{step.name}", "has a minimum above its maximum"
            if option.random_adjust_hue.max_delta > 1:
                yield f"{path}.random_adjust_hue.max_delta", "must be at most 1"
        for name in ("freeze_variables", "update_trainable_variables"):
            for pattern in getattr(training, name):
                try:
                    re.compile(pattern)
                except re.error as error:
                    yield f"train_config.{name}", f"is not a regular expression ({error})"

    def _is_set(self, path: str) -> bool:
        parent, _, name = path.rpartition(".")
        return any(field.name == name for field, _ in self._at(parent).ListFields())


def _exists(path: str) -> bool:
    """Returns whether `path` is an existing file, a matching pattern or a checkpoint prefix."""
    return any(os.path.exists(name) or glob.glob(name) for name in (path, f"{path}.index"))


def _each(content: Any) -> list[Any]:
    return list(content) if hasattr(content, "extend") else [content]


def _first_unknown(path: str) -> str | None:
    known: Any = schema.FIELDS
    names = path.split(".")
    for depth, name in enumerate(names, 1):
        if not isinstance(known, dict) or name not in known:
            return ".".join(names[:depth])
        known = known[name][0] if isinstance(known[name], list) else known[name]
    return None


def _lay_over(message: Any, other: Any) -> None:
    """Overrides the fields of the protobuf `message`, in place, with those that are set in `other`.

    Unlike protobuf's merge, it replaces repeated fields and alternatives (such as the kind of
    learning rate), and it updates the first `eval_input_reader` instead of adding another.
    """
    for field, value in other.ListFields():
        own = getattr(message, field.name)
        if field.name == "eval_input_reader" and own:
            _lay_over(own[0], value[0])
        elif hasattr(own, "extend"):
            del own[:]
            own.extend(value)
        elif not field.message_type:
            setattr(message, field.name, value)
        else:
            if field.name in _CHOICES and not all(
                own.HasField(x.name) for x, _ in value.ListFields()
            ):
                own.Clear()
            own.SetInParent()
            _lay_over(own, value)
