"""`ExportSource`: a frozen graph to export, and the original to compare it with."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from harness.export.features import Feature
from harness.export.graph.editable import Arrays, Graph, Runner
from harness.export.input_files import Inputs
from harness.spec import Aligner, Serving

# Inputs for (batch size, generator).
Sampler = Callable[[int, np.random.Generator], Arrays]


@dataclass(frozen=True)
class ExportSource:
    """A model on its way to an export, wherever it came from."""

    graph: Graph
    # Runs what the export must match, with real variables. `compared_with` says what that is.
    reference: Runner
    sample: Sampler
    # For the manifest: where it came from, and how to build the model again.
    origin: Mapping[str, Any]
    # The reference in words, for messages: "the model restored from runs/a/model.ckpt-9".
    compared_with: str
    signature_keys: Mapping[str, str] = field(default_factory=dict)
    # Only our own models have one.
    serving: Serving | None = None
    # Set if the graph runs on no other.
    batch_size: int | None = None
    assets: Mapping[str, bytes] = field(default_factory=dict)
    # The export's batch size if --batch_size is not given.
    usual_batch_size: int | None = None
    # False if the first side of its inputs is not a batch of independent examples.
    is_batched: bool = True
    # What it parses from serialized examples, and the input of those, unless each feature is one.
    features: Sequence[Feature] = ()
    examples_input: str | None = None
    aligner: Aligner | None = None

    @property
    def inputs(self) -> Inputs:
        parts = (self.signature_keys, self.is_batched, self.features, self.examples_input)
        return Inputs(self.graph.takes, *parts)

    def samples(self, *batch_sizes: int) -> list[Arrays]:
        random = np.random.default_rng(0)
        return [self.sample(size, random) for size in batch_sizes]

    @property
    def scores(self) -> str | None:
        """The output that holds class scores."""
        if self.serving:
            return self.serving.scores
        graph = self.graph
        return next(
            (x for x in graph.outputs if graph.producer(graph.origin(x)).op == "Softmax"), None
        )

    @property
    def align(self) -> Aligner | None:
        return self.serving.align if self.serving else self.aligner
