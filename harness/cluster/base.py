"""Defines `Cluster`, the interface through which the ranks of a job communicate."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from harness.errors import HarnessError, InputError, explain_os_error
from harness.host.launchers import Launch

T = TypeVar("T")


class Cluster:
    """The ranks (processes) of a training job, and the collective operations between them.

    This base class implements a job of one process, in which each operation is trivial. The Horovod
    and smdistributed backends subclass it. Every rank must call the methods that communicate, in
    the same order.
    """

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.rank, self.size = launch.rank, launch.size
        self.is_chief = launch.rank == 0

    @contextlib.contextmanager
    def connected(self, session_config: Any, compiles: bool = False) -> Iterator[None]:
        """Returns a context manager inside which the ranks can communicate.

        If another rank is lost inside the block, this rank fails with a message that says so.

        Args:
            session_config: The `ConfigProto` of the session that carries messages between ranks.
            compiles: Whether the job uses XLA. The timeout then leaves extra time for compilation.
        """
        yield

    def gather(self, value: Any) -> list[Any]:
        """All-gathers a JSON-serializable value, and returns every rank's value in rank order.

        It takes and returns Python values, not tensors, and blocks until every rank has called it.
        """
        return [value]

    def gather_later(self, value: Any) -> Callable[[], list[Any]]:
        """Starts an all-gather of a JSON value, and returns a function that waits for the result.

        That function returns every rank's `value`, in rank order. With Horovod the exchange runs in
        the background meanwhile. Other backends do the whole exchange when the function is called.
        """
        return lambda: self.gather(value)

    def place_collectives(self, own_gpus: bool) -> None:
        """Chooses whether collective ops run on the GPU with NCCL, or on the CPU.

        Every rank must call it, before building a graph. Only the Horovod backend has this choice:
        it uses NCCL if `own_gpus` is true and every rank's Horovod was built with NCCL.

        Args:
            own_gpus: Whether each rank has a GPU to itself, which NCCL requires.
        """

    def check_allreduce(self, session_config: Any) -> None:
        """Runs a test all-reduce on the device of the gradients, and raises if a sum is wrong.

        Every rank calls it before training. Only the Horovod backend implements the test.

        Args:
            session_config: The `ConfigProto` of the training session, for the test's own session.
        """

    def combine_gradients(self, gradients: Sequence[Any], name: str, float16: bool) -> list[Any]:
        """Returns tensors that hold each gradient's mean over all ranks, or its Adasum.

        Args:
            gradients: This rank's gradients, in the same order on every rank.
            name: A unique prefix for the names by which Horovod matches tensors between ranks.
            float16: Whether to cast the gradients to float16 while they are sent.
        """
        return list(gradients)

    def average(self, tensor: Any, name: str) -> Any:
        """Adds an all-reduce to the graph, and returns the mean of `tensor` over all ranks.

        `name` matches the op with its counterparts on the other ranks, so all must pass the same
        one.
        """
        return tensor

    def copy_from_chief(self, variables: Sequence[Any]) -> list[Any]:
        """Returns ops that overwrite `variables` on every rank with their values on rank 0.

        Every rank must build and run these ops. In a job of one process the list is empty.
        """
        return []

    def broadcast_hooks(self) -> list[Any]:
        """Returns hooks that broadcast rank 0's global variables when a session is created."""
        return []

    def note_progress(self, activity: str, is_first_run: bool = False) -> None:
        """Tells the watchdog that this rank is making progress, which restarts its timeout.

        The watchdog is a thread that exits a rank which has stalled for --rank_timeout_secs. A job
        of one process has none.

        Args:
            activity: What this rank does next, such as "evaluating". A timeout message quotes it.
            is_first_run: Whether `activity` is the first run of a graph, which XLA may need extra
                time to compile.
        """

    def together(self, action: Callable[[], T]) -> T:
        """Calls `action()` on this rank and returns its result, unless it failed on any rank.

        Every rank must call this method. If `action` raises a `HarnessError` or an `OSError` on any
        rank, all ranks raise a `HarnessError` with the message of the lowest such rank, so that
        none is left waiting for the others.
        """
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
        """Calls `action()` on rank 0 only, and returns its JSON-serializable result on every rank.

        Every rank must call this method. If `action` raises a `HarnessError` or an `OSError`, all
        ranks raise a `HarnessError` with its message.
        """
        return self.gather(self.together(lambda: action() if self.is_chief else None))[0]


def describe_failure(failure: HarnessError | None) -> list[Any] | None:
    """Converts an error to a JSON value that can be sent to the other ranks.

    The value is [whether `failure` is an `InputError`, its message], or None if `failure` is None.
    `first_failure` turns it back into an exception.
    """
    return None if failure is None else [isinstance(failure, InputError), str(failure)]


def first_failure(by_rank: Sequence[list[Any] | None]) -> HarnessError | None:
    """Returns, without raising it, the error of the lowest rank that failed, or None if none did.

    Args:
        by_rank: Each rank's result of `describe_failure`, in rank order. That is None for a rank
            that succeeded.
    """
    for rank, described in enumerate(by_rank):
        if described:
            is_input_error, message = described
            kind = InputError if is_input_error else HarnessError
            return kind(f"on rank {rank}: {message}" if rank else message)
    return None
