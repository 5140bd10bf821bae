"""Decides which tensors get a fake quantizer, and under what name."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from harness.compat import reroute
from harness.legacy.contrib.quantize import quantizers
from harness.legacy.contrib.quantize.batch_norms import LAYERS
from harness.legacy.contrib.quantize.quantizers import Settings

_ADDS, _RELUS = ("Add", "AddV2"), ("Relu", "Relu6")
_ACTIVATIONS = (*_RELUS, "Identity")
_ARITHMETIC = (*_ADDS, "Mul")
_KEEP_RANGE = ("BatchToSpaceND", "Identity", "Max", "MaxPool", "Reshape", "SpaceToBatchND")
_NOT_THE_MODEL = (
    "gradients/",
    "RMSProp/",
    "Adagrad/",
    "Const_",
    "HistogramSummary",
    "ScalarSummary",
)


class _Block(NamedTuple):
    """A layer, and the ops after it whose outputs are quantized."""

    layer: Any
    activation: Any
    # With a shortcut before the activation: the bias's add, and the shortcut's.
    bias: Any = None
    shortcut: Any = None
    # A shortcut's add after the activation.
    late_shortcut: Any = None


def _readers(op: Any, *types: str) -> list[Any]:
    found = (x for x in op.outputs[0].consumers() if not types or x.type in types)
    return sorted(set(found), key=lambda x: x._id)


def _scope_of(name: str) -> str:
    return name.rpartition("/")[0]


def _weights_of(layer: Any) -> Any:
    """The op that reads the layer's variable, or folds a batch norm into it."""
    for op in (x.op for x in layer.inputs[::-1]):
        inner = op.inputs[0].op if op.type == "Identity" else op
        inner = inner.inputs[0].op if inner is not op and inner.type == "ConcatV2" else inner
        inner = inner.inputs[0].op if inner is not op and inner.type == "Identity" else inner
        is_read = op.type == "Identity" and inner.type in ("Variable", "VariableV2")
        if is_read or op.type in ("ReadVariableOp", "Mul"):
            return op
    return None


def _biases(layer: Any) -> Iterator[tuple[Any, bool]]:
    """The ops that add the layer's bias, and whether each ends a corrected batch norm."""
    for output in (layer, *_readers(layer, "BatchToSpaceND")):
        yield from ((op, False) for op in _readers(output, *_ADDS, "BiasAdd"))
        for scaled in _readers(output, "Mul"):
            yield from ((y, True) for x in _readers(scaled, *_ADDS) for y in _readers(x, *_ADDS))


def _activated(layer: Any) -> Iterator[_Block]:
    for bias, is_folded in _biases(layer):
        for end in (bias, *(_readers(bias, "Identity") if is_folded else ())):
            yield from (_Block(layer, op) for op in _readers(end, *_ACTIVATIONS))
            for add in _readers(end, *_ADDS):
                yield from (_Block(layer, op, bias, add) for op in _readers(add, *_ACTIVATIONS))
    yield from (_Block(layer, op) for op in _readers(layer, *_ACTIVATIONS))


def _feeds_batch_norm(op: Any) -> bool:
    return op.type == "Identity" and [x.type[:14] for x in _readers(op)] == ["FusedBatchNorm"]


def _block_of(layer: Any) -> tuple[tuple[int, int], _Block] | None:
    """The longest block that the layer begins, and its turn. Turns decide names that repeat."""
    activated = list(_activated(layer))
    late = [x._replace(late_shortcut=y) for x in activated for y in _readers(x.activation, *_ADDS)]
    outputs = (layer, *_readers(layer, "BatchToSpaceND"))
    kinds = (
        [(x.late_shortcut, x) for x in late],
        [(x.activation, x) for x in activated if not _feeds_batch_norm(x.activation)],
        [(bias, _Block(layer, bias)) for bias, _ in _biases(layer)],
        # The first half of a separable convolution.
        [(x, _Block(layer, layer)) for output in outputs for x in _readers(output, *LAYERS)],
    )
    found = [((kind, op._id), block) for kind, pairs in enumerate(kinds) for op, block in pairs]
    return min(found, key=lambda pair: pair[0], default=None)


def quantize(graph: Any, settings: Settings) -> None:
    layers = [op for op in graph.get_operations() if op.type in LAYERS and _weights_of(op)]
    blocks = [x for _, x in sorted(filter(None, map(_block_of, layers)), key=lambda pair: pair[0])]
    # Weights are looked up now, since quantizers will come between.
    placer, weights = _Placer(settings), [_weights_of(block.layer) for block in blocks]
    for block, weight in zip(blocks, weights, strict=True):
        placer.add_to_block(block, weight)
    placer.settings = settings._replace(symmetric=False)
    for op in graph.get_operations():
        if placer.leaves_its_range(op):
            placer.add(op, op.name, f"activation_{op.type}_quant")


class _Placer:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._prefix = f"{settings.scope.rstrip('/')}/" if settings.scope else ""
        self._done: set[Any] = set()

    def add_to_block(self, block: _Block, weights: Any) -> None:
        own = _scope_of(block.layer.name)
        outer = _scope_of(own) if block.shortcut else own
        self.add(weights, own, "weights_quant", within_scope=True)
        self.add(block.activation, outer, "act_quant")
        if block.shortcut:
            self.add(block.bias, own, "conv_quant", within_scope=True)
        if (late := block.late_shortcut) and not _readers(late, *_RELUS):
            self.add(late, _scope_of(late.name), "post_activation_bypass_quant")

    def add(self, op: Any, scope: str, kind: str, within_scope: bool = False) -> None:
        is_weight = kind == "weights_quant"
        readers = [x for x in _readers(op) if not x.name.startswith(_NOT_THE_MODEL)]
        concerned = [*([] if is_weight else [op]), *(readers if within_scope else [])]
        if not is_weight:
            self._done.add(op)
        if _is_quantized(op) or not all(x.name.startswith(self._prefix) for x in concerned):
            return
        name = f"{scope}/{kind}".lstrip("/").removeprefix(f"{op.graph.get_name_scope()}/")
        least = 0.0 if kind == "act_quant" else -6.0
        result = quantizers.fake_quantized(op.outputs[0], name, self.settings, is_weight, least)
        reroute(op.outputs[0], result, readers)

    def leaves_its_range(self, op: Any) -> bool:
        """Whether it adds to or multiplies a quantized tensor, and nothing quantizes the result."""
        if op.type not in _ARITHMETIC or op in self._done:
            return False
        if len(readers := op.outputs[0].consumers()) == 1 and readers[0].type in _RELUS:
            return False
        for source in (x.op for x in op.inputs):
            while source.type in _KEEP_RANGE:
                source = source.inputs[0].op
            if source.type == "FakeQuantWithMinMaxVars" or "/delayed_quant/Merge" in source.name:
                return True
            if source.type in _ARITHMETIC and any(
                self.leaves_its_range(x.op) for x in source.inputs
            ):
                return True
        return False


def _is_quantized(op: Any) -> bool:
    passing = _readers(op, "Identity", "Reshape")
    return any(x.type.startswith("FakeQuant") for x in _readers(op)) or any(
        map(_is_quantized, passing)
    )
