"""Keeps a script's sessions clear of slow and wrong kernels, by editing a copy of the graph."""

from typing import Any

from harness.compat import Session, extend_graph, tf
from harness.graph_edits import onednn, rules
from harness.graph_edits.histograms import SparseHistograms

# In the copy, TF1's loops and branches are plain nodes, so the ops in them can be replaced too.
_RULES = (onednn.OneDnnWorkarounds(also_in_control_flow=True), SparseHistograms())
_REPLACED = "harness_replaced/"
_LAYER_OPS = {"MatMul", "BatchMatMulV2", "Conv2D"}
_GPU_AT_TARGET: dict[bytes, bool] = {}


def where_needed(session: Session) -> "EditedCopy | None":
    """Returns a copy of the session's graph for it to run, or None if no op needs an edit.

    A copy costs time and memory, but a session that holds variables cannot change to one. So a
    graph that has no layers yet is copied in any case.
    """
    if not onednn.is_in_use() or _has_gpu(session):
        return None
    has_layers = any(op.type in _LAYER_OPS for op in session.graph.get_operations())
    is_needed = not has_layers or any(rules.selected(session.graph, _RULES))
    return EditedCopy(session.graph) if is_needed else None


def _has_gpu(session: Session) -> bool:
    """Whether the session has a GPU.

    A cluster is asked only once, because the call holds the GIL for as long as a server is down.
    """
    target = session.sess_str
    if not target or target not in _GPU_AT_TARGET:
        _GPU_AT_TARGET[target] = any(x.device_type == "GPU" for x in session.list_devices())
    return _GPU_AT_TARGET[target]


class EditedCopy:
    """A graph that computes what the original does, under the same op names."""

    def __init__(self, original: Any) -> None:
        self._original, self.graph = original, tf.Graph()
        self._nodes: set[str] = set()
        self._functions: set[str] = set()

    def catch_up(self) -> None:
        """Copies the ops that the original has gained since the last call, and edits them."""
        whole = self._original.as_graph_def(add_shapes=True)
        rule_of = {op.name: rule for rule, op in rules.selected(self._original, _RULES)}
        added = tf.GraphDef(versions=whole.versions)
        for function in whole.library.function:
            if function.signature.name not in self._functions:
                self._functions.add(function.signature.name)
                added.library.function.append(function)
        added.library.gradient.extend(whole.library.gradient)
        for node in whole.node:
            if node.name not in self._nodes:
                self._nodes.add(node.name)
                added.node.extend(self._behind_identity(node) if node.name in rule_of else [node])
        for op in extend_graph(self.graph, added):
            if op.name.startswith(_REPLACED):
                original = self._original.get_operation_by_name(op.name.removeprefix(_REPLACED))
                # The script may have called `set_shape` on an input since that was copied.
                for copied, tensor in zip(op.inputs, original.inputs, strict=True):
                    copied.set_shape(tensor.shape)
                rule_of[original.name].edit(op)

    def _behind_identity(self, node: Any) -> list[Any]:
        """Renames a node, and puts an Identity under its old name for the script to fetch."""
        output = self._original.get_operation_by_name(node.name).outputs[0]
        dtype = tf.AttrValue(type=output.dtype.as_datatype_enum)
        identity = tf.NodeDef(name=node.name, op="Identity", attr={"T": dtype})
        renamed = tf.NodeDef()
        renamed.CopyFrom(node)
        renamed.name, identity.device = _REPLACED + node.name, node.device
        identity.input.append(renamed.name)
        return [renamed, identity]
