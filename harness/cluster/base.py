"""The ranks of a job. This class is the job of one process; backends extend it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from harness.cluster.launchers import Launch
from harness.errors import HarnessError, InputError, explain_os_error

T = TypeVar("T")


class Cluster:
    """Every rank must call the methods that communicate, in the same order."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.rank, self.size = launch.rank, launch.size
        self.is_chief = launch.rank == 0

    @contextlib.contextmanager
    def connected(self, session_config: Any) -> Iterator[None]:
        """Ranks can communicate inside this block, which explains the loss of one."""
        yield

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, by rank. It must be a JSON value."""
        return [value]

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

    def note_progress(self, activity: str) -> None:
        """Restarts the time-out. `activity` is what this rank does next."""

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
