"""Defines `ExportSource`: a frozen graph to export, and the original model to compare it with."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from harness.export.features import Feature
from harness.export.formats.base import Signature
from harness.export.graph.editable import Arrays, Graph, Runner
from harness.export.input_files import Inputs
from harness.spec import Aligner, Serving

# Takes a batch size and a random generator, and returns a batch of inputs.
Sampler = Callable[[int, np.random.Generator], Arrays]


@dataclass(frozen=True)
class ExportSource:
    """A model that has been loaded for export: its frozen graph, and the means to check it.

    Built-in models and stored graphs are both loaded into this form.
    """

    graph: Graph
    # Runs the original model, with real variables. The export must give the same outputs.
    reference: Runner
    sample: Sampler
    # For the manifest: where it came from, and how to build the model again.
    origin: Mapping[str, Any]
    # Names the reference in messages, as in "the model restored from runs/a/model.ckpt-9".
    compared_with: str
    signature_keys: Mapping[str, str] = field(default_factory=dict)
    # None unless this is a built-in model.
    serving: Serving | None = None
    # The only batch size that the graph runs at, or None if it runs at any.
    batch_size: int | None = None
    assets: Mapping[str, bytes] = field(default_factory=dict)
    # The export's batch size if --batch_size is not given.
    usual_batch_size: int | None = None
    # False if dimension 0 of the inputs is not a batch of independent examples.
    is_batched: bool = True
    # The features that the graph parses from `tf.train.Example`s, and the input that takes those
    # examples. `examples_input` is None if each feature has become a separate input.
    features: Sequence[Feature] = ()
    examples_input: str | None = None
    # Pairs up two runs' detections for comparison, since rounding can change the order of an object
    # detector's results. For other models this is None.
    align: Aligner | None = None

    @property
    def inputs(self) -> Inputs:
        """The description of the graph's inputs that is needed to read them from files."""
        parts = (self.signature_keys, self.is_batched, self.features, self.examples_input)
        return Inputs(self.graph.specs, *parts)

    def signature(self, rename_key: Callable[[str], str] = str) -> Signature:
        """Returns the names of the graph's inputs and outputs, and the signature key of each.

        `rename_key` converts each key into one that the export's format allows.
        """
        inputs, outputs = self.graph.inputs, self.graph.outputs
        keys = {name: rename_key(self.signature_keys.get(name, name)) for name in inputs + outputs}
        return Signature(inputs, outputs, keys)

    def samples(self, *batch_sizes: int) -> list[Arrays]:
        """Returns a reproducible batch of sample inputs for each of the batch sizes."""
        random = np.random.default_rng(0)
        return [self.sample(size, random) for size in batch_sizes]

    @property
    def scores(self) -> str | None:
        """The name of the output that holds class scores, or None."""
        if self.serving:
            return self.serving.scores
        graph = self.graph
        return next(
            (x for x in graph.outputs if graph.producer(graph.origin(x)).op == "Softmax"), None
        )
