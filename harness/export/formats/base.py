"""`Format`: how an export is written and run, and the rules that the format sets."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from harness.errors import InputError
from harness.export.graph.editable import Graph, Runner
from harness.export.quantization.calibration import Range

MAX_FILE_BYTES = 2**31 - 2**24

Mode = Literal["float32", "float16_weights", "int8_weights", "int8_calibrated", "int8_trained"]


class Signature(NamedTuple):
    """The names of an export's input and output nodes."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    # A signature's key for each of those nodes.
    keys: Mapping[str, str]


@dataclass(frozen=True)
class WriteOptions:
    """What a format is asked to write. It may change the graph."""

    graph: Graph
    mode: Mode
    keys: Mapping[str, str]
    ranges: Mapping[str, Range]
    symmetric: bool
    as_text: bool


@dataclass(frozen=True)
class Format:
    """One export format. Its module holds it as `FORMAT`."""

    # It may return entries for the manifest.
    write: Callable[[WriteOptions, Path], Mapping[str, Any] | None]
    # Yields a function that runs a batch in the format's own runtime.
    opened: Callable[[Path, Signature], AbstractContextManager[Runner]]
    # Whether ranges are calibrated without zero points, given --symmetric and --use_qdq.
    is_symmetric: Callable[[bool | None, bool], bool] = lambda asked, qdq: (
        qdq if asked is None else asked
    )
    # Set if a matrix is stored as int8 only when the result of its product is int8 too.
    quantizes_products: bool = False
    # What a key of the signature becomes.
    key: Callable[[str], str] = lambda key: key
    # A sentence on what quantizing gains, given the mode and whether its ranges are signed.
    gain: Callable[[Mode, bool], str | None] = lambda mode, is_signed: None


def require_fit(size: float, what: str) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(
            f"{what} would take about {size / 1e9:.1f} GB, and such a file holds at most 2 GB. Use "
            "--format=saved_model, which has no limit, or a binary GraphDef with --quantize or "
            "--float16_weights."
        )
