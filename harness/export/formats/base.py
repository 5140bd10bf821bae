"""Defines `Format`, the interface through which an export format is written and run."""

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
    # For each of those nodes, its key in the serving signature.
    keys: Mapping[str, str]

    @classmethod
    def from_manifest(cls, manifest: Mapping[str, Any]) -> "Signature":
        """Returns the signature that an export's manifest records."""
        inputs, outputs = manifest["inputs"], manifest["outputs"]
        keys = {entry["name"]: entry["key"] for entry in inputs + outputs}
        return cls([x["name"] for x in inputs], [x["name"] for x in outputs], keys)


@dataclass(frozen=True)
class WriteOptions:
    """The arguments of `Format.write`: the graph, and how to quantize and store it.

    The format may modify `graph` in place. `keys` gives each input's and output's signature key,
    and `ranges` the calibrated range of each activation to quantize.
    """

    graph: Graph
    mode: Mode
    keys: Mapping[str, str]
    ranges: Mapping[str, Range]
    symmetric: bool
    as_text: bool


@dataclass(frozen=True)
class Format:
    """The functions and properties of one export format. Its module defines it as `FORMAT`."""

    # Writes the export to a path. It may return extra entries for the manifest.
    write: Callable[[WriteOptions, Path], Mapping[str, Any] | None]
    # Yields a function that runs a batch in the format's own runtime.
    opened: Callable[[Path, Signature], AbstractContextManager[Runner]]
    # Given the values of --symmetric and --use_qdq, says whether to calibrate without zero points.
    is_symmetric: Callable[[bool | None, bool], bool] = lambda asked, qdq: (
        qdq if asked is None else asked
    )
    # True if the format stores a matmul's weights as int8 only when its output is int8 too.
    quantizes_matmuls: bool = False
    # Converts a signature key into one that the format allows.
    key: Callable[[str], str] = lambda key: key
    # Given the mode and whether the ranges are signed, returns a sentence for the log on what
    # quantizing achieves, or None for the default sentence.
    gain: Callable[[Mode, bool], str | None] = lambda mode, is_signed: None


def require_fit(size: float, what: str) -> None:
    """Raises `InputError` if `size` bytes exceed the 2 GB file limit. `what` names the file."""
    if size > MAX_FILE_BYTES:
        raise InputError(
            f"{what} would take about {size / 1e9:.1f} GB, but such a file holds at most 2 GB. Use "
            "--format=saved_model, which has no limit, or a binary --format=graphdef with "
            "--quantize or --float16_weights."
        )
