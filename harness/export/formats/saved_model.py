"""Writes and runs exports that are SavedModels of a frozen graph.

The weights stay constants, unless they exceed a GraphDef's 2 GB limit. Then they become variables.
"""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from harness.checkpoints import loading
from harness.compat import Session, tf
from harness.export.formats import base, graphdef
from harness.export.formats.base import Format, Signature, WriteOptions
from harness.export.graph import editable as graphs
from harness.export.graph.editable import Runner
from harness.graph_edits import rules


def write(options: WriteOptions, path: Path) -> None:
    """Quantizes the graph as requested, and writes it to `path` as a SavedModel.

    `options` holds the frozen graph, which is changed in place, and says how to quantize it. If the
    weights exceed a GraphDef's 2 GB limit, they are stored as variables.
    """
    graph, keys = graphdef.prepared(options), options.keys
    loading.refuse_unusable_path(path, "--output_file")
    is_large = graph.weight_bytes > base.MAX_FILE_BYTES
    moved = {name: x for name, x in graph.values.items() if is_large and x.ndim > 1}
    with tf.Graph().as_default() as built, graphs.session() as session:
        reads = {}
        for name, value in moved.items():
            start = tf.placeholder(value.dtype, value.shape)
            variable = tf.Variable(start, name=f"weights/{name}", use_resource=True)
            session.run(variable.initializer, {start: value})
            reads[f"{name}:0"] = variable.read_value()
        tf.import_graph_def(graph.to_graph_def(fed=moved), reads, name="")
        inputs, outputs = (
            {keys[name]: built.get_tensor_by_name(f"{name}:0") for name in names}
            for names in (graph.inputs, graph.outputs)
        )
        signature = tf.saved_model.predict_signature_def(inputs, outputs)
        save(session, {"serving_default": signature}, path)


def save(session: Session, signatures: Mapping[str, Any], path: Path, init_op: Any = None) -> None:
    """Writes the default graph and the session's variables as a SavedModel with the tag `serve`.

    Args:
        session: Holds the values of the variables.
        signatures: The SignatureDefs, by key.
        path: The directory to write.
        init_op: An op for the loader to run after it has restored the variables.
    """
    builder = tf.saved_model.Builder(str(path))
    builder.add_meta_graph_and_variables(
        session,
        ["serve"],
        signatures,
        assets_collection=tf.get_collection(tf.GraphKeys.ASSET_FILEPATHS),
        main_op=init_op,
        clear_devices=True,
        strip_default_attrs=True,
    )
    builder.save()


@contextlib.contextmanager
def opened(path: Path, signature: Signature) -> Iterator[Runner]:
    """Loads a SavedModel into a session, and yields a function that runs one batch."""
    with tf.Graph().as_default():
        session = graphs.session(optimize=True)
        tf.saved_model.load(session, ["serve"], str(path))
        rules.work_around_onednn(session.graph)
    with contextlib.closing(session):
        yield lambda batch: graphs.run(session, batch, signature.outputs)


FORMAT = Format(write, opened)
