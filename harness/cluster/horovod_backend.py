"""The Horovod backend: imports and configures Horovod, and builds its collective ops."""

import concurrent.futures
import functools
import logging
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import numpy as np

from harness.cluster import allreduce_check
from harness.cluster.collective import CollectiveCluster
from harness.cluster.horovod_build import patches
from harness.cluster.horovod_build.toolchain import NCCL_REMEDY
from harness.compat import Tensor, Variable, tf
from harness.errors import InputError, first_line
from harness.host.launchers import Launch

log = logging.getLogger(__name__)

_CPU = "/cpu:0"
JOIN_REMEDY = (
    "Launch the ranks with horovodrun or srun. To use mpirun, first install MPI and rebuild "
    "Horovod with 'python -m harness.install_horovod'."
)
# An all-reduce may wait for one of Horovod's cycles before it starts. This ratio keeps a cycle at
# 1% of a step's time, on a CPU that reaches 50 GFLOP/s.
_FLOPS_PER_CYCLE_MS = 5e9
_MIN_CYCLE_MS, _MAX_CYCLE_MS = 5, 50
_CPU_FUSION_BYTES = 2 << 20


def import_horovod() -> Any:
    """Imports and returns `horovod.tensorflow`, or raises an `InputError` if it does not load.

    Horovod defines its broadcast hook only if `tf.estimator` exists, so `harness.compat` has to be
    imported first. This module does that.
    """
    try:
        import horovod.tensorflow as hvd
    except (ImportError, OSError, tf.errors.NotFoundError) as error:
        raise InputError(
            f"Horovod does not load with TensorFlow {tf.__version__}: {first_line(error)}. Run "
            "'python -m harness.install_horovod' to build Horovod for this TensorFlow."
        ) from None
    return hvd


def warn_of_unpatched_launcher(launch: Launch) -> None:
    """Logs a warning if the installed Horovod lacks harness's fixes to `horovodrun`.

    Without them the ranks get no time to save a checkpoint when the job is stopped. They are
    missing from the user's own build, and from one that an earlier release installed.

    Args:
        launch: Says which launcher started this process. Only horovodrun and Open MPI get the
            warning.
    """
    if launch.launcher in ("horovodrun", "Open MPI") and (fault := patches.find_launcher_fault()):
        log.warning("%s. %s", *fault)


def configure(
    environment: MutableMapping[str, str],
    timeout: int,
    deterministic: bool,
    cpu_flops: float | None,
    has_long_steps: bool = True,
) -> None:
    """Sets the environment variables that tune Horovod. Call it before `hvd.init`.

    Variables that the user has set are kept, except that `deterministic` always turns off tensor
    fusion.

    Args:
        environment: The mapping to change, usually `os.environ`.
        timeout: The seconds without progress after which a rank exits (--rank_timeout_secs). Gloo's
            timeout and Horovod's stall warning are derived from it.
        deterministic: Whether results must be reproducible bit for bit.
        cpu_flops: When training on a CPU, the FLOPs of one step, or 0 if unknown. A larger step
            gets a longer cycle time, the interval at which Horovod's ranks poll each other. None on
            a GPU, which keeps Horovod's own cycle time and fusion threshold.
        has_long_steps: Whether the model's steps are known to take much longer than a cycle. If
            not, the cycle time on a CPU is 1 ms.
    """
    # The watchdog explains a stall better than Gloo does, so it must fire first.
    environment.setdefault("HOROVOD_GLOO_TIMEOUT_SECONDS", str(timeout + 30))
    environment.setdefault("HOROVOD_STALL_CHECK_TIME_SECONDS", str(max(1, timeout // 2)))
    if cpu_flops is not None:
        # The ranks poll each other once a cycle (1 ms by default), which takes CPU time from
        # training. Longer steps can afford a longer cycle.
        cycle = min(max(cpu_flops / _FLOPS_PER_CYCLE_MS, _MIN_CYCLE_MS), _MAX_CYCLE_MS)
        # A user's model keeps the short cycle: its step may take only milliseconds, and wait for
        # three collective ops in a row.
        environment.setdefault("HOROVOD_CYCLE_TIME", str(round(cycle)) if has_long_steps else "1")
        # Fuse only small tensors. On a CPU, copying large ones into the fusion buffer and back
        # takes as long as the all-reduce itself.
        environment.setdefault("HOROVOD_FUSION_THRESHOLD", str(_CPU_FUSION_BYTES))
        # Without this, Open MPI busy-waits for the other ranks.
        environment.setdefault("OMPI_MCA_mpi_yield_when_idle", "1")
    if deterministic:
        # Fusion depends on timing, and changes the order in which ranks are summed.
        environment["HOROVOD_FUSION_THRESHOLD"] = "0"


def check_adasum(local_sizes: Sequence[int], with_nccl: bool) -> None:
    """Raises an `InputError` unless the numbers of ranks and hosts allow Horovod's Adasum.

    Without NCCL, the number of ranks must be a power of 2. With NCCL, Adasum is applied only
    between hosts, so their number must be a power of 2, and all must have equally many ranks.

    Args:
        local_sizes: For each rank, the number of ranks on its host.
        with_nccl: Whether gradients are all-reduced with NCCL.
    """
    ranks = len(local_sizes)
    if not with_nccl:
        if ranks.bit_count() != 1:
            raise InputError(
                f"--use_adasum needs a number of ranks that is a power of 2, not {ranks}. Launch "
                "2, 4, 8, ... ranks, or remove --use_adasum."
            )
        return
    hosts = ranks // local_sizes[0]
    if len(set(local_sizes)) > 1 or hosts.bit_count() != 1:
        raise InputError(
            "with NCCL, --use_adasum needs a number of hosts that is a power of 2, with the same "
            "number of ranks on each. Change the hosts or their ranks, or remove --use_adasum."
        )
    if hosts == 1:
        log.warning(
            "--use_adasum has no effect on one host: with NCCL, Adasum is applied only between "
            "hosts, and gradients within a host are averaged."
        )


class HorovodCluster(CollectiveCluster):
    """A job of several ranks that communicate through Horovod.

    Args:
        launch: The rank and job size that the launcher gave this process.
        timeout: The seconds without progress after which this rank exits.
        adasum: Whether to combine gradients with Adasum instead of averaging them.
    """

    def __init__(self, launch: Launch, timeout: int, adasum: bool) -> None:
        warn_of_unpatched_launcher(launch)
        super().__init__(hvd := import_horovod(), launch, timeout, JOIN_REMEDY)
        if adasum and not hvd.mpi_enabled():
            raise InputError(
                "--use_adasum needs Horovod's MPI controller, but this job uses Gloo. Launch the "
                "ranks with 'horovodrun --mpi', or remove --use_adasum."
            )
        self._adasum = adasum
        self._uses_nccl = False
        self._sender = concurrent.futures.ThreadPoolExecutor(1)
        self._last_sent: concurrent.futures.Future[Any] | None = None

    def place_collectives(self, own_gpus: bool) -> None:
        has_nccl = all(self.gather(bool(self._library.nccl_built())))
        if own_gpus and not has_nccl:
            log.warning(
                "Horovod was built without NCCL, so %d GPUs exchange gradients through the CPU, "
                "which is slow. %s",
                self.size,
                NCCL_REMEDY,
            )
        self._uses_nccl = own_gpus and has_nccl
        if self._adasum:
            check_adasum(self.gather(self.launch.local_size), self._uses_nccl)

    def check_allreduce(self, session_config: Any) -> None:
        self.note_progress("checking the all-reduce")
        allreduce_check.in_session(self._library, session_config, self._device_of)

    def gather(self, value: Any) -> list[Any]:
        # Horovod matches messages by their order, so finish the last one first.
        if self._last_sent:
            self._last_sent.result()
        return super().gather(value)

    def gather_later(self, value: Any) -> Callable[[], list[Any]]:
        self._last_sent = sent = self._sender.submit(self._exchange_json, value)

        def collect() -> list[Any]:
            self._watchdog.note_waiting()
            return sent.result()

        return collect

    def combine_gradients(
        self, gradients: Sequence[Tensor], name: str, float16: bool
    ) -> list[Tensor]:
        hvd = self._library
        settings = {
            "compression": self._compression(float16),
            "op": hvd.Adasum if self._adasum else hvd.Average,
        }
        if self._adasum:  # Adasum does not accept sparse gradients.
            gradients = list(map(tf.convert_to_tensor, gradients))
        if self._adasum and not self._uses_nccl:
            # Horovod chooses Adasum's CPU or GPU variant by the tensor's device.
            with tf.device(_CPU):
                gradients = list(map(tf.identity, gradients))
        with tf.device(self._device_of):
            return [
                hvd.allreduce(gradient, name=f"{name}_{number}", ignore_name_scope=True, **settings)
                for number, gradient in enumerate(gradients)
            ]

    def average(self, tensor: Tensor, name: str) -> Tensor:
        with tf.device(self._device_of):
            return self._library.allreduce(tensor, name=name, ignore_name_scope=True)

    def copy_from_chief(self, variables: Sequence[Variable]) -> list[Tensor]:
        broadcast = functools.partial(self._library.broadcast, root_rank=0, ignore_name_scope=True)
        with tf.device(self._device_of):
            return [
                variable.assign(broadcast(variable, name=f"copy_{number}"))
                for number, variable in enumerate(variables)
            ]

    def broadcast_hooks(self) -> list[Any]:
        (hook,) = super().broadcast_hooks()
        begin = hook.begin

        def begin_pinned() -> None:
            with tf.device(self._device_of):
                begin()

        hook.begin = begin_pinned
        return [hook]

    def _device_of(self, op: Any) -> Any:
        """Returns the device for `op`: the CPU for Horovod's ops, unless NCCL is used.

        This is a device function for `tf.device`. Other ops keep their device, because pinning the
        read of a variable to the CPU would move the variable off the GPU too.
        """
        return _CPU if op.type.startswith("Horovod") and not self._uses_nccl else op.device

    def _build_messages(self) -> None:
        self._message = tf.placeholder(tf.uint8, [None])
        self._messages = self._library.allgather(self._message, name="messages")

    def _exchange(self, message: bytes) -> Sequence[bytes]:
        line = np.frombuffer(message + b"\n", np.uint8)
        return bytes(self._session.run(self._messages, {self._message: line})).splitlines()
