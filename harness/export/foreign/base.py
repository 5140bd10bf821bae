"""Defines `ForeignModel`: a loaded ONNX or TFLite file, with what a manifest would say of it."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from harness.errors import InputError
from harness.export.graph.editable import Runner, reachable

# The narrowest type in which a model stores its weights or computes.
Precision = Literal["float32", "float16", "int8"]

# The ops of ONNX and TFLite, in capitals and without underscores, that only move or convert values.
_MOVERS = {
    *("CAST", "CONCAT", "CONCATENATION", "EXPANDDIMS", "FLATTEN", "IDENTITY", "PACK", "RESHAPE"),
    *("SLICE", "SPLIT", "SQUEEZE", "STRIDEDSLICE", "TRANSPOSE", "UNPACK", "UNSQUEEZE"),
}


class Port(NamedTuple):
    """An input or an output of a model."""

    name: str
    # Its key in the serving signature, or else its name.
    key: str
    dtype: str
    # None if even the rank is unknown.
    shape: list[int | None] | None


class ForeignModel(NamedTuple):
    """A model that is loaded in its runtime."""

    inputs: Sequence[Port]
    outputs: Sequence[Port]
    # Takes and returns arrays by the ports' names.
    run: Runner
    runtime: str
    size_bytes: int
    precision: Precision
    # For each input that indexes a table, such as an embedding, the number of rows.
    index_limits: Mapping[str, int]
    # The output that holds the result of a softmax, if any.
    scores: str | None

    def as_manifest(self) -> dict[str, Any]:
        """Returns the entries of a manifest that `harness.predict` needs to run the model."""
        if unknown := [port.name for port in self.inputs if port.shape is None]:
            raise InputError(
                f"--model: the file does not record the shape of its input {unknown[0]}. Export "
                "the model again, with the rank of each input."
            )
        shapes = [port.shape or [] for port in self.inputs]
        return {
            "inputs": [port._asdict() for port in self.inputs],
            "outputs": [port._asdict() for port in self.outputs],
            "batched": share_a_batch(shapes),
            "scores": self.scores or "",
            "assets": [],
        }


def share_a_batch(shapes: Iterable[Sequence[int | None] | None]) -> bool:
    """Returns whether dimension 0 of inputs with these shapes can be a batch of examples."""
    known = [shape for shape in shapes if shape is not None]
    return all(known) and len({shape[0] for shape in known} - {None}) < 2


def index_limits(
    inputs: Mapping[str, Any],
    ops: Iterable[tuple[str, Sequence[Any], Sequence[Any]]],
    lookups: Mapping[Any, int],
) -> dict[str, int]:
    """Returns, for each input whose values index a table, the number of rows of that table.

    Args:
        inputs: The tensor of each input, by name. A tensor is a name or a number.
        ops: The type, the input tensors and the output tensors of each op.
        lookups: The number of rows, for each tensor that an op uses as indices.
    """
    moved: dict[str, list[Any]] = collections.defaultdict(list)
    for kind, sources, results in ops:
        for source in sources if kind.upper().replace("_", "") in _MOVERS else ():
            moved[source] += results
    limits = {
        name: [lookups[x] for x in reachable([tensor], moved.__getitem__) if x in lookups]
        for name, tensor in inputs.items()
    }
    return {name: min(found) for name, found in limits.items() if found}
