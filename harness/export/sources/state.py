"""Reads the values of a stored graph's variables, and the contents of its lookup tables."""

import logging
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.checkpoints import loading
from harness.compat import tf
from harness.errors import InputError
from harness.export import plain_ops
from harness.export.graph import editable as graphs
from harness.export.graph import splicing, writes
from harness.export.graph.editable import Graph, Node, node_of
from harness.export.graph.tables import Contents
from harness.export.sources.graph_files import MetaGraph

log = logging.getLogger(__name__)

_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")


@dataclass(frozen=True)
class State:
    """The values of a graph's variables and the contents of its lookup tables, by node name."""

    variables: dict[str, Any]
    tables: Mapping[str, Contents]


def read(meta: MetaGraph, tables: Collection[str]) -> State:
    """Returns the values of all saved variables, and the contents of the named lookup tables.

    `meta` is the stored graph with the path of its checkpoint, and `tables` holds node names. In a
    temporary session, this runs the graph's own restore op, which handles renamed and partitioned
    variables, and then the table initializers.
    """
    saver, part = meta.proto.saver_def, Graph(meta.proto.graph_def, [], [])
    restoring = [saver.restore_op_name] if saver.restore_op_name in part.nodes else []
    restored = {node.name: node for node in part.ancestors(restoring)}
    assignments = list(_assignments_at_loading(meta, part, restored))
    held = [*restored.values(), *(writes.holder(part, x) for x in assignments)]
    reads = {x.name: _read(part, x) for x in held if x.op in writes.VARIABLES}
    unsaved = [name for name in tables if name not in restored]
    initializers = [*_initializers(meta, part, unsaved), *assignments]
    exports = {name: _export(part, part.nodes[name]) for name in tables}
    wanted = [*reads.values(), *(tensor for pair in exports.values() for tensor in pair)]
    if not wanted:
        return State(_by_name(meta), {})
    part.outputs = [*restoring, *initializers, *wanted]
    files = _vocabulary_files(meta, part, initializers)
    splicing.expand(part, plain_ops.CUDNN_PARAMS, flatten=False)
    part.prune_with_library()
    try:
        with tf.Graph().as_default(), graphs.session() as session:
            tf.import_graph_def(part.to_graph_def(), name="")
            if restoring:
                session.run(restoring, {saver.filename_tensor_name: str(meta.variables)})
            session.run(initializers, files)
            found = graphs.run(session, {}, wanted)
    except loading.READ_ERRORS as error:
        raise InputError(
            f"--checkpoint: cannot restore {meta.path} from {meta.variables}: "
            f"{graphs.cause(error)}. Check that the graph and the checkpoint are complete, and "
            "come from the same model."
        ) from None
    return State(
        {name: found[read] for name, read in reads.items()} or _by_name(meta),
        {name: Contents(*(found[x] for x in pair)) for name, pair in exports.items()},
    )


def _by_name(meta: MetaGraph) -> dict[str, Any]:
    """Returns all tensors of the checkpoint by name, if `meta` is a GraphDef that has no Saver.

    Returns an empty dictionary for any other graph: one with a Saver is restored by that Saver, and
    a frozen graph or a SavedModel without a Saver has no variables.
    """
    if meta.variables is None or meta.proto.saver_def.restore_op_name or meta.path.is_dir():
        return {}
    reader = tf.train.NewCheckpointReader(str(meta.variables))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def _read(graph: Graph, variable: Node) -> str:
    """Returns the name of a tensor with a variable's value, adding a read op if one is needed."""
    if variable.op != "VarHandleOp":
        return str(variable.name)
    name = graph.unused_name(f"{variable.name}/value")
    return graph.put(name, "ReadVariableOp", [variable.name], dtype=variable.attr["dtype"])


def _export(graph: Graph, table: Node) -> tuple[str, str]:
    """Adds a LookupTableExport op for a table, and returns the names of its keys and values."""
    op = "LookupTableExport" + "V2" * table.op.endswith("V2")
    types = {"Tkeys": table.attr["key_dtype"], "Tvalues": table.attr["value_dtype"]}
    name = graph.put(graph.unused_name(f"{table.name}/contents"), op, [table.name], **types)
    return name, f"{name}:1"


def _init_ops(meta: MetaGraph) -> list[str]:
    """Returns the names of the ops that TensorFlow's loader runs after restoring a SavedModel."""
    collections, signatures = meta.proto.collection_def, meta.proto.signature_def
    found = [x for key in _INIT_COLLECTIONS for x in collections[key].node_list.value]
    return found + [x.name for x in signatures["__saved_model_init_op"].outputs.values()]


def _assignments_at_loading(
    meta: MetaGraph, graph: Graph, restored: Collection[str]
) -> Iterator[str]:
    """Yields the names of the variable assignments that a SavedModel's init ops perform.

    They may initialize local variables, or copy moving averages into the weights. `restored` names
    the nodes that the Saver's restore op uses. The initializers of the variables among them are
    left out, since they would overwrite the restored values.
    """
    for node in graph.ancestors(x for x in _init_ops(meta) if node_of(x) in graph.nodes):
        if writes.is_write(node) and (variable := writes.variable_read(graph, node.input[0])):
            # `main_op()` holds every initializer, which would put random weights back.
            is_initializer = node.name == f"{variable.name}/Assign"
            if not (is_initializer and variable.name in restored):
                yield node.name


def _initializers(meta: MetaGraph, graph: Graph, tables: Collection[str]) -> Iterator[str]:
    """Yields the names of the ops that fill these lookup tables.

    `tables` holds node names. A table without an initializer of its own gets the init ops of the
    SavedModel `meta`. If there are none of those either, an immutable table raises `InputError`.
    """
    consumers, general = graph.consumers(), _init_ops(meta)
    for name in tables:
        own = [
            x.name for x in consumers[name] if x.op.startswith(("InitializeT", "LookupTableImp"))
        ]
        if not (own or general) and graph.nodes[name].op.startswith("HashTable"):
            raise InputError(
                f"the node {name} is a lookup table that has no initializer in this graph. Pass a "
                "graph that has its initializer as --input_graph, or make the lookup's result an "
                "input with --input_node_names."
            )
        yield from own[:1] or map(node_of, general)


def _vocabulary_files(meta: MetaGraph, graph: Graph, initializers: list[str]) -> dict[str, str]:
    """Finds the vocabulary files that the ops named in `initializers` read into lookup tables.

    Returns a feed dictionary from each filename tensor to the file's path. The path in the graph
    may no longer exist, so files are also looked for near the checkpoint or SavedModel of `meta`.
    Raises `InputError` if one is missing.
    """
    needed, folder = graph.ancestors(initializers), (meta.variables or meta.path).parent
    folder = meta.path if meta.path.is_dir() else folder
    saved = {node_of(asset.tensor_info.name): asset.filename for asset in meta.assets}
    named = {node.name: f"assets/{saved[node.name]}" for node in needed if node.name in saved}
    for node in (x for x in needed if x.op.startswith("InitializeTableFromTextFile")):
        if (name := graph.origin(node.input[1])) in graph.values and name not in named:
            named[name] = os.fsdecode(graph.values[name].item())
    found = {}
    for name, given in named.items():
        beside = (folder / place / Path(given).name for place in ("", "assets"))
        above = (parent / given for parent in folder.absolute().parents)
        if not (path := next(filter(Path.is_file, (folder / given, *beside, *above)), None)):
            raise InputError(
                f"the node {name} fills a lookup table from {given}, which is missing. Copy that "
                f"file to {folder / Path(given).name}."
            )
        log.info("Filling a lookup table from %s.", path)
        found[f"{name}:0"] = str(path)
    return found
