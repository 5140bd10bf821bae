"""Chooses which activations to quantize, and finds their ranges on real examples."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from harness.export.graph import flow
from harness.export.graph.editable import Arrays, Graph, Node
from harness.logs.progress import Progress

CONVOLUTIONS = {"Conv2D", "DepthwiseConv2dNative"}

_ACTIVATIONS = {"Relu", "Relu6"}
_SUMS = {"Add", "AddV2"}
# Ops that only output values of their input, or zeros, and so can share its range.
_REARRANGING = {"MaxPool", "Pad", "Reshape", "Transpose", "Squeeze", "Split"}
_BINS = 2048
_LOGIT_HEADROOM, _LOGIT_SPAN = 1.5, 24.0
_CANDIDATES = np.geomspace(0.05, 1, 60)


class Range(NamedTuple):
    """The interval that a quantized tensor can represent. Values outside it are clipped."""

    low: float
    high: float


def calibrate(
    graph: Graph, examples: Sequence[Arrays], symmetric: bool, after_matmuls: bool
) -> dict[str, Range]:
    """Returns, for each tensor to quantize, the clipping range with the least squared error.

    It runs the graph on the examples twice, and does not change it. The input of a Softmax instead
    gets a range that covers its largest values.

    Args:
        graph: The frozen float graph.
        examples: The batches to measure the activations on.
        symmetric: Whether the quantizers will be symmetric around zero.
        after_matmuls: Whether the outputs of matmuls and of the last layers are quantized too, as
            TFLite requires.
    """
    sources = _sites(graph, after_matmuls)
    tensors = sorted(set(sources.values()))
    lows, highs = dict.fromkeys(tensors, 0.0), dict.fromkeys(tensors, 0.0)
    counts = {tensor: np.zeros(_BINS) for tensor in tensors}
    with graph.running(tensors) as run, Progress("Calibrating", "runs", 2 * len(examples)) as bar:
        for done, example in enumerate(examples, 1):
            for tensor, value in run(example).items():
                lows[tensor] = min(lows[tensor], float(value.min()))
                highs[tensor] = max(highs[tensor], float(value.max()))
            bar.update(done)
        for done, example in enumerate(examples, len(examples) + 1):
            for tensor, value in run(example).items():
                counts[tensor] += _histogram(value, lows[tensor], highs[tensor])
            bar.update(done)
    best = {x: _best_range(counts[x], lows[x], highs[x], symmetric) for x in tensors}
    logits = {node.input[0] for node in graph.nodes.values() if node.op == "Softmax"}
    for tensor in logits.intersection(tensors):
        # The rare large logits decide the result, and those far below them do not matter.
        high = highs[tensor] * _LOGIT_HEADROOM
        best[tensor] = Range(
            min(max(lows[tensor], highs[tensor] - _LOGIT_SPAN), 0), max(high, 1e-6)
        )
    return {tensor: best[source] for tensor, source in sources.items()}


def is_detector(graph: Graph) -> bool:
    """Returns whether the graph is an object detector, judging by its non-max suppression ops."""
    return any("NonMaxSuppression" in node.op for node in graph.nodes.values())


def _histogram(value: Any, low: float, high: float) -> Any:
    nonzero = value[value != 0]  # Zero is always exact.
    bins = ((nonzero - low) * (_BINS / max(high - low, 1e-20))).astype(np.intp)
    return np.bincount(np.clip(bins, 0, _BINS - 1), minlength=_BINS)


def _best_range(counts: Any, low: float, high: float, symmetric: bool) -> Range:
    """Returns the range with the least clipping and rounding error for a histogram of values.

    Args:
        counts: The histogram of a tensor's nonzero values, in `_BINS` equal bins from `low` to
            `high`.
        low: The smallest value seen, or 0 if that is less.
        high: The largest value seen, or 0 if that is more.
        symmetric: Whether the 256 levels will be spread symmetrically around zero.
    """
    high = max(high, low + 1e-6)
    centres = low + (np.arange(_BINS) + 0.5) * (high - low) / _BINS

    def error(candidate: Range) -> float:
        span = (
            2 * max(-candidate.low, candidate.high) if symmetric else candidate.high - candidate.low
        )
        clipped = centres - centres.clip(*candidate)
        return float(counts @ clipped**2 + counts.sum() * (span / 255) ** 2 / 12)

    upper = min((Range(low, high * share) for share in _CANDIDATES), key=error)
    return min((Range(low * share, upper.high) for share in _CANDIDATES), key=error)


def _sites(graph: Graph, after_matmuls: bool) -> dict[str, str]:
    """Chooses the activations to quantize, and maps each to the tensor whose range it uses.

    Most use their own range, but the output of an op such as Reshape or MaxPool shares that of its
    input. The chosen tensors are the inputs and outputs of convolutions and matmuls outside control
    flow, and the outputs of residual sums. Runtimes compute a layer in integers when both its input
    and its output are quantized.

    Unless `after_matmuls` is set, as it is for TFLite, the output of a matmul or of a last layer is
    chosen only if it ends in a ReLU or is another layer's input.
    """
    consumers = graph.consumers()
    sites: dict[str, str] = {}
    readers = (x for x in graph.nodes.values() if x.op in CONVOLUTIONS | {"MatMul", "Softmax"})
    upstream = {node.name for node in graph.ancestors(reader.input[0] for reader in readers)}

    # A detector's last layers stay float in every format.
    rounds_last = after_matmuls and not is_detector(graph)

    def add(tensor: str) -> None:
        source = tensor
        while (node := graph.producer(source)).op in _REARRANGING:
            source = node.input[node.op == "Split"]
        sites[tensor] = source if source in sites else tensor

    # TensorFlow cannot fetch tensors from inside a loop or a branch.
    scopes = flow.scopes(graph)
    for node in (node for node in graph.nodes.values() if not scopes[node.name]):
        if node.op in CONVOLUTIONS | {"MatMul"} and node.input[1] in graph.values:
            if node.input[0] not in sites:
                add(node.input[0])
            end = _end_of_layer(graph, consumers, node)
            # Quantizing a last layer's output gains little, and blurs the scores that rank the
            # results.
            is_inner = end.name in upstream
            is_rounded = is_inner and (after_matmuls or node.op != "MatMul")
            if rounds_last or is_rounded or end.op in _ACTIVATIONS:
                sites[end.name] = end.name
        elif node.op in _SUMS and all(tensor in sites for tensor in node.input):
            name = _end_of_layer(graph, consumers, node).name
            sites[name] = name
    return {tensor: source for tensor, source in sites.items() if tensor not in graph.outputs}


def _end_of_layer(graph: Graph, consumers: Mapping[str, list[Node]], node: Node) -> Node:
    """Returns the last node of a layer, including the bias and ReLU that runtimes fuse with it.

    `node` is the layer's convolution, matmul or sum, and is returned itself if neither follows it.
    `consumers` is the result of `graph.consumers()`.
    """
    for fused in ({"BiasAdd", *_SUMS}, _ACTIVATIONS):
        readers = consumers[node.name]
        is_sole = len(readers) == 1 and readers[0].op in fused
        if is_sole and all(tensor in graph.values for tensor in readers[0].input[1:]):
            node = readers[0]
    return node
