"""Registers this rank with the rendezvous server, and sets the variables that Gloo needs.

These are the HOROVOD_* environment variables that horovodrun would have set.
"""

import contextlib
import http.client
import json
import os
import socket
import time
from http import HTTPStatus

import psutil

from harness.cluster.rendezvous import meeting as meetings
from harness.cluster.rendezvous.credentials import SECRET_VARIABLE, Credentials
from harness.cluster.rendezvous.meeting import PORT_VARIABLE, Meeting
from harness.cluster.rendezvous.server import Layout, Registration, Server
from harness.errors import HarnessError, InputError, first_line
from harness.host import launchers
from harness.host.launchers import Launch

_LOOPBACK = "127.0.0.1"
_REQUEST_SECONDS, _RETRY_SECONDS = 10, 0.2


def prepare_gloo(launch: Launch, timeout: float) -> Launch:
    """Waits until all ranks have registered, and sets the environment for Horovod's Gloo backend.

    Call it before `hvd.init`. It does nothing for a single process, or under horovodrun or mpirun,
    where Horovod finds the ranks by itself.

    Args:
        launch: The rank and job size that the launcher gave this process.
        timeout: The seconds to wait for the other ranks.

    Returns:
        `launch`, with the local rank and local size corrected to the ranks that share this host.
    """
    if launch.size == 1 or (meeting := meetings.find(launch)) is None:
        return launch
    credentials = Credentials(meeting.job, under_slurm=launch.launcher == launchers.SRUN)
    host = meeting.host if launch.spans_hosts else _LOOPBACK
    if meeting.is_server:
        host = _serve(meeting, launch, credentials)
    asked = Registration(launch.rank, launch.size, socket.gethostname(), credentials.own)
    layout, own_address, server_address = _register(asked, host, meeting.port, timeout)

    number = layout.hosts[launch.rank]
    local_rank, local_size = layout.hosts[: launch.rank].count(number), layout.hosts.count(number)
    # For each host, whether it has a rank with this local rank.
    alike = [layout.hosts.count(other) > local_rank for other in range(max(layout.hosts) + 1)]
    if own_address == server_address or launchers.is_loopback(own_address):
        own_address = layout.server_address or _LOOPBACK
    os.environ.setdefault("HOROVOD_GLOO_IFACE", _interfaces().get(own_address, "lo"))
    settings = {
        "CONTROLLER": "gloo",
        "CPU_OPERATIONS": "gloo",
        "HOSTNAME": f"host{number}",
        "RANK": launch.rank,
        "SIZE": launch.size,
        "LOCAL_RANK": local_rank,
        "LOCAL_SIZE": local_size,
        "CROSS_RANK": sum(alike[:number]),
        "CROSS_SIZE": sum(alike),
        # Horovod asks for http://ADDR:PORT/KEY, so this puts the token at the start of each path.
        "GLOO_RENDEZVOUS_ADDR": f"{server_address}:{meeting.port}/{layout.token}",
        "GLOO_RENDEZVOUS_PORT": meeting.port,
    }
    os.environ.update({f"HOROVOD_{name}": str(value) for name, value in settings.items()})
    return Launch(launch.launcher, launch.rank, launch.size, local_rank, local_size)


def _serve(meeting: Meeting, launch: Launch, credentials: Credentials) -> str:
    """Starts the rendezvous server in a thread, and returns the IP address to reach it from here.

    The server listens only on the address that the ranks use, where that is known.

    Args:
        meeting: The host name and port at which the ranks expect the server.
        launch: Gives the number of ranks, and whether some may be on other hosts.
        credentials: Checks that a registering process belongs to the job.

    Raises:
        HarnessError: If the server cannot listen on the port.
    """
    address = _LOOPBACK
    if launch.spans_hosts:
        # Listen on all addresses if the host's name resolves to loopback here, or does not resolve
        # yet, because other hosts may still reach this one under that name.
        address = ""
        with contextlib.suppress(OSError, UnicodeError):
            named = socket.gethostbyname(meeting.host)
            address = named if named in _interfaces() and not launchers.is_loopback(named) else ""
    try:
        Server((address, meeting.port), launch.size, credentials)
    except OSError as error:
        raise HarnessError(
            f"rank {launch.rank} cannot listen for the other ranks on port {meeting.port}: "
            f"{error.strerror}. Set {PORT_VARIABLE} to the same free port for all ranks."
        ) from None
    return address or _LOOPBACK


def _register(asked: Registration, host: str, port: int, timeout: float) -> tuple[Layout, str, str]:
    """Posts this rank's registration to the rendezvous server, until all ranks have registered.

    Args:
        asked: The registration: this process's rank, job size, host name and proof of membership.
        host: The server's host name or IP address.
        port: The server's port.
        timeout: The seconds to keep trying.

    Returns:
        The server's reply, which says which host each rank is on; this rank's IP address on the
        connection; and the server's IP address.

    Raises:
        HarnessError: If the server refuses this rank, or the timeout passes.
    """
    deadline = time.monotonic() + timeout
    while True:
        try:
            # Kubernetes gives a pod's name an address only some time after the pod has started.
            address = socket.gethostbyname(host)
            connection = http.client.HTTPConnection(address, port, timeout=_REQUEST_SECONDS)
            with contextlib.closing(connection):
                connection.request("POST", "/", json.dumps(asked))
                own_address = connection.sock.getsockname()[0]
                response = connection.getresponse()
                status, answer = response.status, json.loads(response.read())
        except (OSError, ValueError, http.client.HTTPException) as error:
            status, answer = HTTPStatus.ACCEPTED, f"no server answers there ({first_line(error)})"
        if status == HTTPStatus.OK:
            return Layout(*answer), own_address, address
        if status != HTTPStatus.ACCEPTED:
            raise InputError(
                f"the rendezvous server at {host}:{port} refused rank {asked.rank}: {answer}. "
                f"Launch all ranks with the same job size and {SECRET_VARIABLE}, and give each "
                "job its own port."
            )
        if time.monotonic() > deadline:
            raise HarnessError(
                f"rank {asked.rank} waited {timeout:g} s for the other ranks to join at "
                f"{host}:{port}: {answer}. Check that all ranks are running, have different rank "
                "numbers, and can reach that address."
            )
        time.sleep(_RETRY_SECONDS)


def _interfaces() -> dict[str, str]:
    """Returns a map from each of this host's addresses to the name of its network interface."""
    return {x.address: name for name, found in psutil.net_if_addrs().items() for x in found}
