"""A GraphDef in a form that is easy to rewrite, and that holds each weight only once."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np
from google.protobuf import text_format

from harness.compat import op_definition, tf

Node = Any
Arrays = Mapping[str, Any]
Runner = Callable[[Arrays], Arrays]

# TensorFlow 1.15's. A consumer is lenient towards newer producers only.
_PRODUCER = 134
# Attributes that TensorFlow 1.15 does not know, and that are left out at their default.
_NEWER_ATTRIBUTES = {
    *("grad_a", "grad_b", "grad_x", "grad_y", "exponential_avg_factor", "explicit_paddings"),
    "bad_indices_policy",
}
# The same, where other ops have long had an attribute of that name.
_NEWER_BY_OP = {
    **dict.fromkeys(("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV3"), ("axis",)),
    "TopKV2": ("Tk", "index_type"),
}
# The rewrites read these, which a SavedModel may have left out at their default.
_READ_ATTRIBUTES = {
    *("T", "shape", "data_format", "epsilon", "is_training", "transpose_b", "adj_y"),
    *("range_given", "squeeze_dims"),
}
_MIN_FED_VALUES = 1024


def node_of(tensor: str) -> str:
    return tensor.lstrip("^").partition(":")[0]


def port_of(tensor: str) -> int:
    return int(tensor.partition(":")[2] or 0)


def attribute(value: Any) -> Any:
    if isinstance(value, tf.DType):
        return tf.AttrValue(type=value.as_datatype_enum)
    if isinstance(value, tf.TensorShape):
        return tf.AttrValue(shape=value.as_proto())
    if isinstance(value, str):
        return tf.AttrValue(s=value.encode())
    if isinstance(value, bool | int | float):
        return tf.AttrValue(**{type(value).__name__[0]: value})
    return value


def session(optimize: bool = False) -> Any:
    """On the CPU. Optimising copies every constant several times, so it is for timing only."""
    config = tf.ConfigProto(device_count={"GPU": 0}, allow_soft_placement=True)
    if not optimize:
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
    return tf.Session(config=config)


class Graph:
    """Tensors are named `node` or `node:port`, never `node:0`. Constants lie in `values`."""

    def __init__(self, graph_def: Any, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self.inputs, self.outputs = list(inputs), list(outputs)
        # A copy, because a part of a message keeps all of it in memory.
        self.library = tf.GraphDef(library=graph_def.library).library
        self.nodes: dict[str, Node] = {}
        self.values: dict[str, Any] = {}
        for node in graph_def.node:
            self.adopt(node)

    def adopt(self, original: Node) -> Node:
        """Takes a copy, without its device and TensorFlow's private notes."""
        inputs = [name.removesuffix(":0") for name in original.input]
        is_constant = original.op == "Const"
        kept = {
            key: value
            for key, value in original.attr.items()
            if not key.startswith("_") and not (is_constant and key == "value")
        }
        if is_constant:
            self.values[original.name] = tf.make_ndarray(original.attr["value"].tensor)
        for known in getattr(op_definition(original.op), "attr", ()):
            if known.name in _READ_ATTRIBUTES and known.HasField("default_value"):
                kept.setdefault(known.name, known.default_value)
        node = tf.NodeDef(name=original.name, op=original.op, input=inputs, attr=kept)
        self.nodes[node.name] = node
        return node

    def copy(self) -> "Graph":
        """It shares the arrays, which are never changed in place."""
        twin = Graph(tf.GraphDef(library=self.library), self.inputs, self.outputs)
        twin.nodes = {
            name: tf.NodeDef.FromString(n.SerializeToString()) for name, n in self.nodes.items()
        }
        twin.values = dict(self.values)
        return twin

    def put(self, name: str, op: str, inputs: Iterable[str] = (), **attributes: Any) -> str:
        """Adds a node, or replaces the one of that name."""
        values = {key: attribute(value) for key, value in attributes.items()}
        self.nodes[name] = tf.NodeDef(name=name, op=op, input=list(inputs), attr=values)
        self.values.pop(name, None)
        return name

    def constant(self, name: str, value: Any) -> str:
        value = np.asarray(value)
        self.put(name, "Const", dtype=tf.as_dtype(value.dtype))
        self.values[name] = value
        return name

    def unused_name(self, name: str) -> str:
        while name in self.nodes:
            name += "_"
        return name

    def producer(self, tensor: str) -> Node:
        return self.nodes[node_of(tensor)]

    def consumers(self) -> dict[str, list[Node]]:
        """By tensor. An output of the graph has a consumer that is an empty node."""
        found = collections.defaultdict(list, {name: [tf.NodeDef()] for name in self.outputs})
        for node in self.nodes.values():
            for tensor in node.input:
                found[tensor].append(node)
        return found

    def redirect(self, replacements: Mapping[str, str]) -> None:
        """Makes every reader of a tensor read its replacement, following chains of them."""
        for node in self.nodes.values():
            for place, tensor in enumerate(node.input):
                while tensor in replacements:
                    tensor = replacements[tensor]
                node.input[place] = tensor

    def ancestors(self, tensors: Iterable[str]) -> list[Node]:
        """The nodes behind these tensors, each after its inputs except around a loop."""
        ordered, seen = [], set()
        pending = [(node_of(tensor), False) for tensor in reversed(list(tensors))]
        while pending:
            name, is_ready = pending.pop()
            if is_ready:
                ordered.append(self.nodes[name])
            elif name not in seen:
                seen.add(name)
                pending.append((name, True))
                pending += [(node_of(x), False) for x in reversed(self.nodes[name].input)]
        return ordered

    def prune(self) -> None:
        """Keeps the inputs and what the outputs need, in order."""
        self.nodes = {node.name: node for node in self.ancestors([*self.inputs, *self.outputs])}
        self.values = {name: value for name, value in self.values.items() if name in self.nodes}

    @property
    def takes(self) -> dict[str, tuple[str, list[int | None]]]:
        """Each input's type and shape."""
        stated = {name: self.nodes[name].attr for name in self.inputs}
        return {
            name: (tf.as_dtype(x["dtype"].type).name, tf.TensorShape(x["shape"].shape).as_list())
            for name, x in stated.items()
        }

    @property
    def weight_bytes(self) -> int:
        return sum(value.nbytes for value in self.values.values())

    def to_graph_def(self, fed: Iterable[str] = ()) -> Any:
        """The constants in `fed` become placeholders."""
        graph_def, fed = self._header(), set(fed)
        for name, node in self.nodes.items():
            if name in fed:
                shape = attribute(tf.TensorShape(self.values[name].shape))
                attributes = {"dtype": node.attr["dtype"], "shape": shape}
                graph_def.node.add(name=name, op="Placeholder", attr=attributes)
            else:
                graph_def.node.append(self._complete(node))
        return graph_def

    def write(self, file: IO[bytes], as_text: bool) -> None:
        """Node by node, since joined messages read as one."""
        for node in (*self.nodes.values(), None):
            part = tf.GraphDef(node=[self._complete(node)]) if node else self._header()
            file.write(text_format.MessageToBytes(part) if as_text else part.SerializeToString())

    @contextlib.contextmanager
    def running(self, tensors: Sequence[str] | None = None) -> Iterator[Runner]:
        """Runs the outputs, or other tensors. Large constants are fed, so that none is copied."""
        wanted = self.outputs if tensors is None else tensors
        part = Graph(tf.GraphDef(library=self.library), self.inputs, wanted)
        part.nodes, part.values = self.nodes, self.values
        part.prune()
        fed = {
            name: value
            for name, value in part.values.items()
            if value.size >= _MIN_FED_VALUES and not part.nodes[name].input
        }
        with tf.Graph().as_default():
            tf.import_graph_def(part.to_graph_def(fed), name="")
            opened = session()
        with contextlib.closing(opened):
            yield lambda batch: run(opened, {**fed, **batch}, wanted)

    def _header(self) -> Any:
        header = tf.GraphDef(versions={"producer": _PRODUCER})
        if self.library.function:
            header.library.CopyFrom(self.library)
        return header

    def _complete(self, node: Node) -> Node:
        whole = tf.NodeDef.FromString(node.SerializeToString())
        if node.name in self.values:
            value = self.values[node.name]
            whole.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value))
            if value.dtype == np.float16:  # TensorFlow would write them one by one.
                whole.attr["value"].tensor.ClearField("half_val")
                whole.attr["value"].tensor.tensor_content = value.tobytes()
        for known in getattr(op_definition(node.op), "attr", ()):
            is_newer = known.name in (*_NEWER_ATTRIBUTES, *_NEWER_BY_OP.get(node.op, ()))
            if is_newer and whole.attr.get(known.name) == known.default_value:
                del whole.attr[known.name]
        return whole


def run(opened: Any, batch: Arrays, tensors: Sequence[str]) -> Arrays:
    def full(tensor: str) -> str:
        return tensor if ":" in tensor else f"{tensor}:0"

    feeds = {full(name): value for name, value in batch.items()}
    results: Arrays = opened.run({tensor: full(tensor) for tensor in tensors}, feeds)
    return results
