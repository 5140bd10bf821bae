"""Reads this process's place in a job from its launcher's environment."""

import importlib.util
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from harness.errors import InputError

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
    "torchrun": ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    # A batch script has SLURM_NTASKS too, but only srun sets the step's count.
    "srun": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_NTASKS_PER_NODE"),
}


@dataclass(frozen=True)
class Launch:
    """This process's rank, as `horovodrun`, MPI or Slurm set it."""

    launcher: str | None = None
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @property
    def spans_hosts(self) -> bool:
        return self.local_size < self.size


def detect(environ: Mapping[str, str] = os.environ) -> Launch:
    for launcher, names in _VARIABLES.items():
        rank, size, local_rank, local_size = (environ.get(name, "") for name in names)
        # With MpiDefault=pmi2, srun sets PMI's variables itself. mpiexec adds the local ones.
        if launcher == "MPI" and not local_rank and "SLURM_STEP_NUM_TASKS" in environ:
            continue
        if rank.isdecimal() and size.isdecimal():
            if launcher == "srun":
                node, counts = environ.get("SLURM_NODEID", ""), tasks_by_node(environ)
                local_size = (
                    str(counts[int(node)])
                    if node.isdecimal() and counts[int(node) :]
                    else local_size
                )
            return Launch(
                launcher,
                int(rank),
                max(1, int(size)),
                int(local_rank) if local_rank.isdecimal() else 0,
                int(local_size) if local_size.isdecimal() else 1,
            )
    return Launch()


def has_horovod() -> bool:
    return importlib.util.find_spec("horovod") is not None


def tasks_by_node(environ: Mapping[str, str]) -> list[int]:
    """Slurm writes 2,2,2,1 as 2(x3),1."""
    found = re.findall(r"(\d+)(?:\(x(\d{1,5})\))?", environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    return [int(count) for count, times in found for _ in range(int(times or 1))]


def refuse_tf_config_cluster(launch: Launch) -> None:
    """The tasks of a TF_CONFIG cluster would each train alone, and overwrite one another."""
    try:
        jobs = json.loads(os.environ.get("TF_CONFIG") or "{}").get("cluster", {})
        tasks = sum(map(len, jobs.values()))
    except (ValueError, AttributeError, TypeError):
        raise InputError("the TF_CONFIG variable is not a valid JSON object. Unset it.") from None
    if tasks > 1 and launch.size == 1:
        raise InputError(
            f"TF_CONFIG describes {tasks} tasks, which cannot be joined into one job. "
            "Unset it, and start the ranks with horovodrun."
        )
