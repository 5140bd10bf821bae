"""Reads a `.meta` file, a GraphDef or a SavedModel, even if it has ops that TensorFlow lacks."""

import functools
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from harness.checkpoints import loading
from harness.compat import parse_asset, parse_saved_model, tf
from harness.errors import InputError
from harness.export.detections import POST_PROCESS
from harness.export.graph.editable import Graph, Node, node_of, port_of
from harness.export.options import is_graph_def, is_saved_model, is_self_contained
from harness.storage import files
from harness.storage.run_files import meta_graph_of

log = logging.getLogger(__name__)

MAX_BYTES = 2**31 - 1
PLACEHOLDERS = {"Placeholder", "PlaceholderWithDefault"}
LAYERS = {
    *("MatMul", "BatchMatMul", "BatchMatMulV2", "Conv2D", "Conv3D", "Conv2DBackpropInput"),
    "DepthwiseConv2dNative",
}

Shape = list[int | None]

_FEEDERS = ("IteratorGetNext", "QueueDequeue", "Unstage")
_SPARSE_PARTS = ("indices", "values", "dense_shape")


@dataclass(frozen=True)
class MetaGraph:
    """A MetaGraphDef, with the paths of its file and of the checkpoint that holds its variables."""

    proto: Any
    # The graph's file or SavedModel directory, and the checkpoint prefix (None if it is frozen).
    path: Path
    variables: Path | None
    # Set if the graph is not the checkpoint's own, but was named with --input_graph.
    is_borrowed: bool = False

    @functools.cached_property
    def signature(self) -> Any:
        """The serving SignatureDef, or an empty one if the graph has none."""
        named = {k: v for k, v in sorted(self.proto.signature_def.items()) if k[:2] != "__"}
        usual = named.get("serving_default") or named.get("predict")
        if named and not usual:
            log.info(
                "The SavedModel has no default serving signature, so %r is used.", next(iter(named))
            )
        return usual or next(iter(named.values()), self.proto.signature_def.GetEntryClass()().value)

    @property
    def last_nodes(self) -> list[str]:
        """The names of a frozen graph's likely outputs: computed tensors that no node reads.

        The list is empty for a graph that has a checkpoint or is a SavedModel.
        """
        nodes = self.proto.graph_def.node if self.variables is None else ()
        read = {node_of(tensor) for node in nodes for tensor in node.input}
        idle = ("Const", "NoOp", "Assert", "Placeholder", "Initialize", "LookupTableImport")
        last = (x for x in nodes if x.name not in read and not x.op.startswith(idle))
        return [f"{x.name}:{n}" for x in last for n in range(4 if x.op == POST_PROCESS else 1)]

    @property
    def assets(self) -> list[Any]:
        """A SavedModel's AssetFileDefs, including those that older ones keep in a collection."""
        packed = self.proto.collection_def["saved_model_assets"].any_list.value
        return [*self.proto.asset_file_def, *(parse_asset(each.value) for each in packed)]


def read(name: str, input_graph: str | None = None) -> MetaGraph:
    """Reads the graph that --checkpoint refers to.

    Args:
        name: A checkpoint prefix or directory, a SavedModel, or a frozen GraphDef.
        input_graph: A graph file to use in place of a checkpoint's own `.meta` file.
    """
    given = Path(name).expanduser()
    if input_graph and is_self_contained(name):
        raise InputError(
            f"--input_graph needs a checkpoint to take its weights from, but --checkpoint={name} "
            "is a SavedModel or a frozen graph. Set --checkpoint to a training checkpoint, or "
            "remove --input_graph."
        )
    if is_saved_model(name):
        directory = given if given.is_dir() else given.parent
        loading.refuse_unusable_path(directory, "--checkpoint")
        graphs = _parsed(directory / "saved_model.pb", parse_saved_model, "--checkpoint")
        proto = max(graphs, key=lambda graph: "serve" in graph.meta_info_def.tags)
        return MetaGraph(proto, directory, directory / "variables/variables")
    if is_graph_def(name):
        return read_graph(given, None)
    prefix = loading.locate(name, "--checkpoint").prefix
    if input_graph:
        return read_graph(Path(input_graph).expanduser(), prefix, "--input_graph")
    named = (x for x in (given, given / ".meta") if x.name.endswith(".meta") and x.is_file())
    return read_graph(next(named, None) or _meta_beside(prefix), prefix)


def _meta_beside(prefix: Path) -> Path:
    """Returns a checkpoint's `.meta` file, or else the only `.meta` file in its directory.

    Many programs write the graph once, and afterwards save only the weights.
    """
    own, others = meta_graph_of(prefix), sorted(prefix.parent.glob("*.meta"))
    if own.is_file():
        return own
    if len(others) != 1:
        found = (
            f", and its directory has {len(others)} other .meta files, such as {others[0].name}"
            if others
            else ""
        )
        raise InputError(
            f"--checkpoint: the graph file {own} is missing{found}. Copy that file beside the "
            "checkpoint, or name the graph to use with --input_graph."
        )
    log.info("%s is missing, so the graph is read from %s.", own.name, others[0])
    return others[0]


def read_graph(path: Path, prefix: Path | None, flag: str = "--checkpoint") -> MetaGraph:
    """Reads a `.meta` file, or a binary or text GraphDef, into a `MetaGraph`.

    Args:
        path: The graph's file.
        prefix: The checkpoint that holds its variables, or None for a frozen graph.
        flag: The flag that named the file, for error messages.
    """

    def parse(content: bytes) -> list[Any]:
        proto = tf.MetaGraphDef()
        if path.name.endswith(".meta"):
            proto.ParseFromString(content)
        elif path.suffix == ".pbtxt" or content.startswith(b"node {"):
            text = "\n".join(files.read_lines(path, flag, max_line=MAX_BYTES))
            text_format.Parse(text, proto.graph_def, allow_unknown_field=True)
        else:
            proto.graph_def.ParseFromString(content)
        return [proto]

    return MetaGraph(_parsed(path, parse, flag)[0], path, prefix, flag == "--input_graph")


def _parsed(path: Path, parse: Any, flag: str) -> Any:
    """Reads a graph file, and returns the list of MetaGraphDefs that `parse(content)` gives.

    Raises `InputError` if the bytes cannot be parsed, or if a graph is empty or refers to a node
    that it lacks. `flag` is the flag that named the file, for the message.
    """
    try:
        graphs = parse(files.read_bytes(path, flag, MAX_BYTES))
    except (DecodeError, text_format.ParseError, RecursionError):
        graphs = []
    for graph in graphs:
        names = {node.name for node in graph.graph_def.node}
        if not names or not all(node_of(x) in names for n in graph.graph_def.node for x in n.input):
            graphs = []
    if not graphs:
        raise InputError(
            f"{flag}: {path} is damaged, or is not a TensorFlow graph. Copy the file again, or "
            "save the graph again."
        )
    return graphs


def tensors_of(tensor_infos: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yields (key, tensor name) for each entry in a SignatureDef's `inputs` or `outputs`.

    A sparse tensor gives three pairs, with the keys KEY_indices, KEY_values and KEY_dense_shape.
    """
    for key, info in sorted(tensor_infos.items()):
        if info.name:
            yield key, info.name.removesuffix(":0")
        for part in _SPARSE_PARTS if info.HasField("coo_sparse") else ():
            tensor = getattr(info.coo_sparse, f"{part}_tensor_name")
            yield f"{key}_{part}", tensor.removesuffix(":0")


def shape_of(graph: Graph, tensor: str) -> Shape | None:
    """Returns a tensor's shape as the graph records it, or None if even its rank is unknown."""
    node, shape = graph.producer(tensor), graph.saved_shape(tensor)
    if shape.rank is None and node.op in (*PLACEHOLDERS, "VariableV2", "Variable"):
        shape = tf.TensorShape(node.attr["shape"].shape)
    elif shape.rank is None and node.op.startswith("IteratorGetNext"):
        shape = tf.TensorShape(node.attr["output_shapes"].list.shape[port_of(tensor)])
    elif shape.rank is None and node.op == "Identity":
        return shape_of(graph, node.input[0])
    elif tensor in graph.values:
        return list(graph.values[tensor].shape)
    return None if shape.rank is None else list(shape.as_list())


def feeders(node: Node) -> list[str]:
    """Returns the names of the tensors that a node delivers from an input pipeline.

    These are all outputs of an IteratorGetNext, QueueDequeue or Unstage op. Other ops give [].
    """
    if not node.op.startswith(_FEEDERS):
        return []
    types = next(
        node.attr[x] for x in ("output_types", "component_types", "dtypes") if x in node.attr
    )
    count = len(types.list.type)
    return [f"{node.name}:{port}".removesuffix(":0") for port in range(count)]
