"""Several ranks, joined by Horovod."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from harness.cluster import watchdog
from harness.cluster.base import Cluster
from harness.cluster.launchers import Launch
from harness.compat import Tensor, Variable, tf
from harness.errors import HarnessError, InputError

_REBUILD = "Run 'python -m harness.install_horovod'"


def import_horovod() -> Any:
    """Imports Horovod after `harness.compat`, without which it has no broadcast hook."""
    try:
        import horovod.tensorflow as hvd
    except (ImportError, OSError, tf.errors.NotFoundError) as error:
        raise InputError(
            f"Horovod does not load with TensorFlow {tf.__version__}: "
            f"{str(error).splitlines()[0][:200]}. {_REBUILD}."
        ) from None
    return hvd


class HorovodCluster(Cluster):
    def __init__(self, launch: Launch, timeout: int, deterministic: bool) -> None:
        self._hvd = hvd = import_horovod()
        # The watchdog explains a stall better than Gloo does, so it must fire first.
        os.environ.setdefault("HOROVOD_GLOO_TIMEOUT_SECONDS", str(timeout + 30))
        os.environ.setdefault("HOROVOD_STALL_CHECK_TIME_SECONDS", str(max(1, timeout // 2)))
        if deterministic:
            # Fusion depends on timing, and changes the order in which ranks are summed.
            os.environ["HOROVOD_FUSION_THRESHOLD"] = "0"
        self._watchdog = watchdog.Watchdog(launch.rank, timeout)
        with self._watchdog.watching("waiting for the other ranks to start"):
            hvd.init()
        if hvd.size() != launch.size:
            raise InputError(
                f"{launch.launcher} started {launch.size} ranks, but Horovod joined "
                f"{hvd.size()}, so they would train as separate jobs. Start them with "
                "horovodrun; or, for mpirun and srun, install MPI and run "
                "'python -m harness.install_horovod'."
            )
        place = (hvd.rank(), hvd.size(), hvd.local_rank(), hvd.local_size())
        super().__init__(Launch(launch.launcher, *place))

    @contextlib.contextmanager
    def connected(self, session_config: Any) -> Iterator[None]:
        # Messages have a graph of their own, because Estimator's is finalised.
        with tf.Graph().as_default() as graph, tf.device("/cpu:0"):
            self._message = tf.placeholder(tf.uint8, [None])
            self._messages = self._hvd.allgather(self._message, name="messages")
        self._session = tf.Session(graph=graph, config=session_config)
        try:
            with self._watchdog.watching("starting"):
                self._watchdog.peers = self.gather(watchdog.identity())
                yield
        except tf.errors.OpError as error:
            if not re.search("horovod|gloo|nccl|mpi_", error.message, re.IGNORECASE):
                raise
            reason = re.sub(r"\{\{.*?\}\}", "", error.message).strip().splitlines()[0][:200]
            cause = self._watchdog.lost_peers() or f"a rank has ended or is cut off ({reason})"
            raise HarnessError(
                f"rank {self.rank} lost the job: {cause}. {watchdog.REMEDY}"
            ) from None
        finally:
            self._session.close()

    def gather(self, value: Any) -> list[Any]:
        self._watchdog.note("waiting for the other ranks")
        line = np.frombuffer(json.dumps(value).encode() + b"\n", np.uint8)
        lines = self._session.run(self._messages, {self._message: line}).tobytes()
        self._watchdog.note("working between two exchanges with the other ranks")
        return [json.loads(message) for message in lines.splitlines()]

    def average(self, tensors: Sequence[Tensor], name: str, float16: bool = False) -> list[Tensor]:
        compression = self._hvd.Compression.fp16 if float16 else self._hvd.Compression.none
        return [
            self._hvd.allreduce(
                tensor, compression=compression, name=f"{name}_{number}", ignore_name_scope=True
            )
            for number, tensor in enumerate(tensors)
        ]

    def copy_from_chief(self, variables: Sequence[Variable]) -> list[Tensor]:
        return [
            variable.assign(
                self._hvd.broadcast(variable, 0, name=f"copy_{number}", ignore_name_scope=True)
            )
            for number, variable in enumerate(variables)
        ]

    def broadcast_hooks(self) -> list[Any]:
        return [self._hvd.BroadcastGlobalVariablesHook(0)]

    def note_progress(self, activity: str) -> None:
        self._watchdog.note(activity)
