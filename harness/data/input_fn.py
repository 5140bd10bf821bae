"""`InputFn`: a user's `input_fn`, and the flags that say how it is split, saved and resumed."""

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
    """A user's Estimator `input_fn`, with the options for sharing it among ranks and resuming it.

    It has the methods of a `Source`, but they yield nothing, since its batches are made in the
    graph.

    Attributes:
        flag: The flag that names the `input_fn`, for messages.
        call: Calls the `input_fn`, given a `tf.distribute.InputContext` or None.
        takes_turns: Whether all ranks build one training stream, and each keeps every Nth batch.
            With None, the ranks that would read the same data do so.
        replays: Whether a resumed run reads and discards the batches that were trained on. With
            None it does if the iterator could not be saved, and with True also if the state of the
            pipeline's functions could not.
        is_saved: Whether the training iterator is saved with each checkpoint.
        is_split: Whether the ranks split the batches in evaluation. With None, they do if the graph
            shows that no metric would change.
        python_random: Seeds `random` and `np.random` before the `input_fn` is called.
    """

    flag: str
    call: Callable[[Any], Any]
    takes_turns: bool | None
    replays: bool | None
    is_saved: bool = True
    is_split: bool | None = None
    python_random: PythonRandom = field(default_factory=PythonRandom)

    @property
    def schema(self) -> Schema:
        """An empty schema, since an `input_fn` has no records to check."""
        return Schema(())

    @property
    def fingerprint(self) -> str:
        """The flag's name, which takes the place of a hash as the key of a saved data position."""
        return self.flag

    def training_batches(self, position: Position, batch_size: int, share: Share) -> Batches:
        """Yields nothing, since an `input_fn` makes its batches in the graph.

        It exists to satisfy the `Source` protocol, and ignores its arguments.
        """
        yield from ()

    def evaluation_batches(
        self, batch_size: int, max_batches: int, share: Share, stride: int = 1
    ) -> Batches:
        """Yields nothing, since an `input_fn` makes its batches in the graph.

        It exists to satisfy the `Source` protocol, and ignores its arguments.
        """
        yield from ()
