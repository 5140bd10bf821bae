"""One of our models as an `ExportSource`: its `Serving` graph, built and restored."""

import contextlib
from collections.abc import Callable, Iterator

from harness.checkpoints import assets
from harness.checkpoints.info import CheckpointInfo
from harness.checkpoints.loading import Checkpoint
from harness.compat import tf
from harness.export import inference
from harness.export.graph import folding
from harness.export.graph.editable import Graph
from harness.export.sources.base import ExportSource
from harness.nn import onednn
from harness.spec import Description, Model

# Given a checkpoint, or None for random weights: its model, and what to build that with.
Recogniser = Callable[[CheckpointInfo | None], tuple[Model, Description]]


@contextlib.contextmanager
def load(checkpoint: Checkpoint | None, recognise: Recogniser) -> Iterator[ExportSource]:
    """With no checkpoint, the weights are random."""
    model, (config, settings) = recognise(checkpoint.describe() if checkpoint else None)
    serving = model.serving(config, settings)
    source = str(checkpoint.prefix) if checkpoint else None
    origin = {"source": source, "model": model.name, "config": config, "serving": settings}
    origin["compared_with"] = "model" if checkpoint else "random_weights"
    reference = (
        f"restored from the checkpoint {source}" if checkpoint else "with the same random weights"
    )
    carried = assets.read(checkpoint.prefix.parent, serving.assets) if checkpoint else {}
    with inference.restored(serving, checkpoint, "--checkpoint") as restored:
        ends = ([x.op.name for x in side] for side in (restored.inputs, restored.outputs))
        graph = Graph(onednn.remove_detours(restored.session.graph.as_graph_def()), *ends)
        graph.prune()
        variables = {variable.op.name: variable for variable in tf.global_variables()}
        folding.freeze_variables(graph, restored.session.run(variables))
        yield ExportSource(
            graph,
            restored.run,
            serving.sample,
            origin,
            f"the model {reference}",
            serving.signature_keys,
            serving,
            assets=carried,
            usual_batch_size=settings.get("batch_size"),
        )
