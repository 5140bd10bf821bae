"""Reads this process's rank and job size from the environment variables of its launcher."""

import contextlib
import importlib.util
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from harness.errors import InputError

SRUN, TORCHRUN, TF_CONFIG = "srun", "torchrun or Kubernetes", "TF_CONFIG"
_POD_INDEX = "JOB_COMPLETION_INDEX"

# launcher: variables for (rank, size, local rank, local size)
_VARIABLES = {
    "horovodrun": ("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE"),
    "Open MPI": (
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    "MPI": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    TORCHRUN: ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    # A batch script has SLURM_NTASKS too, but only srun sets the step's count.
    SRUN: ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_NTASKS_PER_NODE"),
}


@dataclass(frozen=True)
class Launch:
    """This process's place in a distributed job, as its launcher set it.

    The defaults describe a single process. Some launchers do not say which ranks share a host;
    `local_rank` and `local_size` are then correct only after the ranks have joined.

    Attributes:
        launcher: The launcher's name, such as "horovodrun" or "srun", or None without one.
        rank: This process's index in the job, from 0.
        size: The number of processes in the job.
        local_rank: This process's index among those on its host.
        local_size: The number of the job's processes on this host.
    """

    launcher: str | None = None
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @property
    def spans_hosts(self) -> bool:
        """Whether some ranks of the job may be on other hosts."""
        return self.local_size < self.size

    @property
    def may_bind_cores(self) -> bool:
        """Whether the launcher is MPI or srun, which may have pinned each rank to its own cores."""
        return self.launcher in ("Open MPI", "MPI", SRUN)


def detect(environ: Mapping[str, str] = os.environ, reads_tf_config: bool = True) -> Launch:
    """Returns this process's rank and job size, read from its launcher's environment variables.

    It never raises: missing or malformed variables give a job of one process. `require_whole_job`
    reports such variables.

    Args:
        environ: The environment variables to read.
        reads_tf_config: Whether TF_CONFIG may define the job, if no launcher does.
    """
    for launcher, names in _VARIABLES.items():
        rank, size, local_rank, local_size = (environ.get(name, "") for name in names)
        # With MpiDefault=pmi2, srun sets PMI's variables itself. mpiexec adds the local ones.
        if launcher == "MPI" and not local_rank and "SLURM_STEP_NUM_TASKS" in environ:
            continue
        if launcher == TORCHRUN:
            rank = rank or ("0" if size == "1" else environ.get(_POD_INDEX, ""))
            # Some Kubernetes operators give rank 0 MASTER_ADDR=localhost even when the other ranks
            # are on other hosts.
            may_be_told_so = rank == "0" and "KUBERNETES_SERVICE_HOST" in environ
            if is_loopback(environ.get("MASTER_ADDR", "")) and not (local_size or may_be_told_so):
                local_rank, local_size = rank, size
        if launcher == SRUN:
            node, counts = environ.get("SLURM_NODEID", ""), tasks_by_node(environ)
            if node.isdecimal() and int(node) < len(counts):
                local_size = str(counts[int(node)])
        if rank.isdecimal() and size.isdecimal():
            return Launch(
                launcher,
                int(rank),
                max(1, int(size)),
                int(local_rank) if local_rank.isdecimal() else 0,
                int(local_size) if local_size.isdecimal() else 1,
            )
    with contextlib.suppress(InputError):
        index, addresses = tf_config_tasks(environ if reads_tf_config else {})
        if len(addresses) > 1:
            local = (index, len(addresses)) if all(map(is_loopback, addresses)) else (0, 1)
            return Launch(TF_CONFIG, index, len(addresses), *local)
    return Launch()


def require_whole_job(launch: Launch, reads_tf_config: bool = True) -> None:
    """Raises an `InputError` if the environment describes a distributed job wrongly or in part.

    Examples are WORLD_SIZE without RANK, a rank beyond the job's size, and a malformed TF_CONFIG.
    Without this check each process would train alone, on the same data, and resume from the
    checkpoints of the others.

    Args:
        launch: The rank and job size that `detect` read from the environment.
        reads_tf_config: Whether to check TF_CONFIG too.
    """
    environ = os.environ
    if launch.rank >= launch.size:
        raise InputError(
            f"this process was given rank {launch.rank} in a job of {launch.size} ranks, but "
            f"ranks go from 0 to {launch.size - 1}. Correct RANK or WORLD_SIZE."
        )
    if launch.size == 1 and reads_tf_config:
        tf_config_tasks(environ)
    if launch.launcher:
        return
    if "WORLD_SIZE" in environ:
        raise InputError(
            f"WORLD_SIZE={environ['WORLD_SIZE']} and RANK={environ.get('RANK', '')} must both be "
            "integers. Set both for a distributed job, or unset WORLD_SIZE to train in one "
            "process."
        )
    if _POD_INDEX in environ:
        raise InputError(
            f"this is pod {environ[_POD_INDEX]} of an Indexed Job on Kubernetes, but WORLD_SIZE "
            "is not set. To train all pods as one job, set WORLD_SIZE, MASTER_ADDR and "
            "MASTER_PORT. If each pod is a separate job with its own output directory, set "
            "WORLD_SIZE=1."
        )


def tf_config_tasks(environ: Mapping[str, str]) -> tuple[int, list[str]]:
    """Returns this task's rank according to TF_CONFIG, and the HOST:PORT of every rank.

    The chief or master is rank 0, and the workers follow. A cluster of fewer than two tasks gives
    `(0, [])`.

    Raises:
        InputError: If TF_CONFIG is malformed, has parameter servers, makes this task an evaluator,
            or does not list this task.
    """
    try:
        config = json.loads(environ.get("TF_CONFIG") or "{}")
        jobs, task = config.get("cluster", {}), config.get("task", {})
        if sum(map(len, jobs.values())) < 2:
            return 0, []
        tasks = {
            (job, index): str(address)
            for job in ("chief", "master", "worker")
            for index, address in enumerate(jobs.get(job, ()))
        }
        own = (str(task.get("type")), int(task.get("index", 0)))
    except (ValueError, AttributeError, TypeError, RecursionError):
        raise InputError(
            "TF_CONFIG is not a JSON object with a 'cluster' and a 'task'. Correct it, or unset it."
        ) from None
    if jobs.get("ps") or own[0] == "evaluator":
        raise InputError(
            "TF_CONFIG has parameter servers or an evaluator, but this program supports only "
            "chief and worker tasks. Remove the 'ps' and 'evaluator' tasks from TF_CONFIG, or run "
            "your own parameter-server script with 'python -m harness.legacy'."
        )
    if own not in tasks:
        raise InputError(
            f"TF_CONFIG's task, {own[0]} {own[1]}, is not in its cluster. Set the 'type' and "
            "'index' of 'task' to a chief, master or worker that 'cluster' lists."
        )
    return list(tasks).index(own), list(tasks.values())


@contextlib.contextmanager
def tf_config_hidden() -> Iterator[None]:
    """Removes TF_CONFIG from the environment during a `with` block.

    Create a `RunConfig` inside the block. It would otherwise read TF_CONFIG, and Estimator would
    expect a cluster of TensorFlow servers instead of Horovod ranks.
    """
    tf_config = os.environ.pop("TF_CONFIG", None)
    try:
        yield
    finally:
        if tf_config is not None:
            os.environ["TF_CONFIG"] = tf_config


def is_loopback(address: str) -> bool:
    """Returns whether HOST or HOST:PORT is "localhost" or a 127.x.x.x address."""
    return bool(re.fullmatch(r"(localhost|127(\.\d+){3})(:\d+)?", address))


def has_horovod() -> bool:
    """Returns whether Horovod is installed, without importing it."""
    return importlib.util.find_spec("horovod") is not None


def tasks_by_node(environ: Mapping[str, str]) -> list[int]:
    """Returns the number of Slurm tasks on each node, or an empty list outside srun.

    It parses SLURM_STEP_TASKS_PER_NODE in `environ`. For example, "2(x3),1" gives [2, 2, 2, 1].
    """
    found = re.findall(r"(\d+)(?:\(x(\d{1,5})\))?", environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    return [int(count) for count, times in found for _ in range(int(times or 1))]
