"""Where the ranks of a job meet, according to their launcher's variables."""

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
    """The address at which one rank listens for the others."""

    host: str
    port: int
    # Whether this rank is the one that listens.
    is_server: bool
    # Tells this job from another one that has been given the same address.
    job: str = ""


def find(launch: Launch, environ: Mapping[str, str] = os.environ) -> Meeting | None:
    """None if Horovod joins this launcher's ranks by itself."""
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
    """The first name in a list of Slurm's, which writes node1,node2,node4 as node[1-2,4]."""
    return re.sub(r"\[(\d*)[^\]]*\]?", r"\1", listing).partition(",")[0]


def _under_srun(launch: Launch, environ: Mapping[str, str]) -> Meeting:
    host, node = first_node(environ.get("SLURM_STEP_NODELIST", "")), environ.get("SLURM_NODEID", "")
    if not (host and node.isdecimal() and sum(launchers.tasks_by_node(environ)) == launch.size):
        raise InputError(
            "SLURM_STEP_NODELIST, SLURM_STEP_TASKS_PER_NODE and SLURM_NODEID do not describe "
            f"{launch.size} tasks, so they cannot be joined. Start them with srun, or horovodrun."
        )
    job, step = (
        int(x) if (x := environ.get(f"SLURM_{name}_ID", "")).isdecimal() else 0
        for name in ("JOB", "STEP")
    )
    # These lie below the ports that the kernel hands out.
    port = _unless_overridden(20000 + (job * 16 + step) % 10000, environ)
    return Meeting(host, port, int(node) == launch.local_rank == 0, f"{job}.{step}")


def _at_master(launch: Launch, environ: Mapping[str, str]) -> Meeting:
    if not (environ.get("MASTER_ADDR") and environ.get("MASTER_PORT")):
        raise InputError(
            f"WORLD_SIZE={launch.size}, but the ranks are not told where to meet. Set MASTER_ADDR "
            "to the host of rank 0, and MASTER_PORT to a free port there."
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
        raise InputError(f"{what} is {text!r}. Give a port from 1 to {_MAX_PORT}.")
    return int(text)
