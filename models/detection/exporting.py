"""Defines and reads the flags of `harness.freeze` that apply to both detectors."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.checkpoints.info import CheckpointInfo
from harness.cli.flagset import Flags, FlagSet
from harness.errors import InputError
from harness.models.detection.label_map import LabelMap
from harness.models.manifests import invalid_manifest

_DIMENSION = r"\s*(-1|[1-9]\d{0,3})\s*"


def define_flags(flags: FlagSet) -> None:
    """Defines the flags of `harness.freeze` that SSD and Mask R-CNN share."""
    flags.group("Detectors")
    flags.input_file(
        "label_map_path",
        "Label map with the class names for harness.predict. Default: the one used in training.",
    )
    flags.text(
        "input_shape",
        None,
        "Input shape as BATCH,HEIGHT,WIDTH,3; -1 allows any size. Default: -1,-1,-1,3.",
    )
    flags.choice(
        "input_type",
        "image_tensor",
        ("image_tensor",),
        "Input type. Only image_tensor is supported.",
    )
    flags.alias("trained_checkpoint_prefix", "checkpoint")


def require_as_trained(found: CheckpointInfo, config: Mapping[str, Any], flags: str) -> None:
    """Raises `InputError` if an export would change a setting that the weights were trained with.

    Anchors and box encodings are not variables, so restoring the checkpoint would not detect a
    change.

    Args:
        found: The checkpoint.
        config: The settings that the export would use.
        flags: How the error names the source of those settings.
    """
    for name, trained in found.config.items() if found.model else ():
        if config.get(name) != trained:
            raise InputError(
                f"{found.prefix} was trained with {name} {trained}, but {flags} would make that "
                f"{config.get(name)}, which gives wrong detections. Remove that setting from "
                f"{flags}; the checkpoint records the right value."
            )


def names_and_size(serving: Mapping[str, Any]) -> tuple[LabelMap | None, list[int | None]]:
    """Returns the label map, and the [height, width] of the input, for exporting a detector.

    `serving` is the dictionary of export settings: the `serving` section of a checkpoint's
    manifest, updated from the flags. The label map is None if it has none, and a height or width is
    None if the export accepts any.
    """
    size = serving.get("input_size", [None] * 2)
    if not (stored := serving.get("classes")):
        return None, size
    try:
        names = {int(number): str(name) for number, name in stored["names"].items()}
        return LabelMap(names, {text: int(number) for text, number in stored["ids"].items()}), size
    except (AttributeError, LookupError, TypeError, ValueError):
        raise invalid_manifest("list of classes") from None


def settings(flags: Flags) -> dict[str, Any]:
    """Returns the export settings that --label_map_path and --input_shape give, as a dictionary.

    The first flag gives the key `classes`, and the second `batch_size` and `input_size`, with None
    for a dimension of any size. An unset flag adds no key, so that the result can be merged over
    the settings that the checkpoint's manifest stores.
    """
    found: dict[str, Any] = {}
    if flags.label_map_path:
        path = Path(flags.label_map_path).expanduser()
        found["classes"] = LabelMap.read(path, "--label_map_path").to_json()
    if flags.input_shape:
        if not (
            shape := re.fullmatch(
                rf"{_DIMENSION},{_DIMENSION},{_DIMENSION},\s*3\s*", flags.input_shape
            )
        ):
            raise InputError(
                f"--input_shape={flags.input_shape} is not valid. Pass BATCH,HEIGHT,WIDTH,3, such "
                "as 1,480,640,3. Use -1 for a dimension of any size."
            )
        found["batch_size"], *found["input_size"] = (
            None if size == "-1" else int(size) for size in shape.groups()
        )
    return found
