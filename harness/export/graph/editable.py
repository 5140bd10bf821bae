"""Defines `Graph`, a form of GraphDef that is easy to rewrite and holds each weight only once."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np
from google.protobuf import text_format

from harness.compat import op_definition, tf
from harness.errors import InputError
from harness.graph_edits import rules
from harness.nn import dependencies

Node = Any
Arrays = Mapping[str, Any]
Runner = Callable[[Arrays], Arrays]

# The GraphDef version of TensorFlow 1.15, which exports declare as their producer version.
_PRODUCER = 134
_FIRST_WITH_SCALARS = 22
# Attributes that TensorFlow 1.15 does not know. They are omitted when they have their default.
_NEWER_ATTRIBUTES = {
    *("grad_a", "grad_b", "grad_x", "grad_y", "exponential_avg_factor", "explicit_paddings"),
    *("bad_indices_policy", "resize_if_index_out_of_bounds", "sparse_gradient"),
    *("Tsegmentids", "blank_index"),
}
# More such attributes, listed by op because other ops had the same names in 1.15.
_NEWER_BY_OP = {
    **dict.fromkeys(("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV3"), ("axis",)),
    **dict.fromkeys(("IRFFT", "IRFFT2D", "RFFT", "RFFT2D"), ("Treal", "Tcomplex")),
    "Dequantize": ("narrow_range", "axis", "dtype"),
    "QuantizeV2": ("narrow_range", "axis", "ensure_minimum_range"),
    "TensorListGetItem": ("Tshape",),
    "TopKV2": ("Tk", "index_type"),
}
# Attributes that our rewrites read. A SavedModel may have stripped them, so defaults are filled in.
_READ_ATTRIBUTES = {
    *("T", "shape", "data_format", "epsilon", "is_training", "transpose_b", "adj_y"),
    *("range_given", "squeeze_dims", "is_constant"),
}
_MIN_FED_VALUES = 1024
_OTHER_NODES = "Check --input_shapes, or choose other --input_node_names or --output_node_names."

# The remedy, in error messages, for a node that cannot be exported.
EXCLUDE_NODE = "Exclude that node from the export with --input_node_names or --output_node_names"
COPIES = {f"{ref}{op}" for ref in ("", "Ref") for op in ("Identity", "Enter", "Switch")}


def node_of(tensor: str) -> str:
    """Returns the node name in a tensor name such as `node:1` or `^node`."""
    return tensor.lstrip("^").partition(":")[0]


def port_of(tensor: str) -> int:
    """Returns the output index (port) in a tensor name: 1 for `node:1`, and 0 for `node`."""
    return int(tensor.partition(":")[2] or 0)


def data_inputs(node: Node) -> list[str]:
    """Returns a node's inputs without its control inputs."""
    return [tensor for tensor in node.input if tensor[0] != "^"]


def reachable(starts: Iterable[str], neighbours: Callable[[str], Iterable[str]]) -> set[str]:
    """Returns the names in `starts`, and every name that can be reached from them.

    `neighbours(name)` returns the names that are one step away from `name`.
    """
    return set(dependencies.reachable(starts, lambda name: list(neighbours(name))))


def setting(node: Node, name: str) -> Any:
    """Returns the node's attribute `name` as an AttrValue, or the op's default for it."""
    if name in node.attr:
        return node.attr[name]
    return next(x.default_value for x in op_definition(node.op).attr if x.name == name)


def cause(error: Exception) -> str:
    """Returns one line that says why a TensorFlow call failed, for use in an error message.

    It is the first informative line of `error`, preceded by the failing node's name if that is
    known.
    """
    text = getattr(error, "message", str(error))
    lines = (line.strip() for line in text.rpartition("\nNode: ")[2].splitlines())
    noise = ("Graph exec", "Detected", "File ", "in user code", "'")
    first = next((x for x in lines if x and not x.startswith(noise)), "")[:300].rstrip(". ")
    node = getattr(error, "node_def", None)
    return f"the node {node.name} ({node.op}) says: {first}" if node else first


@contextlib.contextmanager
def explained(what: str, remedy: str) -> Iterator[None]:
    """Turns a `ValueError` or `tf.errors.OpError` in the `with` block into an `InputError`.

    The message is "`what`: TensorFlow's reason. `remedy`", where `what` says what failed and
    `remedy` tells the user what to do.
    """
    try:
        yield
    except (ValueError, tf.errors.OpError) as error:
        raise InputError(f"{what}: {cause(error)}. {remedy}") from None


def attribute(value: Any) -> Any:
    """Converts a dtype, shape, string or number to an AttrValue. Other values pass through."""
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
    """Returns a new CPU-only session for the default graph.

    TensorFlow's graph optimizers make several copies of every constant, so they are off unless
    `optimize` is set, as it is for measuring latency.
    """
    config = tf.ConfigProto(device_count={"GPU": 0}, allow_soft_placement=True)
    if not optimize:
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
    return tf.Session(config=config)


class Graph:
    """An editable GraphDef with named inputs and outputs.

    `nodes` maps names to NodeDefs. The values of Const nodes are kept apart, as NumPy arrays in
    `values`. Tensors are named `node` or `node:port`, never `node:0`.

    Args:
        graph_def: The GraphDef to copy the nodes and the function library from.
        inputs: The names of the input placeholders.
        outputs: The names of the output tensors.
    """

    def __init__(self, graph_def: Any, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self.inputs, self.outputs = list(inputs), list(outputs)
        # Copied, because a reference to part of a protobuf keeps the whole protobuf in memory.
        self.library = tf.GraphDef(library=graph_def.library).library
        self.nodes: dict[str, Node] = {}
        self.values: dict[str, Any] = {}
        # Each node's `_output_shapes` attribute, if the graph was saved with shapes.
        self.saved_shapes: dict[str, Any] = {}
        for node in graph_def.node:
            adopted = self.adopt(node)
            # Before TensorFlow 1.2, an empty shape stood for any shape.
            is_old = graph_def.versions.producer < _FIRST_WITH_SCALARS and node.op == "Placeholder"
            if is_old and not adopted.attr["shape"].shape.dim:
                adopted.attr["shape"].shape.unknown_rank = True

    def adopt(self, original: Node) -> Node:
        """Adds a copy of the NodeDef `original` to this graph, and returns the copy.

        It replaces any node of that name. The copy has no device, and no attributes that start with
        an underscore. A Const's value is moved to `values`, and recorded output shapes to
        `saved_shapes`.
        """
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
        """Returns a copy of the graph. It shares the weight arrays, which are never modified."""
        copy = Graph(tf.GraphDef(library=self.library), self.inputs, self.outputs)
        copy.nodes = {
            name: tf.NodeDef.FromString(n.SerializeToString()) for name, n in self.nodes.items()
        }
        copy.values, copy.saved_shapes = dict(self.values), self.saved_shapes
        return copy

    def put(self, name: str, op: str, inputs: Iterable[str] = (), **attributes: Any) -> str:
        """Adds a node, replacing any node of that name, and returns the name.

        `op` is the op type, and `inputs` are tensor names. The keyword arguments become the node's
        attributes, and may be AttrValues, dtypes, shapes, strings or numbers.
        """
        values = {key: attribute(value) for key, value in attributes.items()}
        self.nodes[name] = tf.NodeDef(name=name, op=op, input=list(inputs), attr=values)
        self.values.pop(name, None)
        return name

    def constant(self, name: str, value: Any) -> str:
        """Adds a Const node, replacing any node of that name, and returns the name."""
        value = np.asarray(value)
        self.put(name, "Const", dtype=tf.as_dtype(value.dtype))
        self.values[name] = value
        return name

    def unused_name(self, name: str) -> str:
        """Returns `name`, with underscores appended until no node has that name."""
        while name in self.nodes:
            name += "_"
        return name

    def producer(self, tensor: str) -> Node:
        """Returns the node that produces a tensor."""
        return self.nodes[node_of(tensor)]

    def type_of(self, tensor: str) -> Any:
        """Returns a tensor's dtype, or None if its node has no such output."""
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
        """Returns a tensor's shape as recorded in the GraphDef, or an unknown shape."""
        shapes = tf.AttrValue.FromString(self.saved_shapes.get(node_of(tensor), b"")).list.shape
        return tf.TensorShape(shapes[port_of(tensor)] if port_of(tensor) < len(shapes) else None)

    def origin(self, tensor: str) -> str:
        """Returns the source of a tensor, looking back through Identity, Enter and Switch ops."""
        while (node := self.producer(tensor)).op in COPIES:
            tensor = node.input[0]
        return tensor

    def consumers(self) -> dict[str, list[Node]]:
        """Returns the nodes that read each tensor, by tensor name.

        Each output of the graph has an extra, empty NodeDef in its list, so that it counts as read.
        """
        found = collections.defaultdict(list, {name: [tf.NodeDef()] for name in self.outputs})
        for node in self.nodes.values():
            for tensor in node.input:
                found[tensor].append(node)
        return found

    def redirect(self, replacements: Mapping[str, str]) -> None:
        """Rewires the inputs of all nodes, given a mapping from old tensor names to new ones.

        Chains are followed: if a maps to b and b to c, the readers of a then read c. The lists
        `inputs` and `outputs` are not changed.
        """
        for node in self.nodes.values():
            for place, tensor in enumerate(node.input):
                while tensor in replacements:
                    tensor = replacements[tensor]
                node.input[place] = tensor

    def replace(self, name: str, results: Sequence[str]) -> None:
        """Makes the readers of output i of the node `name` get the tensor `results[i]` instead.

        The node becomes an Identity of the first result, so that its name stays valid. If `results`
        is empty or holds control inputs, the node becomes a NoOp that waits for them.
        """
        self.redirect({f"{name}:{port}": tensor for port, tensor in enumerate(results) if port})
        if results and results[0][0] != "^":
            self.put(name, "Identity", results[:1], T=self.type_of(results[0]))
        else:
            self.put(name, "NoOp", results)

    def ancestors(self, tensors: Iterable[str]) -> list[Node]:
        """Returns the nodes that these tensors depend on, including their own nodes.

        The order is topological, except for the NextIteration edges of loops.
        """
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

    def needed_nodes(self) -> list[Node]:
        """Returns the nodes that the graph's outputs depend on, in the order of `ancestors`."""
        return self.ancestors(self.outputs)

    def needed_names(self) -> set[str]:
        """Returns the names of the nodes that the graph's outputs depend on."""
        return {node.name for node in self.needed_nodes()}

    def part(self, tensors: Sequence[str]) -> "Graph":
        """Returns a new `Graph` whose outputs are `tensors`, with only the nodes that they need.

        It keeps all of this graph's inputs. The NodeDefs are shared between the two graphs, not
        copied.
        """
        part = Graph(tf.GraphDef(library=self.library), self.inputs, tensors)
        part.nodes, part.values = self.nodes, self.values
        part.prune_with_library()
        return part

    def prune(self) -> None:
        """Removes all nodes but the inputs and what the outputs need, and sorts topologically."""
        self.nodes = {node.name: node for node in self.ancestors([*self.inputs, *self.outputs])}
        self.values = {name: value for name, value in self.values.items() if name in self.nodes}

    def prune_with_library(self) -> None:
        """Removes the nodes that the outputs do not need, and then the library's unused functions.

        The inputs stay, as in `prune`, and the devices of the remaining functions are cleared. The
        unused functions of an input pipeline may contain ops that TensorFlow no longer has.
        """
        self.prune()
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

    def set_batch_size(self, size: int) -> None:
        """Sets dimension 0 of every input placeholder. A size of -1 allows any batch size."""
        for name in self.inputs:
            self.nodes[name].attr["shape"].shape.dim[0].size = size

    @property
    def specs(self) -> dict[str, tuple[str, list[int | None]]]:
        """The dtype name and the shape of each input, by name."""
        stated = {name: self.nodes[name].attr for name in self.inputs}
        return {
            name: (tf.as_dtype(x["dtype"].type).name, tf.TensorShape(x["shape"].shape).as_list())
            for name, x in stated.items()
        }

    @property
    def weight_bytes(self) -> int:
        """The total size of the graph's constants, in bytes."""
        return sum(value.nbytes for value in self.values.values())

    def to_graph_def(self, fed: Iterable[str] = ()) -> Any:
        """Returns the graph as a GraphDef. The constants named in `fed` become placeholders."""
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
        """Writes the graph to a file as a binary or text GraphDef.

        It writes one node at a time to save memory: concatenated protobufs parse as one message.
        """
        for node in (*self.nodes.values(), None):
            part = tf.GraphDef(node=[self._complete(node)]) if node else self._header()
            file.write(text_format.MessageToBytes(part) if as_text else part.SerializeToString())

    @contextlib.contextmanager
    def running(self, tensors: Sequence[str] | None = None) -> Iterator[Runner]:
        """Opens a CPU session, and yields a function that computes `tensors` for one batch.

        The function takes arrays by input name, and returns arrays by tensor name. `tensors`
        defaults to the graph's outputs. Large constants are fed through placeholders, which avoids
        copying them into the session's graph.
        """
        wanted = self.outputs if tensors is None else tensors
        imported, fed = self.part(wanted).imported()
        with imported.as_default():
            # Fetch through an Identity: a directly fetched convolution would bypass its oneDNN
            # workaround.
            copies = {x: tf.identity(imported.get_tensor_by_name(_full(x))) for x in wanted}
            opened = session()
        rules.work_around_onednn(imported)

        def run_batch(batch: Arrays) -> Arrays:
            with explained("the frozen graph does not run", _OTHER_NODES):
                feeds = {_full(name): value for name, value in {**fed, **batch}.items()}
                return dict(opened.run(copies, feeds))

        with contextlib.closing(opened):
            yield run_batch

    def imported(self) -> tuple[Any, Arrays]:
        """Imports the graph into a new `tf.Graph`, in which large constants are placeholders.

        Returns:
            The `tf.Graph`, and the values to feed to those placeholders, by name.
        """
        fed = {
            name: value
            for name, value in self.values.items()
            if value.size >= _MIN_FED_VALUES and not self.nodes[name].input
        }
        with (
            tf.Graph().as_default() as graph,
            explained("TensorFlow cannot import the graph to export", _OTHER_NODES),
        ):
            tf.import_graph_def(self.to_graph_def(fed), name="")
        return graph, fed

    def _header(self) -> Any:
        header = tf.GraphDef(versions={"producer": _PRODUCER})
        if self.library.function:
            header.library.CopyFrom(self.library)
        return header

    def _complete(self, node: Node) -> Node:
        """Returns a copy of a node in the form in which it goes into a GraphDef.

        A Const gets its value back from `values`. Attributes that TensorFlow 1.15 does not know are
        removed if they have their default value, so that 1.15 can load the result.
        """
        whole = tf.NodeDef.FromString(node.SerializeToString())
        if node.name in self.values:
            value = self.values[node.name]
            whole.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value))
            # Store raw bytes. TensorFlow would store each float16 value as a separate integer.
            if value.dtype == np.float16:
                whole.attr["value"].tensor.ClearField("half_val")
                whole.attr["value"].tensor.tensor_content = value.tobytes()
        for known in getattr(op_definition(node.op), "attr", ()):
            is_newer = known.name in (*_NEWER_ATTRIBUTES, *_NEWER_BY_OP.get(node.op, ()))
            if is_newer and whole.attr.get(known.name) == known.default_value:
                del whole.attr[known.name]
        return whole


def run(opened: Any, batch: Arrays, tensors: Sequence[str]) -> Arrays:
    """Runs the session `opened`, and returns the values of `tensors`, by name.

    `batch` maps tensor names to the arrays to feed. Any name may leave out `:0`.
    """
    feeds = {_full(name): value for name, value in batch.items()}
    return dict(opened.run({tensor: _full(tensor) for tensor in tensors}, feeds))


def _full(tensor: str) -> str:
    return tensor if ":" in tensor else f"{tensor}:0"
