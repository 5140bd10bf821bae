"""The base class of the clusters whose ranks communicate through a collective-ops library."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from harness.cluster import watchdog
from harness.cluster.base import Cluster
from harness.compat import tf
from harness.errors import HarnessError, InputError, op_error_cause
from harness.host.launchers import Launch


class CollectiveCluster(Cluster):
    """A job of several ranks: the code that the Horovod and smdistributed backends share.

    Creating it initializes the library, which waits for all ranks to start.

    Args:
        library: A module with Horovod's API: `init`, `rank`, `size`, the broadcast hook and so on.
        launch: The rank and job size that the launcher gave this process.
        timeout: The seconds without progress after which this rank exits.
        remedy: The advice to give if the library's job size is not the launcher's.
    """

    def __init__(self, library: Any, launch: Launch, timeout: int, remedy: str) -> None:
        self._library = library
        self._watchdog = watchdog.Watchdog(launch.rank, timeout)
        with self._watchdog.watching("waiting for the other ranks to start"):
            self._join()
        if library.size() != launch.size:
            raise InputError(
                f"{launch.launcher} started {launch.size} ranks, but {library.size()} joined, so "
                f"they would train as separate jobs. {remedy}"
            )
        place = (library.rank(), library.size(), library.local_rank(), library.local_size())
        super().__init__(Launch(launch.launcher, *place))

    @contextlib.contextmanager
    def connected(self, session_config: Any, compiles: bool = False) -> Iterator[None]:
        self._compiles = compiles
        # Messages between ranks need a separate graph, because Estimator finalizes its own.
        with tf.Graph().as_default() as graph, tf.device("/cpu:0"):
            self._build_messages()
        self._session = tf.Session(graph=graph, config=session_config)
        try:
            with self._watchdog.watching("starting"):
                self._watchdog.peers = self.gather(watchdog.identity())
                yield
        except tf.errors.OpError as error:
            if not re.search("horovod|gloo|nccl|mpi_|herring|smddp", error.message, re.IGNORECASE):
                raise
            reason = op_error_cause(error.message)
            cause = self._watchdog.lost_peers() or f"a rank has exited or is cut off ({reason})"
            raise HarnessError(
                f"rank {self.rank} lost contact with the other ranks: {cause}. {watchdog.REMEDY}"
            ) from None
        finally:
            self._session.close()

    def gather(self, value: Any) -> list[Any]:
        self._watchdog.note_waiting()
        values = self._exchange_json(value)
        self._watchdog.note("working between two exchanges with the other ranks")
        return values

    def broadcast_hooks(self) -> list[Any]:
        return [self._library.BroadcastGlobalVariablesHook(0)]

    def note_progress(self, activity: str, is_first_run: bool = False) -> None:
        self._watchdog.note(activity, compiles=is_first_run and self._compiles)

    def _exchange_json(self, value: Any) -> list[Any]:
        return list(map(json.loads, self._exchange(json.dumps(value).encode())))

    def _compression(self, float16: bool) -> Any:
        return self._library.Compression.fp16 if float16 else self._library.Compression.none

    def _join(self) -> None:
        self._library.init()

    def _build_messages(self) -> None:
        """Adds to the default graph the ops with which `_exchange` all-gathers byte strings.

        Each backend implements it. It is called on connecting, in a graph apart from the model's.
        """
        raise NotImplementedError

    def _exchange(self, message: bytes) -> Sequence[bytes]:
        """All-gathers a byte string, and returns every rank's string in rank order.

        Each backend implements it. It blocks until every rank has called it.
        """
        raise NotImplementedError
