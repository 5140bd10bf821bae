"""A SavedModel of the frozen graph. Only weights beyond a GraphDef's limit become variables."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from harness.checkpoints import loading
from harness.compat import tf
from harness.export import graph as graphs
from harness.export import plan as plans
from harness.export.formats import graphdef
from harness.export.graph import Runner
from harness.export.plan import Ends, Plan


def write(plan: Plan, path: Path) -> None:
    graph, keys = graphdef.prepared(plan), plan.keys
    loading.refuse_unusable_path(path, "--output_file")
    is_large = graph.weight_bytes > plans.MAX_FILE_BYTES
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
        signature = tf.saved_model.predict_signature_def(inputs, outputs)
        builder = tf.saved_model.Builder(str(path))
        builder.add_meta_graph_and_variables(
            session, ["serve"], {"serving_default": signature}, strip_default_attrs=True
        )
        builder.save()


@contextlib.contextmanager
def opened(path: Path, ends: Ends) -> Iterator[Runner]:
    with tf.Graph().as_default():
        session = graphs.session(optimize=True)
        tf.saved_model.load(session, ["serve"], str(path))
    with contextlib.closing(session):
        yield lambda batch: graphs.run(session, batch, ends.outputs)
