"""Runs a stored graph with real variables and tables: what its export must match."""

import contextlib
from collections.abc import Iterator

from harness.compat import tf
from harness.errors import InputError
from harness.export.graph import editable as graphs
from harness.export.graph import folding, layout, tables
from harness.export.graph.editable import Arrays, Graph
from harness.export.sources.state import State
from harness.host import process
from harness.nn import onednn


@contextlib.contextmanager
def opened(graph: Graph, state: State) -> Iterator[graphs.Runner]:
    graph.prune()
    graph.prune_library()
    if not process.uses_onednn():
        layout.channels_last(graph)
    imported, constants = graph.imported()
    onednn.add_detours(imported)
    with imported.as_default():
        session = graphs.session()
        with graphs.explained("--checkpoint: its values do not fit the graph", "Give one save."):
            _fill(graph, state, session)

    def run(batch: Arrays) -> Arrays:
        shapes = {name: list(value.shape) for name, value in batch.items()}
        remedy = "Give --input_shapes, or real inputs in --validation_files."
        with graphs.explained(f"the graph does not run on inputs of shape {shapes}", remedy):
            return graphs.run(session, {**constants, **batch}, graph.outputs)

    with contextlib.closing(session):
        yield run


def _fill(graph: Graph, state: State, session: tf.Session) -> None:
    writes, feeds = [], {}

    def fed(value: object, kind: int) -> tf.Tensor:
        feeds[placeholder := tf.placeholder(tf.as_dtype(kind))] = value
        return placeholder

    for node in graph.nodes.values():
        if node.op not in folding.VARIABLES | tables.TABLES:
            continue
        target, ops = session.graph.get_tensor_by_name(f"{node.name}:0"), tf.raw_ops
        if node.name in state.tables:
            kinds = (node.attr[f"{part}_dtype"].type for part in ("key", "value"))
            keys, values = map(fed, state.tables[node.name], kinds)
            load = ops.LookupTableImportV2 if node.op.endswith("V2") else ops.LookupTableImport
            writes.append(load(table_handle=target, keys=keys, values=values))
        elif node.name in state.variables:
            value = fed(state.variables[node.name], node.attr["dtype"].type)
            if node.op == "VarHandleOp":
                writes.append(ops.AssignVariableOp(resource=target, value=value))
            else:
                writes.append(ops.Assign(ref=target, value=value, validate_shape=False))
        else:
            raise InputError(
                f"the outputs need the variable {node.name}, which was never saved. Choose other "
                "--output_node_names, or name it in --input_node_names."
            )
    session.run(tf.group(writes), feeds)
