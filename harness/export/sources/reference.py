"""Runs a stored graph with real variables and tables, to give the outputs its export must match."""

import contextlib
from collections.abc import Iterator
from typing import Any

from harness.compat import tf
from harness.errors import InputError
from harness.export.graph import editable as graphs
from harness.export.graph import layout, tables, writes
from harness.export.graph.editable import Arrays, Graph
from harness.export.sources.state import State
from harness.graph_edits import rules
from harness.host import process


@contextlib.contextmanager
def opened(graph: Graph, state: State) -> Iterator[graphs.Runner]:
    """Loads a graph and its saved state into a session, and yields a function that runs a batch.

    `state` holds the values of the variables and lookup tables. The function takes arrays by input
    name, and returns arrays by output name. `graph` is pruned in place, and is converted to NHWC if
    oneDNN is off.
    """
    graph.prune_with_library()
    if not process.uses_onednn():
        layout.channels_last(graph)
    imported, constants = graph.imported()
    rules.work_around_onednn(imported)
    with imported.as_default():
        session = graphs.session()
        with graphs.explained(
            "--checkpoint: the saved values do not match the graph's variables",
            "Use a graph and a checkpoint from the same model.",
        ):
            fill, values = _filling(graph, state, session)
            session.run(fill, values)
    # A graph that changes its variables starts each run from the checkpoint, as its export does.
    refills = [(fill, values)] * bool(writes.writers(graph))
    del values

    def run(batch: Arrays) -> Arrays:
        for refill in refills:
            session.run(*refill)
        shapes = {name: list(value.shape) for name, value in batch.items()}
        remedy = (
            "Pass the right shapes in --input_shapes, or a file of real inputs in "
            "--validation_files."
        )
        with graphs.explained(f"the graph does not run on inputs of shape {shapes}", remedy):
            return graphs.run(session, {**constants, **batch}, graph.outputs)

    with contextlib.closing(session):
        yield run


def _filling(graph: Graph, state: State, session: tf.Session) -> tuple[Any, Arrays]:
    """Returns an op that loads the saved values into the variables and tables, and its feeds.

    The op is added to the graph of `session`, into which `graph` has been imported, and is not run.
    `state` holds the values. Raises `InputError` if it lacks one of the variables.
    """
    loads, feeds = [], {}

    def fed(value: object, dtype: int) -> tf.Tensor:
        feeds[placeholder := tf.placeholder(tf.as_dtype(dtype))] = value
        return placeholder

    for node in graph.nodes.values():
        if node.op not in writes.VARIABLES | tables.TABLES:
            continue
        target, ops = session.graph.get_tensor_by_name(f"{node.name}:0"), tf.raw_ops
        if node.name in state.tables:
            dtypes = (node.attr[f"{part}_dtype"].type for part in ("key", "value"))
            keys, values = map(fed, state.tables[node.name], dtypes)
            load = ops.LookupTableImportV2 if node.op.endswith("V2") else ops.LookupTableImport
            loads.append(load(table_handle=target, keys=keys, values=values))
        elif node.name in state.variables:
            value = fed(state.variables[node.name], node.attr["dtype"].type)
            if node.op == "VarHandleOp":
                loads.append(ops.AssignVariableOp(resource=target, value=value))
            else:
                loads.append(ops.Assign(ref=target, value=value, validate_shape=False))
        else:
            raise InputError(
                f"the outputs need the variable {node.name}, which was never saved in the "
                "checkpoint. Choose other --output_node_names, or make that variable an input with "
                "--input_node_names."
            )
    return tf.group(loads), feeds
