"""Makes a TF1 script's CPU sessions run an edited copy of the graph, which the script never sees.

The copy replaces the ops whose oneDNN kernels are slow or wrong, and slow histograms of sparse
gradients.
"""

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
    """Returns an `EditedCopy` for the session to run instead of its graph, or None to use no copy.

    The copy replaces ops whose CPU kernels are slow or wrong. There is none if oneDNN is off, if
    the session has a GPU, or if no op needs replacing, since a copy costs time and memory. But a
    graph with no matmul or convolution yet always gets one: its model may be built later, and by
    then the session cannot switch graphs without losing its variables.
    """
    if not onednn.is_in_use() or _has_gpu(session):
        return None
    has_layers = any(op.type in _LAYER_OPS for op in session.graph.get_operations())
    is_needed = not has_layers or any(rules.selected(session.graph, _RULES))
    return EditedCopy(session.graph) if is_needed else None


def _has_gpu(session: Session) -> bool:
    """Returns whether the session has a GPU among its devices.

    The answer for a remote target is cached, because `list_devices` holds the GIL for as long as a
    server is down.
    """
    target = session.sess_str
    if not target or target not in _GPU_AT_TARGET:
        _GPU_AT_TARGET[target] = any(x.device_type == "GPU" for x in session.list_devices())
    return _GPU_AT_TARGET[target]


class EditedCopy:
    """A copy of the graph `original`, in which ops with slow or wrong CPU kernels are replaced.

    The copy is `graph`, which is empty until `catch_up` is called. It keeps every op name, so that
    a session can run it with the feeds and fetches of the original.
    """

    def __init__(self, original: Any) -> None:
        self._original, self.graph = original, tf.Graph()
        self._nodes: set[str] = set()
        self._functions: set[str] = set()

    def catch_up(self) -> None:
        """Copies the ops that the original graph has gained since the last call into `graph`.

        In the copy, it then replaces those whose CPU kernels are slow or wrong.
        """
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
        """Returns two `NodeDef`s: a renamed copy of `node`, and its Identity under the old name.

        The renamed op can then be replaced, while the script still fetches the result by name.
        """
        output = self._original.get_operation_by_name(node.name).outputs[0]
        dtype = tf.AttrValue(type=output.dtype.as_datatype_enum)
        identity = tf.NodeDef(name=node.name, op="Identity", attr={"T": dtype})
        renamed = tf.NodeDef()
        renamed.CopyFrom(node)
        renamed.name, identity.device = _REPLACED + node.name, node.device
        identity.input.append(renamed.name)
        return [renamed, identity]
