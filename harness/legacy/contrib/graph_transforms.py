"""`TransformGraph`, the Graph Transform Tool, over the passes of `harness.freeze`."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from harness.compat import op_definition, tf
from harness.export.graph import folding
from harness.export.graph.editable import Graph, node_of

__all__ = ["TransformGraph"]

Options = dict[str, list[str]]
_TRANSFORM = re.compile(r"(\w+)\s*(?:\(((?:[^)\"]|\"[^\"]*\")*)\))?")
_OPTION = re.compile(r"(\w+)\s*=\s*(?:\"([^\"]*)\"|([^,\s]+))")


def TransformGraph(
    input_graph_def: Any, inputs: Sequence[str], outputs: Sequence[str], transforms: Sequence[str]
) -> Any:
    """The result has no devices, and its nodes are in the order in which they run."""
    graph = Graph(input_graph_def, *([node_of(x) for x in side] for side in (inputs, outputs)))
    for name, text in _TRANSFORM.findall(" ".join(transforms)):
        if name not in _TRANSFORMS:
            raise ValueError(
                f"The transform {name} is not available. These are: {', '.join(_TRANSFORMS)}. "
                "To quantize activations, use 'python -m harness.freeze --quantize'."
            )
        options: Options = {}
        for key, quoted, plain in _OPTION.findall(text):
            options.setdefault(key, []).append(quoted or plain)
        _TRANSFORMS[name](graph, options)
    order = [*graph.ancestors(graph.nodes)]
    graph.nodes = {node.name: node for node in order}
    return graph.to_graph_def()


def _strip_unused_nodes(graph: Graph, options: Options) -> None:
    for name in graph.inputs:
        if graph.nodes[name].op == "Placeholder":
            continue
        own = options["name"].index(name) if name in options.get("name", ()) else None
        kind, shape = (
            options[f"{key}_for_name"][own]
            if own is not None and f"{key}_for_name" in options
            else options.get(key, [usual])[0]
            for key, usual in (("type", "float32"), ("shape", ""))
        )
        sizes = [None if int(x) < 0 else int(x) for x in shape.split(",")] if shape else None
        dtype = tf.as_dtype({"float": "float32", "double": "float64"}.get(kind, kind))
        graph.put(name, "Placeholder", dtype=dtype)
        graph.nodes[name].attr["shape"].shape.CopyFrom(tf.TensorShape(sizes).as_proto())
    graph.prune()


def _remove_nodes(graph: Graph, options: Options) -> None:
    kept, nodes = {*graph.inputs, *graph.outputs}, graph.nodes.values()
    awaited = {name[1:] for node in nodes for name in node.input if name.startswith("^")}
    doomed = {
        node.name: node.input[0]
        for node in nodes
        if node.op in options["op"] and len(node.input) == 1 and node.name not in kept | awaited
    }
    graph.redirect(doomed)
    graph.nodes = {name: node for name, node in graph.nodes.items() if name not in doomed}


def _fold(fold: Callable[[Graph], None]) -> Callable[[Graph, Options], None]:
    def transform(graph: Graph, options: Options) -> None:
        graph.prune()
        fold(graph)
        graph.prune()

    return transform


def _large_weights(graph: Graph, options: Options, usual: int) -> dict[str, Any]:
    least = int(options.get("minimum_size", [usual])[0])
    return {k: x for k, x in graph.values.items() if x.dtype == np.float32 and x.size >= least}


def _quantize_weights(graph: Graph, options: Options) -> None:
    for name, value in _large_weights(graph, options, 1024).items():
        low, high = min(value.min(), 0), max(value.max(), 0)
        step = np.float32((high - low) / 255 or 1)
        zero = np.round(low / step)
        levels = np.clip(np.round(value / step) - zero, 0, 255).astype(np.uint8)
        parts = {"quantized_const": levels, "zero": np.float32(zero), "step": step}
        stored, offset, scale = (graph.constant(f"{name}_{key}", x) for key, x in parts.items())
        wide = graph.put(f"{name}_wide", "Cast", [stored], SrcT=tf.uint8, DstT=tf.float32)
        shifted = graph.put(f"{name}_shifted", "Add", [wide, offset], T=tf.float32)
        graph.put(name, "Mul", [shifted, scale], T=tf.float32)


def _round_weights(graph: Graph, options: Options) -> None:
    steps = int(options.get("num_steps", [256])[0])
    for name, value in _large_weights(graph, options, 16).items():
        if width := (value.max() - value.min()) / steps:
            middles = np.floor((value - value.min()) / width) + 0.5
            graph.constant(name, (value.min() + middles * width).astype(np.float32))


def _add_default_attributes(graph: Graph, options: Options) -> None:
    for node in graph.nodes.values():
        for known in getattr(op_definition(node.op), "attr", ()):
            if known.HasField("default_value") and known.name not in node.attr:
                node.attr[known.name].CopyFrom(known.default_value)


def _remove_attribute(graph: Graph, options: Options) -> None:
    for node in graph.nodes.values():
        if node.op in options.get("op_name", [node.op]):
            node.attr.pop(options["attribute_name"][0], None)


def _remove_control_dependencies(graph: Graph, options: Options) -> None:
    for node in graph.nodes.values():
        node.input[:] = [name for name in node.input if not name.startswith("^")]


def _rename_op(graph: Graph, options: Options) -> None:
    for node in graph.nodes.values():
        node.op = options["new_op_name"][0] if node.op in options["old_op_name"] else node.op


def _merge_duplicate_nodes(graph: Graph, options: Options) -> None:
    first: dict[Any, str] = {}
    for node in graph.ancestors(graph.nodes):
        is_pure = not getattr(op_definition(node.op), "is_stateful", True)
        if is_pure and node.op != "Placeholder" and node.name not in graph.outputs:
            value = graph.values.get(node.name, np.empty(0))
            plain = tf.NodeDef(op=node.op, input=node.input, attr=node.attr)
            key = (plain.SerializeToString(deterministic=True), value.shape, value.tobytes())
            if (twin := first.setdefault(key, node.name)) != node.name and len(
                op_definition(node.op).output_arg
            ) == 1:
                graph.redirect({node.name: twin})
    graph.prune()


_TRANSFORMS: dict[str, Callable[[Graph, Options], None]] = {
    "add_default_attributes": _add_default_attributes,
    "fold_batch_norms": _fold(folding.fold_batch_norms),
    "fold_constants": _fold(folding.fold_constants),
    "fold_old_batch_norms": _fold(folding.fold_batch_norms),
    "merge_duplicate_nodes": _merge_duplicate_nodes,
    "quantize_weights": _quantize_weights,
    "remove_attribute": _remove_attribute,
    "remove_control_dependencies": _remove_control_dependencies,
    "remove_device": lambda graph, options: None,
    "remove_nodes": _remove_nodes,
    "rename_op": _rename_op,
    "round_weights": _round_weights,
    "sort_by_execution_order": lambda graph, options: None,
    "strip_unused_nodes": _strip_unused_nodes,
}
