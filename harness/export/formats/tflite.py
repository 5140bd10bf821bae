"""Writes TensorFlow Lite exports with the signature `serving_default`, and runs them in LiteRT."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ai_edge_litert.interpreter import Interpreter

from harness.compat import Tensor, quiet_import, tensorflow, tf
from harness.errors import InputError, first_line
from harness.export import plain_ops
from harness.export.formats.base import Format, Signature, WriteOptions, require_fit
from harness.export.graph import flow, functional, splicing
from harness.export.graph.editable import EXCLUDE_NODE, Arrays, Graph, Runner
from harness.export.plain_ops import detection, workarounds
from harness.export.quantization import calibration, quantizers
from harness.host import hardware

_NOT_IN_TFLITE: dict[str, splicing.Builder] = {
    **plain_ops.FUSED_CELLS,
    "CombinedNonMaxSuppression": detection.combined_suppression,
}


def write(options: WriteOptions, path: Path) -> None:
    """Replaces the ops that TFLite lacks, converts the graph, and writes it to `path`.

    `options` holds the frozen graph, which is changed in place, and says how to quantize it. Raises
    `InputError` if the graph cannot be converted.
    """
    graph = options.graph
    require_fit(graph.weight_bytes, "the float graph that the TFLite converter reads")
    if options.mode in ("int8_calibrated", "int8_trained"):
        quantizers.apply_weight_quantizers(graph)
        quantizers.replace_qdq(graph)
        quantizers.mark_weights(graph)
        quantizers.quantize_activations(graph, options.ranges, symmetric=False)
        if calibration.is_detector(graph):
            splicing.expand(graph, {"Sigmoid": workarounds.sigmoid, "Softmax": workarounds.softmax})
    splicing.expand(graph, _NOT_IN_TFLITE)
    if flow.has_flow(graph):
        splicing.expand(graph, {"Squeeze": workarounds.squeeze})
    graph.prune()
    rebuilt = functional.rebuilt(graph)
    with quiet_import():
        try:
            converter = tensorflow.lite.TFLiteConverter.from_concrete_functions(
                [_function(rebuilt, options.keys)], tf.Module()
            )
            if options.mode != "float32":
                converter.optimizations = [tensorflow.lite.Optimize.DEFAULT]
            if options.mode == "float16_weights":
                converter.target_spec.supported_types = [tf.float16]
            content = converter.convert()
        # The converter raises many exception types.
        except Exception as error:
            raise _refusal(graph, error) from None
    path.write_bytes(content)


def _refusal(graph: Graph, error: Exception) -> InputError:
    """Returns a readable error for a failed conversion, naming the unsupported node if possible."""
    lacking = re.findall(r"'tf\.(\w+)' op is neither", str(error))
    if nodes := [node for node in graph.nodes.values() if node.op in lacking]:
        node = max(nodes, key=lambda node: f"{node.name}@" in str(error))
        return InputError(
            f"TFLite has no op for the node {node.name} ({node.op}). {EXCLUDE_NODE}, or use "
            "another --format."
        )
    said = first_line(error)[:300]
    return InputError(f"TFLite cannot convert the graph: {said}. Use another --format.")


def _function(graph: Graph, keys: Mapping[str, str]) -> Any:
    """Returns the graph as a concrete `tf.function`, for the TFLite converter.

    The converter writes a signature only for a function. Its arguments and results are named by the
    signature keys in `keys`, which has one for each input and output node.
    """

    def serve(*tensors: Tensor) -> dict[str, Tensor]:
        feeds = dict(zip(graph.inputs, tensors, strict=True))
        wanted = [f"{name}:0" for name in graph.outputs]
        results = tf.import_graph_def(graph.to_graph_def(), feeds, wanted, name="model")
        return {keys[name]: x for name, x in zip(graph.outputs, results, strict=True)}

    specs = (
        tf.TensorSpec(shape, dtype, keys[name]) for name, (dtype, shape) in graph.specs.items()
    )
    return tf.function(serve, autograph=False).get_concrete_function(*specs)


@contextlib.contextmanager
def opened(path: Path, signature: Signature) -> Iterator[Runner]:
    """Loads a TFLite file in LiteRT, and yields a function that runs one batch."""
    with quiet_import():
        interpreter = Interpreter(str(path), num_threads=hardware.usable_cores())
        interpreter.allocate_tensors()
    call = interpreter.get_signature_runner()

    def run(batch: Arrays) -> Arrays:
        results = call(**{signature.keys[name]: value for name, value in batch.items()})
        return {name: results[signature.keys[name]] for name in signature.outputs}

    yield run


FORMAT = Format(
    write,
    opened,
    is_symmetric=lambda asked, qdq: False,
    quantizes_matmuls=True,
    # The keys become a Python function's argument names, so they must be identifiers.
    key=lambda key: re.sub(r"\W", "_", key),
    gain=lambda mode, is_signed: (
        None
        if mode == "float16_weights"
        else "Quantizing reduces the file size and speeds up inference."
    ),
)
