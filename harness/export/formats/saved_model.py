"""A SavedModel of the frozen graph. Only weights beyond a GraphDef's limit become variables."""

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
from harness.nn import onednn


def write(options: WriteOptions, path: Path) -> None:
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
            {keys[name]: built.get_tensor_by_name(f"{name}:0") for name in side}
            for side in (graph.inputs, graph.outputs)
        )
        save(
            session,
            {"serving_default": tf.saved_model.predict_signature_def(inputs, outputs)},
            path,
        )


def save(session: Session, signatures: Mapping[str, Any], path: Path, init_op: Any = None) -> None:
    """Writes the default graph and its variables. Training's exports are written by this too."""
    has_tables = bool(tf.get_collection(tf.GraphKeys.TABLE_INITIALIZERS))
    builder = tf.saved_model.Builder(str(path))
    builder.add_meta_graph_and_variables(
        session,
        ["serve"],
        signatures,
        assets_collection=tf.get_collection(tf.GraphKeys.ASSET_FILEPATHS),
        main_op=init_op or (tf.tables_initializer() if has_tables else None),
        clear_devices=True,
        strip_default_attrs=True,
    )
    builder.save()


@contextlib.contextmanager
def opened(path: Path, signature: Signature) -> Iterator[Runner]:
    with tf.Graph().as_default():
        session = graphs.session(optimize=True)
        tf.saved_model.load(session, ["serve"], str(path))
        onednn.add_detours(session.graph)
    with contextlib.closing(session):
        yield lambda batch: graphs.run(session, batch, signature.outputs)


FORMAT = Format(write, opened)
