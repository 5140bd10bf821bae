"""Registers this rank with the others, and sets the variables that horovodrun would have set."""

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
    """Waits for all ranks, if Horovod cannot find them by itself. Call it before `hvd.init`.

    Returns the launch, with the ranks that have turned out to share this host.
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
    # The hosts that have a rank of this local rank.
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
    """Starts the server on the one address that the ranks use, and returns that."""
    address = _LOOPBACK
    if launch.spans_hosts:
        # Other hosts may reach this one under a name that here means loopback, or nothing yet.
        address = ""
        with contextlib.suppress(OSError, UnicodeError):
            named = socket.gethostbyname(meeting.host)
            address = named if named in _interfaces() and not launchers.is_loopback(named) else ""
    try:
        Server((address, meeting.port), launch.size, credentials)
    except OSError as error:
        raise HarnessError(
            f"rank {launch.rank} cannot listen for the others on port {meeting.port}: "
            f"{error.strerror}. Set {PORT_VARIABLE} to a free port, for all ranks."
        ) from None
    return address or _LOOPBACK


def _register(asked: Registration, host: str, port: int, timeout: float) -> tuple[Layout, str, str]:
    """Returns the layout, and this end's and the server's address in the connection."""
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
            status, answer = HTTPStatus.ACCEPTED, f"it cannot be reached ({first_line(error)})"
        if status == HTTPStatus.OK:
            return Layout(*answer), own_address, address
        if status != HTTPStatus.ACCEPTED:
            raise InputError(
                f"the rank that listens at {host}:{port} refused rank {asked.rank}: {answer}. "
                f"Give all ranks the same size and {SECRET_VARIABLE}, and each job its own port."
            )
        if time.monotonic() > deadline:
            raise HarnessError(
                f"rank {asked.rank} waited {timeout:g} s for the others at {host}:{port}: "
                f"{answer}. Check that every rank starts, with its own number and this address."
            )
        time.sleep(_RETRY_SECONDS)


def _interfaces() -> dict[str, str]:
    """The name of the network interface that has each of this host's addresses."""
    return {x.address: name for name, found in psutil.net_if_addrs().items() for x in found}
