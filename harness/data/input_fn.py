"""A user's `input_fn`, which makes batches in the graph and so has no records to read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from harness.data.python_random import PythonRandom
from harness.data.schema import Schema

if TYPE_CHECKING:
    from harness.data.streams import Batches, Position, Share


@dataclass(frozen=True)
class InputFn:
    """A user's `input_fn`. As a `Source` it is empty, since its batches are made in the graph."""

    flag: str
    # Given a `tf.distribute.InputContext` or None, it returns what the `input_fn` does.
    call: Callable[[Any], Any]
    # Whether the ranks take turns at its batches in training. None leaves it to what they read.
    takes_turns: bool | None
    # Whether a resumed run reads past the batches that were trained on. None does so if its
    # iterator could not be saved, and True also if the state of its functions could not.
    replays: bool | None
    # Whether its iterator is saved with each checkpoint.
    is_saved: bool = True
    # Whether the ranks share out its batches in evaluation. None leaves it to the graph.
    is_split: bool | None = None
    python_random: PythonRandom = field(default_factory=PythonRandom)

    @property
    def schema(self) -> Schema:
        return Schema(())

    @property
    def fingerprint(self) -> str:
        return self.flag

    def training_batches(self, position: Position, batch_size: int, share: Share) -> Batches:
        yield from ()

    def evaluation_batches(
        self, batch_size: int, max_batches: int, share: Share, stride: int = 1
    ) -> Batches:
        yield from ()
