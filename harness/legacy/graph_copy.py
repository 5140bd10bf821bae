"""Keeps a script's sessions clear of slow and wrong kernels, on a copy of the graph."""

from typing import Any

from harness.compat import Session, extend_graph, tf
from harness.legacy import histograms
from harness.nn import onednn

_ORIGINALS = "harness_detoured/"
_PRODUCTS = {"MatMul", "BatchMatMulV2", "Conv2D"}
_GPU_AT_TARGET: dict[bytes, bool] = {}


def where_needed(session: Session) -> "DetouredCopy | None":
    """A copy costs time and memory, and cannot be brought in once the session holds variables."""
    if not onednn.is_in_use() or _has_gpu(session):
        return None
    ops = session.graph.get_operations()
    model_is_to_come = not any(op.type in _PRODUCTS for op in ops)
    is_needed = model_is_to_come or any(map(_needs_detour, ops))
    return DetouredCopy(session.graph) if is_needed else None


def _has_gpu(session: Session) -> bool:
    """A cluster is asked only once. While a server is down, the call would hold the GIL."""
    target = session.sess_str
    if not target or target not in _GPU_AT_TARGET:
        _GPU_AT_TARGET[target] = any(x.device_type == "GPU" for x in session.list_devices())
    return _GPU_AT_TARGET[target]


def _detours_for(op: Any) -> Any:
    return histograms if op.type == "HistogramSummary" else onednn


def _needs_detour(op: Any) -> bool:
    return bool(_detours_for(op).needs_detour(op))


class DetouredCopy:
    """A graph that computes what the original does, under the same names."""

    def __init__(self, original: Any) -> None:
        self._original, self.graph = original, tf.Graph()
        self._nodes: set[str] = set()
        self._functions: set[str] = set()

    def catch_up(self) -> None:
        whole = self._original.as_graph_def(add_shapes=True)
        added = tf.GraphDef(versions=whole.versions)
        for function in whole.library.function:
            if function.signature.name not in self._functions:
                self._functions.add(function.signature.name)
                added.library.function.append(function)
        added.library.gradient.extend(whole.library.gradient)
        for node in whole.node:
            if node.name not in self._nodes:
                self._nodes.add(node.name)
                added.node.extend(self._with_own_outlet(node))
        for op in extend_graph(self.graph, added):
            if op.name.startswith(_ORIGINALS):
                self._copy_shapes(op)
                _detours_for(op).add_detour(op)

    def _copy_shapes(self, op: Any) -> None:
        """The script may have called `set_shape` on an input since that was copied."""
        original = self._original.get_operation_by_name(op.name.removeprefix(_ORIGINALS))
        for copied, tensor in zip(op.inputs, original.inputs, strict=True):
            copied.set_shape(tensor.shape)

    def _with_own_outlet(self, node: Any) -> list[Any]:
        """A detour ends before an Identity of the op's name, so that it can be fed and fetched."""
        if not _needs_detour(op := self._original.get_operation_by_name(node.name)):
            return [node]
        dtype = tf.AttrValue(type=op.outputs[0].dtype.as_datatype_enum)
        outlet = tf.NodeDef(name=node.name, op="Identity", attr={"T": dtype})
        inner = tf.NodeDef()
        inner.CopyFrom(node)
        inner.name, outlet.device = _ORIGINALS + node.name, node.device
        outlet.input.append(inner.name)
        return [inner, outlet]
