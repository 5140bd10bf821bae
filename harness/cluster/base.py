"""`Cluster`: the ranks of a job, and how they communicate."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from harness.errors import HarnessError, InputError, explain_os_error
from harness.host.launchers import Launch

T = TypeVar("T")


class Cluster:
    """The ranks of a job. This class is a job of one process, and the backends extend it.

    Every rank must call the methods that communicate, in the same order.
    """

    # Whether `combine_gradients` treats each value by itself, in shapes that may change.
    takes_parts_of_gradients = False

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.rank, self.size = launch.rank, launch.size
        self.is_chief = launch.rank == 0

    @contextlib.contextmanager
    def connected(self, session_config: Any, compiles: bool = False) -> Iterator[None]:
        """Ranks can communicate inside this block, which explains the loss of one.

        With `compiles`, the time-out leaves room for XLA.
        """
        yield

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, by rank. It must be a JSON value."""
        return [value]

    def gather_later(self, value: Any) -> Callable[[], list[Any]]:
        """Like `gather`, but where the library can, the exchange goes on until the call."""
        return lambda: self.gather(value)

    def place_collectives(self, own_gpus: bool) -> None:
        """`own_gpus` says that each rank has a GPU to itself. Call it before building a graph."""

    def check_allreduce(self, session_config: Any) -> None:
        """Raises if known tensors are not summed rightly, on the device that gradients will use."""

    def combine_gradients(self, gradients: Sequence[Any], name: str, float16: bool) -> list[Any]:
        """Ops for each one's mean over the ranks, or its Adasum. `float16` is how they travel."""
        return list(gradients)

    def average(self, tensor: Any, name: str) -> Any:
        return tensor

    def copy_from_chief(self, variables: Sequence[Any]) -> list[Any]:
        """Graph ops that give these variables the chief's values."""
        return []

    def broadcast_hooks(self) -> list[Any]:
        """Hooks that give every rank the chief's variables when a session starts."""
        return []

    def note_progress(self, activity: str, is_first_run: bool = False) -> None:
        """Restarts the time-out. `activity` is what this rank does next, perhaps in a new graph."""

    def together(self, action: Callable[[], T]) -> T:
        """Runs `action` on every rank. If it fails on one, it raises on all."""
        failure = None
        try:
            result = action()
        except HarnessError as error:
            failure = error
        except OSError as error:
            failure = explain_os_error(error)
        if shared := first_failure(self.gather(describe_failure(failure))):
            raise shared
        return result

    def from_chief(self, action: Callable[[], Any]) -> Any:
        """Runs `action` on the chief, and gives every rank its JSON result or its failure."""
        return self.gather(self.together(lambda: action() if self.is_chief else None))[0]


def describe_failure(failure: HarnessError | None) -> list[Any] | None:
    return None if failure is None else [isinstance(failure, InputError), str(failure)]


def first_failure(by_rank: Sequence[list[Any] | None]) -> HarnessError | None:
    for rank, described in enumerate(by_rank):
        if described:
            is_input_error, message = described
            kind = InputError if is_input_error else HarnessError
            return kind(f"on rank {rank}: {message}" if rank else message)
    return None
