"""Writes and runs exports that are frozen GraphDefs, in binary or text form."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from harness.compat import tf
from harness.export.formats.base import Format, Signature, WriteOptions, require_fit
from harness.export.graph import editable as graphs
from harness.export.graph.editable import Graph, Runner
from harness.export.quantization import quantizers
from harness.graph_edits import rules

# Importing a GraphDef makes five copies of its weights, so a file over this size is run with its
# weights fed through placeholders.
_MAX_IMPORTED_BYTES = 200e6
_TEXT_GROWTH = 3


def prepared(options: WriteOptions) -> Graph:
    """Quantizes `options.graph` in place as `options.mode` asks, and returns it.

    The GraphDef and SavedModel formats both call this before writing. In float32 mode it changes
    nothing.
    """
    graph = options.graph
    if options.mode == "float16_weights":
        quantizers.store_float16(graph)
    elif options.mode != "float32":
        quantizers.store_int8(graph)
        quantizers.quantize_activations(graph, options.ranges, options.symmetric)
    return graph


def write(options: WriteOptions, path: Path) -> None:
    """Quantizes the graph as requested, and writes it to `path` as a GraphDef.

    `options` holds the graph, which is changed in place, and says how to quantize it and whether to
    write text. Raises `InputError` if the file would exceed 2 GB.
    """
    graph = prepared(options)
    require_fit(graph.weight_bytes * (_TEXT_GROWTH if options.as_text else 1), "the GraphDef")
    with path.open("wb") as file:
        graph.write(file, options.as_text)


@contextlib.contextmanager
def opened(path: Path, signature: Signature) -> Iterator[Runner]:
    """Loads a GraphDef into a session, and yields a function that runs one batch."""
    if path.stat().st_size > _MAX_IMPORTED_BYTES:
        with Graph(_read(path), signature.inputs, signature.outputs).running() as run:
            yield run
        return
    with tf.Graph().as_default():
        tf.import_graph_def(_read(path), name="")
        session = graphs.session(optimize=True)
    rules.work_around_onednn(session.graph)
    with contextlib.closing(session):
        yield lambda batch: graphs.run(session, batch, signature.outputs)


def _read(path: Path) -> Any:
    content = path.read_bytes()
    if content.startswith(b"node {"):
        return text_format.Parse(content, tf.GraphDef())
    return tf.GraphDef.FromString(content)


FORMAT = Format(write, opened)
