"""A GraphDef in a form that is easy to rewrite, and that holds each weight only once."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np
from google.protobuf import text_format

from harness.compat import op_definition, tf
from harness.errors import InputError
from harness.nn import onednn

Node = Any
Arrays = Mapping[str, Any]
Runner = Callable[[Arrays], Arrays]

# TensorFlow 1.15's. A consumer is lenient towards newer producers only.
_PRODUCER = 134
_FIRST_WITH_SCALARS = 22
# Attributes that TensorFlow 1.15 does not know, and that are left out at their default.
_NEWER_ATTRIBUTES = {
    *("grad_a", "grad_b", "grad_x", "grad_y", "exponential_avg_factor", "explicit_paddings"),
    *("bad_indices_policy", "resize_if_index_out_of_bounds", "sparse_gradient"),
    *("Tsegmentids", "blank_index"),
}
# The same, where other ops have long had an attribute of that name.
_NEWER_BY_OP = {
    **dict.fromkeys(("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV3"), ("axis",)),
    **dict.fromkeys(("IRFFT", "IRFFT2D", "RFFT", "RFFT2D"), ("Treal", "Tcomplex")),
    "Dequantize": ("narrow_range", "axis", "dtype"),
    "QuantizeV2": ("narrow_range", "axis", "ensure_minimum_range"),
    "TensorListGetItem": ("Tshape",),
    "TopKV2": ("Tk", "index_type"),
}
# The rewrites read these, which a SavedModel may have left out at their default.
_READ_ATTRIBUTES = {
    *("T", "shape", "data_format", "epsilon", "is_training", "transpose_b", "adj_y"),
    *("range_given", "squeeze_dims", "is_constant"),
}
_MIN_FED_VALUES = 1024
_OTHER_NODES = "Check --input_shapes, or choose other nodes."

COPIES = {f"{ref}{op}" for ref in ("", "Ref") for op in ("Identity", "Enter", "Switch")}


def node_of(tensor: str) -> str:
    return tensor.lstrip("^").partition(":")[0]


def port_of(tensor: str) -> int:
    return int(tensor.partition(":")[2] or 0)


def data_inputs(node: Node) -> list[str]:
    return [tensor for tensor in node.input if tensor[0] != "^"]


def setting(node: Node, name: str) -> Any:
    """An attribute, or its default."""
    if name in node.attr:
        return node.attr[name]
    return next(x.default_value for x in op_definition(node.op).attr if x.name == name)


def cause(error: Exception) -> str:
    """TensorFlow's error in one line, with the node that it names."""
    text = getattr(error, "message", str(error))
    lines = (line.strip() for line in text.rpartition("\nNode: ")[2].splitlines())
    noise = ("Graph exec", "Detected", "File ", "in user code", "'")
    first = next((x for x in lines if x and not x.startswith(noise)), "")[:300].rstrip(". ")
    node = getattr(error, "node_def", None)
    return f"the node {node.name} ({node.op}) says: {first}" if node else first


@contextlib.contextmanager
def explained(what: str, remedy: str) -> Iterator[None]:
    """Turns TensorFlow's refusal of a graph, or of its inputs, into one line."""
    try:
        yield
    except (ValueError, tf.errors.OpError) as error:
        raise InputError(f"{what}: {cause(error)}. {remedy}") from None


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
    """An editable GraphDef with named inputs and outputs.

    Tensors are named `node` or `node:port`, never `node:0`. Constants lie in `values`.
    """

    def __init__(self, graph_def: Any, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self.inputs, self.outputs = list(inputs), list(outputs)
        # A copy, because a part of a message keeps all of it in memory.
        self.library = tf.GraphDef(library=graph_def.library).library
        self.nodes: dict[str, Node] = {}
        self.values: dict[str, Any] = {}
        # The shapes of each node's outputs when the graph was saved, if it noted them.
        self.saved_shapes: dict[str, Any] = {}
        for node in graph_def.node:
            adopted = self.adopt(node)
            # Before TensorFlow 1.2, an empty shape stood for any shape.
            is_old = graph_def.versions.producer < _FIRST_WITH_SCALARS and node.op == "Placeholder"
            if is_old and not adopted.attr["shape"].shape.dim:
                adopted.attr["shape"].shape.unknown_rank = True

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
        if "_output_shapes" in original.attr:
            self.saved_shapes[original.name] = original.attr["_output_shapes"].SerializeToString()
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
        twin.values, twin.saved_shapes = dict(self.values), self.saved_shapes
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

    def type_of(self, tensor: str) -> Any:
        """None if the node has no such output."""
        node, types = self.producer(tensor), []
        if (definition := op_definition(node.op)) is None:
            signatures = (function.signature for function in self.library.function)
            definition = next((x for x in signatures if x.name == node.op), None)
        if definition is None:
            return tf.as_dtype(node.attr["T"].type if "T" in node.attr else tf.float32)
        for result in definition.output_arg:
            if result.type_list_attr:
                types += setting(node, result.type_list_attr).list.type
            else:
                count = setting(node, result.number_attr).i if result.number_attr else 1
                types += [result.type or setting(node, result.type_attr).type] * count
        port = port_of(tensor)
        return tf.as_dtype(types[port]).base_dtype if port < len(types) else None

    def saved_shape(self, tensor: str) -> Any:
        shapes = tf.AttrValue.FromString(self.saved_shapes.get(node_of(tensor), b"")).list.shape
        return tf.TensorShape(shapes[port_of(tensor)] if port_of(tensor) < len(shapes) else None)

    def origin(self, tensor: str) -> str:
        """The tensor that this one is a copy of, inside a loop or a branch too."""
        while (node := self.producer(tensor)).op in COPIES:
            tensor = node.input[0]
        return tensor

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

    def replace(self, name: str, results: Sequence[str]) -> None:
        """Puts `results` in place of a node's outputs. The first keeps the node's name."""
        self.redirect({f"{name}:{port}": tensor for port, tensor in enumerate(results) if port})
        if results and results[0][0] != "^":
            self.put(name, "Identity", results[:1], T=self.type_of(results[0]))
        else:
            self.put(name, "NoOp", results)

    def ancestors(self, tensors: Iterable[str]) -> list[Node]:
        """The nodes behind these tensors, each after its inputs but for a loop's next iteration."""
        ordered, seen = [], set()
        pending = collections.deque((node_of(tensor), False) for tensor in reversed(list(tensors)))
        while pending:
            name, is_ready = pending.pop()
            if is_ready:
                ordered.append(self.nodes[name])
            elif name not in seen:
                seen.add(name)
                pending.append((name, True))
                for source in map(self.producer, reversed(self.nodes[name].input)):
                    is_next = source.op.endswith("NextIteration")
                    (pending.appendleft if is_next else pending.append)((source.name, False))
        return ordered

    def part(self, tensors: Sequence[str]) -> "Graph":
        """What these tensors need. It shares the nodes."""
        part = Graph(tf.GraphDef(library=self.library), self.inputs, tensors)
        part.nodes, part.values = self.nodes, self.values
        part.prune()
        part.prune_library()
        return part

    def prune(self) -> None:
        """Keeps the inputs and what the outputs need, in order."""
        self.nodes = {node.name: node for node in self.ancestors([*self.inputs, *self.outputs])}
        self.values = {name: value for name, value in self.values.items() if name in self.nodes}

    def prune_library(self) -> None:
        """Functions of the input pipeline may hold ops that no longer exist."""
        functions = {function.signature.name: function for function in self.library.function}
        kept, pending = {}, list(self.nodes.values())
        while pending:
            node = pending.pop()
            mentioned = [f.name for a in node.attr.values() for f in (a.func, *a.list.func)]
            for name in (node.op, *mentioned):
                if name in functions and name not in kept:
                    kept[name] = functions[name]
                    pending += kept[name].node_def
        self.library = tf.GraphDef(library={"function": kept.values()}).library
        for function in self.library.function:
            for node in function.node_def:
                node.ClearField("device")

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
        imported, fed = self.part(wanted).imported()
        with imported.as_default():
            # A convolution that is fetched itself would take no detour.
            copies = {x: tf.identity(imported.get_tensor_by_name(_full(x))) for x in wanted}
            opened = session()
        onednn.add_detours(imported)

        def run_batch(batch: Arrays) -> Arrays:
            with explained("the frozen graph does not run", _OTHER_NODES):
                feeds = {_full(name): value for name, value in {**fed, **batch}.items()}
                return dict(opened.run(copies, feeds))

        with contextlib.closing(opened):
            yield run_batch

    def imported(self) -> tuple[Any, Arrays]:
        """A tf.Graph, and the large constants, which it has as placeholders."""
        fed = {
            name: value
            for name, value in self.values.items()
            if value.size >= _MIN_FED_VALUES and not self.nodes[name].input
        }
        with (
            tf.Graph().as_default() as graph,
            explained("TensorFlow rejects the graph", _OTHER_NODES),
        ):
            tf.import_graph_def(self.to_graph_def(fed), name="")
        return graph, fed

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
    feeds = {_full(name): value for name, value in batch.items()}
    return dict(opened.run({tensor: _full(tensor) for tensor in tensors}, feeds))


def _full(tensor: str) -> str:
    return tensor if ":" in tensor else f"{tensor}:0"
