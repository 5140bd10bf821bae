"""Several ranks, joined by Horovod."""

import os
from collections.abc import MutableMapping, Sequence
from typing import Any

import numpy as np

from harness.cluster import slurm
from harness.cluster.collective import CollectiveCluster
from harness.cluster.launchers import Launch
from harness.compat import Tensor, Variable, tf
from harness.errors import InputError

_REBUILD = "Run 'python -m harness.install_horovod'"
# An exchange may wait a cycle to start. This makes that 1% of a step at 50 GFLOP/s.
_FLOPS_PER_CYCLE_MS = 5e9
_MIN_CYCLE_MS, _MAX_CYCLE_MS = 5, 50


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


def configure(
    environment: MutableMapping[str, str],
    timeout: int,
    deterministic: bool,
    cpu_flops: float | None,
) -> None:
    """Horovod reads these when it starts. `cpu_flops` are a step's: 0 if unknown, None on a GPU."""
    # The watchdog explains a stall better than Gloo does, so it must fire first.
    environment.setdefault("HOROVOD_GLOO_TIMEOUT_SECONDS", str(timeout + 30))
    environment.setdefault("HOROVOD_STALL_CHECK_TIME_SECONDS", str(max(1, timeout // 2)))
    if cpu_flops is not None:
        # The ranks poll each other once a cycle, by default of 1 ms, on the cores that train.
        cycle = min(max(cpu_flops / _FLOPS_PER_CYCLE_MS, _MIN_CYCLE_MS), _MAX_CYCLE_MS)
        environment.setdefault("HOROVOD_CYCLE_TIME", str(round(cycle)))
    if deterministic:
        # Fusion depends on timing, and changes the order in which ranks are summed.
        environment["HOROVOD_FUSION_THRESHOLD"] = "0"


class HorovodCluster(CollectiveCluster):
    def __init__(self, launch: Launch, timeout: int, adasum: bool) -> None:
        remedy = f"Start them with horovodrun or srun. For mpirun, install MPI. {_REBUILD}."
        super().__init__(hvd := import_horovod(), launch, timeout, remedy)
        if adasum and not (hvd.mpi_enabled() and self.size.bit_count() == 1):
            raise InputError(
                "--use_adasum needs Horovod's MPI controller, and a number of ranks that is a "
                "power of 2. Start them with 'horovodrun --mpi', or drop the flag."
            )
        self._gradient_op = hvd.Adasum if adasum else hvd.Average

    def combine_gradients(
        self, gradients: Sequence[Tensor], name: str, float16: bool
    ) -> list[Tensor]:
        settings = {"compression": self._compression(float16), "op": self._gradient_op}
        return [
            self._library.allreduce(
                gradient, name=f"{name}_{number}", ignore_name_scope=True, **settings
            )
            for number, gradient in enumerate(gradients)
        ]

    def average(self, tensor: Tensor, name: str) -> Tensor:
        return self._library.allreduce(tensor, name=name, ignore_name_scope=True)

    def copy_from_chief(self, variables: Sequence[Variable]) -> list[Tensor]:
        return [
            variable.assign(
                self._library.broadcast(variable, 0, name=f"copy_{number}", ignore_name_scope=True)
            )
            for number, variable in enumerate(variables)
        ]

    def _join(self, launch: Launch) -> None:
        if launch.launcher == "srun" and os.environ.get("HOROVOD_CONTROLLER", "").lower() != "mpi":
            slurm.prepare_gloo(launch)
        self._library.init()

    def _build_messages(self) -> None:
        self._message = tf.placeholder(tf.uint8, [None])
        self._messages = self._library.allgather(self._message, name="messages")

    def _exchange(self, message: bytes) -> Sequence[bytes]:
        line = np.frombuffer(message + b"\n", np.uint8)
        return bytes(self._session.run(self._messages, {self._message: line})).splitlines()
