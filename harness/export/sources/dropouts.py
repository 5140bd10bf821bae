"""Finds dropout, in the form of any version of TensorFlow, and takes it out."""

import logging
from typing import Any, NamedTuple

import numpy as np

from harness.export.graph import flow
from harness.export.graph.editable import COPIES, Graph, Node, data_inputs

log = logging.getLogger(__name__)

_THRESHOLDS = ("GreaterEqual", "Floor")
_MAX_NOISE_OPS = 6


class _Mask(NamedTuple):
    """`floor(keep + noise)` or `noise >= rate`."""

    threshold: Node
    # The node that reads that keep or that rate, and at which of its inputs.
    reader: Node
    place: int

    @property
    def level(self) -> str:
        return str(self.reader.input[self.place])

    def keeps(self, level: Any) -> Any:
        return level if self.threshold.op == "Floor" else 1 - level


def remove(graph: Graph, original: Graph) -> bool:
    """`original` keeps its dropout, and is fed a rate of 0. Returns whether it could be."""
    count, is_fed = 0, True
    for node in graph.ancestors(graph.outputs):
        if found := _dropout(graph, node):
            is_fed &= _feed(graph, original, *found)
            graph.put(node.name, "Identity", found[0].input[:1], T=node.attr["T"])
            count += 1
    # Any other mask that keeps everything, as that of a sparse dropout, needs no draw.
    for mask in filter(None, (_mask(graph, node) for node in graph.ancestors(graph.outputs))):
        if any(np.all(mask.keeps(x) == 1) for x in flow.constant_values(graph, [mask.level])):
            draw = _noise(graph, mask.threshold)
            zero = np.zeros([], graph.type_of(draw.name).as_numpy_dtype)
            value = graph.constant(graph.unused_name(f"{draw.name}/zero"), zero)
            graph.put(
                draw.name,
                "Fill",
                [draw.input[0], value],
                T=draw.attr["dtype"],
                index_type=draw.attr["T"],
            )
    flow.tie_constants(graph)
    if count:
        log.info("%d dropout(s) are left out.", count)
    return is_fed


def _dropout(graph: Graph, node: Node) -> tuple[Node, _Mask] | None:
    """The scaling and the mask of `x / keep * mask` or `where(mask, x * scale, 0)`."""
    if node.op not in ("Mul", "Select", "SelectV2"):
        return None
    scaled, kept = node.input[:2] if node.op == "Mul" else (node.input[1], node.input[0])
    scaling, mask = (
        _skipping(graph, scaled, "Identity"),
        _mask(graph, _skipping(graph, kept, "Cast", *COPIES)),
    )
    if scaling.op not in ("Mul", "RealDiv", "Div") or mask is None:
        return None
    settings = _settings(graph, scaling.input[1])
    if any(x.op not in ("Placeholder", "VariableV2", "VarHandleOp") for x in settings):
        return None
    if any(x.name in graph.inputs or x.attr["shape"].shape.dim for x in settings):
        return None
    if known := flow.constant_values(graph, [scaling.input[1], mask.level]):
        factor = known[0] if scaling.op == "Mul" else 1 / known[0]
        if not np.allclose(factor * mask.keeps(known[1]), 1, atol=0.01):
            return None  # The factor does something else than make up for the dropped values.
    return scaling, mask


def _feed(graph: Graph, original: Graph, scaling: Node, mask: _Mask) -> bool:
    """Through its placeholder if it has one, and else in place of its two constants."""
    free = [x for x in _settings(graph, mask.level) if x.op == "Placeholder"]
    for value in (1, 0) if len(free) == 1 else ():
        given = {free[0].name: graph.type_of(free[0].name).as_numpy_dtype(value)}
        if any(
            np.all(mask.keeps(x) == 1) for x in flow.constant_values(graph, [mask.level], given)
        ):
            original.constant(free[0].name, given[free[0].name])
            return True
    if any(np.all(mask.keeps(x) == 1) for x in flow.constant_values(graph, [mask.level])):
        return True
    if not (scaling.name in original.nodes and mask.reader.name in original.nodes):
        return False
    level = "OnesLike" if mask.threshold.op == "Floor" else "ZerosLike"
    for node, place, op in ((scaling, 1, "OnesLike"), (mask.reader, mask.place, level)):
        node, name = original.nodes[node.name], original.unused_name(f"{node.name}/fed")
        node.input[place] = original.put(name, op, [node.input[place]], T=node.attr["T"])
    return True


def _mask(graph: Graph, node: Node) -> _Mask | None:
    if node.op not in _THRESHOLDS or _noise(graph, node) is None:
        return None
    if node.op == "GreaterEqual":
        return _Mask(node, node, 1)
    if (total := graph.producer(node.input[0])).op not in ("Add", "AddV2"):
        return None
    return _Mask(node, total, int(_noise(graph, graph.producer(total.input[0])) is not None))


def _noise(graph: Graph, node: Node, depth: int = _MAX_NOISE_OPS) -> Node:
    """The uniform draw just behind the node, or None."""
    if "RandomUniform" in node.op:
        return node
    is_step = depth and node.op in (*_THRESHOLDS, "Add", "AddV2", "Mul")
    sources = (graph.producer(graph.origin(x)) for x in data_inputs(node) if is_step)
    return next(filter(None, (_noise(graph, source, depth - 1) for source in sources)), None)


def _skipping(graph: Graph, tensor: str, *ops: str) -> Node:
    node = graph.producer(tensor)
    return _skipping(graph, node.input[0], *ops) if node.op in ops else node


def _settings(graph: Graph, tensor: str) -> list[Node]:
    """The nodes behind a tensor that have no inputs, but for constants."""
    seen, pending = {}, [tensor]
    while pending:
        if (node := graph.producer(graph.origin(pending.pop()))).name not in seen:
            seen[node.name] = node
            pending += data_inputs(node)
    return [node for node in seen.values() if node.op != "Const" and not data_inputs(node)]
