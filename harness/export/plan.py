"""What a format's writer is asked for, and what its reader must be told."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from harness.errors import InputError
from harness.export.calibration import Range
from harness.export.graph import Graph

MAX_FILE_BYTES = 2**31 - 2**24

Mode = Literal["float32", "float16_weights", "int8_weights", "int8_calibrated", "int8_trained"]


class Ends(NamedTuple):
    inputs: Sequence[str]
    outputs: Sequence[str]
    # A signature's key for each of those nodes.
    keys: Mapping[str, str]


@dataclass(frozen=True)
class Plan:
    """A writer may change the graph."""

    graph: Graph
    mode: Mode
    keys: Mapping[str, str]
    ranges: Mapping[str, Range]
    symmetric: bool
    as_text: bool


def require_fit(size: float, what: str) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(
            f"{what} would take about {size / 1e9:.1f} GB, and such a file holds at most 2 GB. Use "
            "--format=saved_model, which has no limit, or a binary GraphDef with --quantize or "
            "--float16_weights."
        )
