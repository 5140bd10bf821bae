"""Reads the inputs and outputs of any TFLite file, and runs it in LiteRT.

TensorFlow 1's converter wrote no signature, so such a file is run through its tensors. A quantized
input or output is presented as float32: the real numbers that its integers stand for.
"""

import contextlib
import importlib.metadata
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from harness.compat import quiet_import
from harness.export import features
from harness.export.foreign.base import ForeignModel, Port, Precision, index_limits
from harness.export.graph.editable import Arrays
from harness.host import hardware

log = logging.getLogger(__name__)

# LiteRT's description of a tensor.
_Details = Mapping[str, Any]


@contextlib.contextmanager
def opened(path: Path) -> Iterator[ForeignModel]:
    """Loads a TFLite file. Of several signatures, it uses `serving_default` or else the first."""
    with quiet_import():
        interpreter = Interpreter(str(path), num_threads=hardware.usable_cores())
        # The ops are listed first, because allocating hands them to a delegate.
        ops = [
            (op["op_name"], op["inputs"].tolist(), op["outputs"].tolist())
            for op in interpreter._get_ops_details()
        ]
        tensors = {x["index"]: x for x in interpreter.get_tensor_details()}
        interpreter.allocate_tensors()
    if keys := sorted(interpreter.get_signature_list(), key=lambda x: x != "serving_default"):
        call = interpreter.get_signature_runner(keys[0])
        inputs, outputs = call.get_input_details(), call.get_output_details()
    else:
        inputs = {x["name"]: x for x in interpreter.get_input_details()}
        outputs = {x["name"]: x for x in interpreter.get_output_details()}
    clipped: set[str] = set()

    def run(batch: Arrays) -> Arrays:
        feeds = {key: _encoded(batch[x["name"]], x, clipped) for key, x in inputs.items()}
        results = call(**feeds) if keys else _invoke(interpreter, inputs, outputs, feeds)
        # A fused LSTM would otherwise start its next run from the state that this one left.
        interpreter.reset_all_variables()
        return {key: _decoded(results[key], x) for key, x in outputs.items()}

    # Tensors are numbered within a subgraph, and `ops` are those of the first.
    places = {x["name"]: x["index"] for x in inputs.values()} if len(keys) < 2 else {}
    softmaxes = {tensors[new[0]]["name"] for kind, _, new in ops if kind == "SOFTMAX"}
    yield ForeignModel(
        [_port(x["name"], key, x) for key, x in inputs.items()],
        [_port(key, key, x) for key, x in outputs.items()],
        run,
        f"LiteRT {importlib.metadata.version('ai_edge_litert')}",
        path.stat().st_size,
        _precision(tensors),
        index_limits(places, ops, _lookups(ops, tensors)),
        next((key for key, x in outputs.items() if x["name"] in softmaxes), None),
    )


def _invoke(
    interpreter: Any, inputs: Mapping[str, _Details], outputs: Mapping[str, _Details], feeds: Arrays
) -> Arrays:
    """Runs a model that has no signature, first resizing its inputs to fit `feeds`."""
    for current in interpreter.get_input_details():
        if tuple(current["shape"]) != (shape := feeds[current["name"]].shape):
            interpreter.resize_tensor_input(current["index"], shape)
    interpreter.allocate_tensors()
    for name, details in inputs.items():
        interpreter.set_tensor(details["index"], feeds[name])
    interpreter.invoke()
    return {name: interpreter.get_tensor(details["index"]) for name, details in outputs.items()}


def _port(name: str, key: str, details: _Details) -> Port:
    dtype = np.dtype(np.float32 if details["quantization"][0] else details["dtype"])
    shape = [int(size) if size > 0 else None for size in details["shape_signature"]]
    return Port(name, key, "string" if dtype.kind in "SO" else dtype.name, shape)


def _encoded(value: Any, details: _Details, clipped: set[str]) -> Any:
    """Returns the array to feed to an input, which is quantized if the input is.

    `clipped` holds the names of the inputs whose range has been warned about, and is added to.
    """
    scale, zero = details["quantization"]
    if not scale or value.dtype == details["dtype"]:
        return value if value.dtype == object else value.astype(details["dtype"], copy=False)
    codes, limits = np.round(value / scale) + zero, np.iinfo(details["dtype"])
    kept = codes.clip(limits.min, limits.max)
    if np.mean(np.abs(codes - kept) > 1) > 0.1 and details["name"] not in clipped:
        clipped.add(details["name"])
        log.warning(
            "the quantized input %s holds real numbers from %.3g to %.3g, and over a tenth of the "
            "given values are clipped to that range. Scale them as for the float model.",
            details["name"],
            *(scale * (code - zero) for code in (limits.min, limits.max)),
        )
    return kept.astype(details["dtype"])


def _decoded(value: Any, details: _Details) -> Any:
    scale, zero = details["quantization"]
    if value.dtype.kind == "S":
        return features.as_array(value, "string")
    return (value.astype(np.float32) - zero) * np.float32(scale) if scale else value


def _lookups(ops: list[Any], tensors: Mapping[int, _Details]) -> dict[int, int]:
    """Returns the number of rows to choose from, for each tensor that a lookup takes as indices."""
    found: dict[int, int] = {}
    for kind, sources, _ in ops:
        if kind in ("GATHER", "EMBEDDING_LOOKUP"):
            table, indices = sources[:2] if kind == "GATHER" else sources[1::-1]
            rows = int(tensors[table]["shape"][0])
            found[indices] = min(rows, found.get(indices, rows))
    return found


def _precision(tensors: Mapping[int, _Details]) -> Precision:
    if any(len(x["quantization_parameters"]["scales"]) for x in tensors.values()):
        return "int8"
    return "float16" if any(x["dtype"] == np.float16 for x in tensors.values()) else "float32"
