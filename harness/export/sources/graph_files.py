"""Reads a `.meta` file, a GraphDef or a SavedModel, without needing the ops that it uses."""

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
from harness.export.options import holds_its_ends, is_graph_def, is_saved_model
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
    """A MetaGraphDef, and the files that it and its variables came from."""

    proto: Any
    # The file or directory, and the prefix of the variables, which may have none.
    path: Path
    variables: Path | None
    # Set if the graph is not the checkpoint's own, but was named with --input_graph.
    is_borrowed: bool = False

    @functools.cached_property
    def signature(self) -> Any:
        """The serving signature, or an empty one."""
        named = {k: v for k, v in sorted(self.proto.signature_def.items()) if k[:2] != "__"}
        usual = named.get("serving_default") or named.get("predict")
        if named and not usual:
            log.info("There is no default signature, so %r is used.", next(iter(named)))
        return usual or next(iter(named.values()), self.proto.signature_def.GetEntryClass()().value)

    @property
    def last_nodes(self) -> list[str]:
        """The outputs of a frozen graph: the nodes that give something, and that none reads."""
        nodes = self.proto.graph_def.node if self.variables is None else ()
        read = {node_of(tensor) for node in nodes for tensor in node.input}
        idle = ("Const", "NoOp", "Assert", "Placeholder", "Initialize", "LookupTableImport")
        last = (x for x in nodes if x.name not in read and not x.op.startswith(idle))
        return [f"{x.name}:{n}" for x in last for n in range(4 if x.op == POST_PROCESS else 1)]

    @property
    def assets(self) -> list[Any]:
        """A SavedModel's AssetFileDefs, which older ones keep in a collection."""
        packed = self.proto.collection_def["saved_model_assets"].any_list.value
        return [*self.proto.asset_file_def, *(parse_asset(each.value) for each in packed)]


def read(name: str, input_graph: str | None = None) -> MetaGraph:
    given = Path(name).expanduser()
    if input_graph and holds_its_ends(name):
        raise InputError(
            f"--input_graph takes its weights from a checkpoint, and {name} is a whole graph. Give "
            "a checkpoint, or drop --input_graph."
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
    """Many programs write the graph once, and then only the weights."""
    own, others = meta_graph_of(prefix), sorted(prefix.parent.glob("*.meta"))
    if own.is_file():
        return own
    if len(others) != 1:
        found = f", and {others[0].name} and {len(others) - 1} more lie beside it" if others else ""
        raise InputError(
            f"--checkpoint: {own} is missing{found}. Node names refer to a graph, so copy it too, "
            "or name one with --input_graph."
        )
    log.info("%s is missing, so the graph is that of %s.", own.name, others[0])
    return others[0]


def read_graph(path: Path, prefix: Path | None, flag: str = "--checkpoint") -> MetaGraph:
    """A `.meta` file, or else a GraphDef, which is text if its name says so."""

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
    try:
        graphs = parse(files.read_bytes(path, flag, MAX_BYTES))
    except (DecodeError, text_format.ParseError, RecursionError):
        graphs = []
    for graph in graphs:
        names = {node.name for node in graph.graph_def.node}
        if not names or not all(node_of(x) in names for n in graph.graph_def.node for x in n.input):
            graphs = []
    if not graphs:
        raise InputError(f"{flag}: {path} is damaged, or is no graph. Copy or save it again.")
    return graphs


def tensors_of(side: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """The keys and the tensors of one side of a signature. A sparse tensor has three."""
    for key, info in sorted(side.items()):
        if info.name:
            yield key, info.name.removesuffix(":0")
        for part in _SPARSE_PARTS if info.HasField("coo_sparse") else ():
            yield (
                f"{key}_{part}",
                getattr(info.coo_sparse, f"{part}_tensor_name").removesuffix(":0"),
            )


def shape_of(graph: Graph, tensor: str) -> Shape | None:
    """As the graph states it. None is a shape of any rank."""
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
    """The tensors by which an input pipeline feeds the graph."""
    if not node.op.startswith(_FEEDERS):
        return []
    types = next(
        node.attr[x] for x in ("output_types", "component_types", "dtypes") if x in node.attr
    )
    count = len(types.list.type)
    return [f"{node.name}:{port}".removesuffix(":0") for port in range(count)]
