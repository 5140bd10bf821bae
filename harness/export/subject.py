"""What is to be exported: a frozen graph, and the original to compare it with."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from harness import models
from harness.bundle import Aligner, Found, Model, Serving, find_model
from harness.checkpoints import assets
from harness.checkpoints.loading import Checkpoint
from harness.cli.flagset import Flags
from harness.compat import tf
from harness.errors import InputError
from harness.export import inference, simplifying
from harness.export.graph import Arrays, Graph, Runner

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Subject:
    graph: Graph
    # Runs the checkpoint, with real variables.
    reference: Runner
    sample: Callable[[int, np.random.Generator], Arrays]
    # For the manifest: where it came from, and how to build the model again.
    origin: Mapping[str, Any]
    signature_keys: Mapping[str, str] = field(default_factory=dict)
    # Only our own models have one.
    serving: Serving | None = None
    # Set if the graph runs on no other.
    batch_size: int | None = None
    assets: Mapping[str, bytes] = field(default_factory=dict)

    @property
    def align(self) -> Aligner | None:
        return self.serving.align if self.serving else None


def recognise(
    found: Found | None, flags: Flags
) -> tuple[Model, Mapping[str, Any], Mapping[str, Any]]:
    """The model, its config and its serving settings."""
    names = [found.model] if found and found.model else models.NAMES
    for model in map(find_model, names):
        if described := model.recognise(found, flags):
            return model, *described
    assert found is not None
    raise InputError(
        f"--checkpoint: nothing in or beside {found.prefix} says which model it is. If harness "
        "wrote it, copy its .json file too. Otherwise name the nodes of its .meta graph with "
        "--output_node_names; --list_nodes suggests some."
    )


@contextlib.contextmanager
def of_our_model(checkpoint: Checkpoint | None, flags: Flags) -> Iterator[Subject]:
    """With no checkpoint, the weights are random."""
    model, config, settings = recognise(checkpoint.describe() if checkpoint else None, flags)
    serving = model.serving(config, settings)
    origin = {
        "source": str(checkpoint.prefix) if checkpoint else None,
        **{"model": model.name, "config": config, "serving": settings},
    }
    carried = assets.read(checkpoint.prefix.parent, serving.assets) if checkpoint else {}
    with inference.restored(serving, checkpoint, "--checkpoint") as restored:
        ends = ([x.op.name for x in side] for side in (restored.inputs, restored.outputs))
        graph = Graph(restored.session.graph.as_graph_def(), *ends)
        graph.prune()
        variables = {variable.op.name: variable for variable in tf.global_variables()}
        simplifying.freeze_variables(graph, restored.session.run(variables))
        keys = serving.signature_keys
        yield Subject(graph, restored.run, serving.sample, origin, keys, serving, assets=carried)
