"""Reads the inputs and outputs of any ONNX file, and runs it in ONNX Runtime."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnxruntime

from harness.errors import InputError
from harness.export.foreign.base import ForeignModel, Port, Precision, index_limits
from harness.export.formats import onnx as onnx_format
from harness.export.formats.base import Signature
from harness.export.to_onnx.strings import FINGERPRINT

_INTEGER_OPS = ("Quantize", "Dequantize", "QLinear", "Integer", "NBits", "QGemm", "QAttention")
_HALVES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[ForeignModel]:
    """Loads an ONNX file, whose weights may lie in other files beside it."""
    graph = onnx.load(path, format="protobuf", load_external_data=False).graph
    stored = {tensor.name for tensor in graph.initializer}
    fed = {value.name: value for value in graph.input if value.name not in stored}
    # The runner computes these inputs from the strings that they are named after.
    hashes = {name + FINGERPRINT for name in fed}
    inputs = [_port(value, path) for name, value in fed.items() if name not in hashes]
    outputs = [_port(value, path) for value in graph.output]
    ops = [(node.op_type, list(node.input), list(node.output)) for node in graph.node]
    limits = index_limits({port.name: port.name for port in inputs}, ops, _lookups(graph))
    softmaxes = {results[0] for kind, _, results in ops if kind == "Softmax"}
    softmaxes |= {new[0] for kind, old, new in ops if kind == "Identity" and old[0] in softmaxes}
    scores = next((port.name for port in outputs if port.name in softmaxes), None)
    places = {x.value for t in graph.initializer for x in t.external_data if x.key == "location"}
    size = sum(file.stat().st_size for file in (path, *(path.parent / x for x in places)))
    precision = _precision(graph)
    del graph, fed
    signature = Signature([x.name for x in inputs], [x.name for x in outputs], {})
    with onnx_format.opened(path, signature) as run:
        runtime = f"ONNX Runtime {onnxruntime.__version__}"
        yield ForeignModel(inputs, outputs, run, runtime, size, precision, limits, scores)


def _port(value: Any, path: Path) -> Port:
    if not value.type.HasField("tensor_type"):
        raise InputError(
            f"{path}: {value.name} is a sequence or a map, and only tensors are supported. Export "
            "the model with a tensor in its place."
        )
    kind = value.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type).name.replace("object", "string")
    shape = [dim.dim_value if dim.dim_value > 0 else None for dim in kind.shape.dim]
    return Port(value.name, value.name, dtype, shape if kind.HasField("shape") else None)


def _lookups(graph: Any) -> dict[str, int]:
    """Returns the number of rows to choose from, for each tensor that a Gather takes as indices."""
    shapes = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    found: dict[str, int] = {}
    for node in graph.node:
        if node.op_type in ("Cast", "DequantizeLinear", "Identity") and node.input[0] in shapes:
            shapes[node.output[0]] = shapes[node.input[0]]
        elif node.op_type == "Gather" and node.input[0] in shapes:
            rows = shapes[node.input[0]][next((a.i for a in node.attribute if a.name == "axis"), 0)]
            found[node.input[1]] = min(rows, found.get(node.input[1], rows))
    return found


def _precision(graph: Any) -> Precision:
    types = {tensor.data_type for tensor in graph.initializer if len(tensor.dims) > 1}
    has_integer_ops = any(word in node.op_type for node in graph.node for word in _INTEGER_OPS)
    if has_integer_ops or onnx.TensorProto.INT8 in types:
        return "int8"
    return "float16" if types.intersection(_HALVES) else "float32"
