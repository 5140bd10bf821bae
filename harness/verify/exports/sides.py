"""Defines `Side`: one of the two models, loaded in its runtime, whatever its format."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harness.export.features import Feature
from harness.export.foreign.base import Port, Precision, share_a_batch
from harness.export.graph.editable import Runner
from harness.export.sources.base import Sampler
from harness.export.sources.graph_files import Shape
from harness.spec import Serving

# Takes the shape of each input, and gives ways to make random inputs, the most telling first.
Samplers = Callable[[Mapping[str, Shape]], Iterable[Sampler]]


@dataclass(frozen=True)
class Side:
    """A model to compare.

    Attributes:
        path: What the user named.
        kind: Its format, such as "frozen graph".
        runtime: The name and release of what runs it.
        inputs: What it takes. A known size in dimension 0 is a fixed batch size.
        outputs: For each output, all the names that it goes by, the most telling first.
        run: Runs one batch, given by input name, or raises `InputError`.
        samplers: Makes random inputs that are valid for it.
        size_bytes: The size of its files.
        precision: The narrowest type of its weights and arithmetic.
        serving: The description of a built-in model, which can read that model's records.
        features: What it parses from `tf.train.Example`s, or takes as separate inputs.
        examples_input: The input that takes serialized `tf.train.Example`s.
        timings: If another process runs it, the seconds that each run has taken there.
        is_random: Whether it has random ops that were given fixed values.
        constants: The values that its scalar placeholders are fed.
        notes: Sentences about how it is run.
    """

    path: Path
    kind: str
    runtime: str
    inputs: Sequence[Port]
    outputs: Mapping[str, Sequence[str]]
    run: Runner
    samplers: Samplers
    size_bytes: int
    precision: Precision
    serving: Serving | None = None
    features: Sequence[Feature] = ()
    examples_input: str | None = None
    timings: list[float] | None = None
    is_random: bool = False
    constants: Mapping[str, float] = field(default_factory=dict)
    notes: Sequence[str] = ()

    @property
    def input_names(self) -> dict[str, Sequence[str]]:
        """For each input, all the names that it goes by, the most telling first."""
        return {port.name: (port.key, port.name) for port in self.inputs}

    @property
    def is_batched(self) -> bool:
        """Whether dimension 0 of every input can be the batch."""
        return share_a_batch(port.shape for port in self.inputs)

    @property
    def batch_size(self) -> int | None:
        """The only batch size that the model takes, or None."""
        sizes = (port.shape[0] for port in self.inputs if port.shape and self.is_batched)
        return next(filter(None, sizes), None)
