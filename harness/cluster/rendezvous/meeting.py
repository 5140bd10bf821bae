"""Works out the host and port of a job's rendezvous server from the launcher's variables."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from harness.errors import InputError
from harness.host import launchers
from harness.host.launchers import Launch

PORT_VARIABLE = "HOROVOD_GLOO_RENDEZVOUS_PORT"
_MAX_PORT = 65535


@dataclass(frozen=True)
class Meeting:
    """The address of the rendezvous server, which one rank runs and all ranks register with."""

    host: str
    port: int
    # Whether this rank runs the server.
    is_server: bool
    # The job's id, which distinguishes it from another job that was given the same address.
    job: str = ""


def find(launch: Launch, environ: Mapping[str, str] = os.environ) -> Meeting | None:
    """Returns the rendezvous address for ranks launched by srun, torchrun, Kubernetes or TF_CONFIG.

    Returns None without a launcher, and under horovodrun or MPI, where Horovod connects the ranks
    by itself.

    Args:
        launch: Says which launcher started this process, and with what rank.
        environ: The environment variables that the launcher set.

    Raises:
        InputError: If the launcher's variables do not give a valid host and port.
    """
    if launch.launcher == launchers.SRUN and environ.get("HOROVOD_CONTROLLER", "").lower() != "mpi":
        return _under_srun(launch, environ)
    if launch.launcher == launchers.TORCHRUN:
        return _at_master(launch, environ)
    if launch.launcher == launchers.TF_CONFIG:
        host, _, port = launchers.tf_config_tasks(environ)[1][0].rpartition(":")
        number = _port(port, "the port of TF_CONFIG's first task")
        return Meeting(host, _unless_overridden(number, environ), launch.rank == 0)
    return None


def first_node(listing: str) -> str:
    """Returns the first host name in a Slurm node list, such as "node1" for "node[1-2,4]"."""
    return re.sub(r"\[(\d*)[^\]]*\]?", r"\1", listing).partition(",")[0]


def _under_srun(launch: Launch, environ: Mapping[str, str]) -> Meeting:
    host, node = first_node(environ.get("SLURM_STEP_NODELIST", "")), environ.get("SLURM_NODEID", "")
    if not (host and node.isdecimal() and sum(launchers.tasks_by_node(environ)) == launch.size):
        raise InputError(
            "SLURM_STEP_NODELIST, SLURM_STEP_TASKS_PER_NODE and SLURM_NODEID do not describe "
            f"{launch.size} tasks, so the ranks cannot find each other. Launch the job with srun, "
            "which sets these variables, or with horovodrun."
        )
    job, step = (
        int(x) if (x := environ.get(f"SLURM_{name}_ID", "")).isdecimal() else 0
        for name in ("JOB", "STEP")
    )
    # Ports 20000 to 29999 are below the kernel's range of ephemeral ports.
    port = _unless_overridden(20000 + (job * 16 + step) % 10000, environ)
    return Meeting(host, port, int(node) == launch.local_rank == 0, f"{job}.{step}")


def _at_master(launch: Launch, environ: Mapping[str, str]) -> Meeting:
    if not (environ.get("MASTER_ADDR") and environ.get("MASTER_PORT")):
        raise InputError(
            f"WORLD_SIZE={launch.size}, but MASTER_ADDR or MASTER_PORT is not set. Set "
            "MASTER_ADDR to the host of rank 0, and MASTER_PORT to a free port on that host."
        )
    port = _port(environ["MASTER_PORT"], "MASTER_PORT")
    if environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # torchrun itself listens there.
        port = 10000 + (port + 1) % 10000
    job = environ.get("TORCHELASTIC_RUN_ID", "")
    return Meeting(environ["MASTER_ADDR"], _unless_overridden(port, environ), launch.rank == 0, job)


def _unless_overridden(port: int, environ: Mapping[str, str]) -> int:
    return _port(environ[PORT_VARIABLE], PORT_VARIABLE) if PORT_VARIABLE in environ else port


def _port(text: str, what: str) -> int:
    if not (text.isdecimal() and 0 < int(text) <= _MAX_PORT):
        raise InputError(f"{what} is {text!r}. Set it to a port number from 1 to {_MAX_PORT}.")
    return int(text)
