"""Loads a built-in model for export: builds its inference graph, and freezes its weights."""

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
from harness.graph_edits import onednn
from harness.spec import Description, Model

# Takes a checkpoint (None for random weights), and returns its model and that model's settings.
Recogniser = Callable[[CheckpointInfo | None], tuple[Model, Description]]


@contextlib.contextmanager
def load(checkpoint: Checkpoint | None, recognise: Recogniser) -> Iterator[ExportSource]:
    """Yields a built-in model as an `ExportSource`, with random weights if given no checkpoint.

    `recognise` takes the checkpoint's description, or None, and returns the model with its config
    and its serving settings. The session that runs the original model stays open during the `with`
    block.
    """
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
        names = ([x.op.name for x in tensors] for tensors in (restored.inputs, restored.outputs))
        graph = Graph(onednn.remove_workarounds(restored.session.graph.as_graph_def()), *names)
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
            align=serving.align,
        )
