"""The flags of `harness.freeze` that both detectors read."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.checkpoints.info import CheckpointInfo
from harness.cli.flagset import Flags, FlagSet
from harness.errors import InputError
from harness.models.detection.label_map import LabelMap

_SIDE = r"\s*(-1|[1-9]\d{0,3})\s*"


def define_flags(flags: FlagSet) -> None:
    flags.group("Detectors")
    flags.input_file("label_map_path", "Class names for harness.predict. Default: the run's.")
    flags.text(
        "input_shape", None, "Batch, height, width and 3, with -1 for any. Default: -1,-1,-1,3."
    )
    flags.choice("input_type", "image_tensor", ("image_tensor",), "The only kind of input.")
    flags.alias("trained_checkpoint_prefix", "checkpoint")


def require_as_trained(found: CheckpointInfo, config: Mapping[str, Any], flags: str) -> None:
    """Anchors and box codes are not among the weights, so no shape would give a change away."""
    for name, trained in found.config.items() if found.model else ():
        if config.get(name) != trained:
            raise InputError(
                f"{found.prefix} was trained with {name} {trained}, and {flags} would make that "
                f"{config.get(name)}. Drop the change: the checkpoint states its own settings."
            )


def settings(flags: Flags) -> dict[str, Any]:
    """For `Job.serving`."""
    found: dict[str, Any] = {}
    if flags.label_map_path:
        path = Path(flags.label_map_path).expanduser()
        found["classes"] = LabelMap.read(path, "--label_map_path").to_json()
    if flags.input_shape:
        if not (shape := re.fullmatch(rf"{_SIDE},{_SIDE},{_SIDE},\s*3\s*", flags.input_shape)):
            raise InputError(f"--input_shape={flags.input_shape} is not valid. Write 1,480,640,3.")
        found["batch_size"], *found["input_size"] = (
            None if side == "-1" else int(side) for side in shape.groups()
        )
    return found
