"""A frozen GraphDef, binary or text."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from harness.compat import tf
from harness.export import graph as graphs
from harness.export import quantizing
from harness.export.graph import Graph, Runner
from harness.export.plan import Ends, Plan, require_fit

# Importing a GraphDef copies its weights five times over, so a larger one is run with them fed.
_MAX_IMPORTED_BYTES = 200e6
_TEXT_GROWTH = 3


def prepared(plan: Plan) -> Graph:
    graph = plan.graph
    if plan.mode == "float16_weights":
        quantizing.store_float16(graph)
    elif plan.mode != "float32":
        quantizing.store_int8(graph)
        quantizing.quantize_activations(graph, plan.ranges, plan.symmetric)
    return graph


def write(plan: Plan, path: Path) -> None:
    graph = prepared(plan)
    require_fit(graph.weight_bytes * (_TEXT_GROWTH if plan.as_text else 1), "the GraphDef")
    with path.open("wb") as file:
        graph.write(file, plan.as_text)


@contextlib.contextmanager
def opened(path: Path, ends: Ends) -> Iterator[Runner]:
    if path.stat().st_size > _MAX_IMPORTED_BYTES:
        with Graph(_read(path), ends.inputs, ends.outputs).running() as run:
            yield run
        return
    with tf.Graph().as_default():
        tf.import_graph_def(_read(path), name="")
        session = graphs.session(optimize=True)
    with contextlib.closing(session):
        yield lambda batch: graphs.run(session, batch, ends.outputs)


def _read(path: Path) -> Any:
    content = path.read_bytes()
    if content.startswith(b"node {"):
        return text_format.Parse(content, tf.GraphDef())
    return tf.GraphDef.FromString(content)
