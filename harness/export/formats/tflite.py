"""TensorFlow Lite, with the signature `serving_default`. LiteRT runs it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ai_edge_litert.interpreter import Interpreter

from harness.compat import Tensor, lite, quiet_import, tf
from harness.errors import InputError
from harness.export import quantizing
from harness.export.graph import Arrays, Runner
from harness.export.plan import Ends, Plan, require_fit
from harness.training import host


def write(plan: Plan, path: Path) -> None:
    graph = plan.graph
    require_fit(graph.weight_bytes, "the float graph that the TFLite converter reads")
    if plan.mode in ("int8_calibrated", "int8_trained"):
        quantizing.apply_weight_quantizers(graph)
        quantizing.replace_qdq(graph)
        quantizing.mark_weights(graph)
        quantizing.quantize_activations(graph, plan.ranges, symmetric=False)
    with quiet_import():
        try:
            converter = lite().TFLiteConverter.from_concrete_functions(
                [_function(plan)], tf.Module()
            )
            if plan.mode != "float32":
                converter.optimizations = [lite().Optimize.DEFAULT]
            if plan.mode == "float16_weights":
                converter.target_spec.supported_types = [tf.float16]
            content = converter.convert()
        except Exception as error:  # The converter raises many kinds.
            cause = str(error).strip().partition("\n")[0][:300]
            raise InputError(
                f"the TFLite converter cannot convert the graph: {cause}. Use another --format."
            ) from None
    path.write_bytes(content)


def _function(plan: Plan) -> Any:
    """The converter gives a signature only to a function."""
    graph, keys = plan.graph, plan.keys

    def serve(*tensors: Tensor) -> dict[str, Tensor]:
        feeds = dict(zip(graph.inputs, tensors, strict=True))
        wanted = [f"{name}:0" for name in graph.outputs]
        results = tf.import_graph_def(graph.to_graph_def(), feeds, wanted, name="model")
        return {keys[name]: x for name, x in zip(graph.outputs, results, strict=True)}

    specs = (
        tf.TensorSpec(shape, dtype, keys[name]) for name, (dtype, shape) in graph.takes.items()
    )
    return tf.function(serve, autograph=False).get_concrete_function(*specs)


@contextlib.contextmanager
def opened(path: Path, ends: Ends) -> Iterator[Runner]:
    with quiet_import():
        interpreter = Interpreter(str(path), num_threads=host.usable_cores())
        interpreter.allocate_tensors()
    signature = interpreter.get_signature_runner()

    def run(batch: Arrays) -> Arrays:
        results = signature(**{ends.keys[name]: value for name, value in batch.items()})
        return {name: results[ends.keys[name]] for name in ends.outputs}

    yield run
