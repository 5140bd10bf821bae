"""The functions that put fake quantizers into a graph."""

from typing import Any

from harness.compat import tf
from harness.legacy.contrib.quantize import batch_norms, placement
from harness.legacy.contrib.quantize.quantizers import Settings


def create_training_graph(input_graph: Any = None, quant_delay: int = 0) -> None:
    experimental_create_training_graph(input_graph, quant_delay=quant_delay)


def create_eval_graph(input_graph: Any = None) -> None:
    experimental_create_eval_graph(input_graph)


def experimental_create_training_graph(
    input_graph: Any = None,
    weight_bits: int = 8,
    activation_bits: int = 8,
    symmetric: bool = False,
    quant_delay: int = 0,
    freeze_bn_delay: int | None = None,
    scope: str | None = None,
) -> None:
    settings = Settings(True, weight_bits, activation_bits, symmetric, quant_delay, scope)
    _rewrite(input_graph, settings, freeze_bn_delay)


def experimental_create_eval_graph(
    input_graph: Any = None,
    weight_bits: int = 8,
    activation_bits: int = 8,
    symmetric: bool = False,
    quant_delay: int | None = None,
    scope: str | None = None,
) -> None:
    _rewrite(
        input_graph, Settings(False, weight_bits, activation_bits, symmetric, quant_delay, scope)
    )


def _rewrite(graph: Any, settings: Settings, freeze_bn_delay: int | None = None) -> None:
    graph = graph or tf.get_default_graph()
    for op in graph.get_operations():
        if op.type.startswith(("Apply", "ResourceApply", "SparseApply", "ResourceSparseApply")):
            raise ValueError(f"{op.name} is a training op. Quantize before adding the optimizer.")
    with graph.as_default():
        batch_norms.fold(graph, freeze_bn_delay)
        placement.quantize(graph, settings)
