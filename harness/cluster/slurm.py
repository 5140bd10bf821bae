"""Joins the tasks of `srun` through Horovod's Gloo, which needs no MPI."""

import http.server
import itertools
import os
import re
import socket
import socketserver
import threading
import time
from collections.abc import Mapping
from typing import Any

import psutil

from harness.errors import InputError
from harness.host.launchers import Launch, tasks_by_node

_PORT_VARIABLE = "HOROVOD_GLOO_RENDEZVOUS_PORT"
_MAX_VALUE_BYTES = 1 << 20
_MAX_HOSTS = 1 << 16


def prepare_gloo(launch: Launch) -> None:
    """Sets the variables that horovodrun would. The first task keeps the store of addresses."""
    environ = os.environ
    hosts, counts = host_names(environ.get("SLURM_STEP_NODELIST", "")), tasks_by_node(environ)
    node = environ.get("SLURM_NODEID", "")
    if len(hosts) != len(counts) or sum(counts) != launch.size or not node.isdecimal():
        raise InputError(
            "SLURM_STEP_NODELIST, SLURM_STEP_TASKS_PER_NODE and SLURM_NODEID do not describe "
            f"{launch.size} tasks, so they cannot be joined. Start them with srun, or horovodrun."
        )
    number, port = int(node), _port(environ)
    first = _address(hosts[0])
    if number == launch.local_rank == 0:
        _serve(port, "127.0.0.1" if len(hosts) == 1 else "")
    first = "127.0.0.1" if number == 0 else first
    alike = [count > launch.local_rank for count in counts]
    environ.setdefault(
        "HOROVOD_GLOO_IFACE", _interface(_address(hosts[number == 0]) if hosts[1:] else first)
    )
    settings = {
        "CONTROLLER": "gloo",
        "CPU_OPERATIONS": "gloo",
        "HOSTNAME": hosts[number],
        "RANK": launch.rank,
        "SIZE": launch.size,
        "LOCAL_RANK": launch.local_rank,
        "LOCAL_SIZE": counts[number],
        "CROSS_RANK": sum(alike[:number]),
        "CROSS_SIZE": sum(alike),
        "GLOO_RENDEZVOUS_ADDR": first,
        "GLOO_RENDEZVOUS_PORT": port,
    }
    environ.update({f"HOROVOD_{name}": str(value) for name, value in settings.items()})
    while not _is_listening(first, port):  # The watchdog ends this wait.
        time.sleep(0.2)


def host_names(listing: str) -> list[str]:
    """Slurm writes node1,node2,node4 as node[1-2,4]."""
    names: list[str] = []
    for entry in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", listing):
        parts = [_numbers(x) if n % 2 else [x] for n, x in enumerate(re.split(r"[\[\]]", entry))]
        names += map("".join, itertools.islice(itertools.product(*parts), _MAX_HOSTS))
    return names


def _numbers(ranges: str) -> list[str]:
    found = re.findall(r"(\d+)(?:-(\d+))?", ranges)
    return [
        str(n).zfill(len(low))
        for low, high in found
        for n in range(int(low), int(high or low) + 1)[:_MAX_HOSTS]
    ]


def _port(environ: Mapping[str, str]) -> int:
    if environ.get(_PORT_VARIABLE, "").isdecimal():
        return int(environ[_PORT_VARIABLE])
    job, step = (
        int(x) if (x := environ.get(f"SLURM_{name}_ID", "")).isdecimal() else 0
        for name in ("JOB", "STEP")
    )
    return 20000 + (job * 16 + step) % 10000  # Below the ports that the kernel hands out.


def _address(host: str) -> str:
    try:
        return socket.gethostbyname(host)
    except OSError as error:
        raise InputError(
            f"the node {host} of SLURM_STEP_NODELIST has no address ({error}). Check its name."
        ) from None


def _interface(peer: str) -> str:
    """The one through which that address is reached. Connecting a UDP socket sends nothing."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((peer, 9))
        own = probe.getsockname()[0]
    found = (
        name
        for name, addresses in psutil.net_if_addrs().items()
        if own in (x.address for x in addresses)
    )
    return next(found, "lo")


def _is_listening(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=5).close()
    except OSError:
        return False
    return True


def _serve(port: int, address: str) -> None:
    """Horovod's own store of addresses cannot be given a port."""
    values: dict[str, bytes] = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self._answer(200 if self.path in values else 404, values.get(self.path, b""))

        def do_PUT(self) -> None:
            values[self.path] = self.rfile.read(
                min(int(self.headers["Content-Length"]), _MAX_VALUE_BYTES)
            )
            self._answer(200)

        def do_DELETE(self) -> None:
            self._answer(200)

        def log_message(self, format: str, *arguments: Any) -> None:
            pass

        def _answer(self, status: int, content: bytes = b"") -> None:
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    class Server(socketserver.ThreadingTCPServer):  # An HTTPServer would wait for a name server.
        allow_reuse_address = daemon_threads = True
        request_queue_size = socket.SOMAXCONN  # Every rank calls at once.

    try:
        server = Server((address, port), Handler)
    except OSError as error:
        raise InputError(
            f"cannot listen on port {port}: {error.strerror}. Set {_PORT_VARIABLE}."
        ) from None
    threading.Thread(target=server.serve_forever, daemon=True).start()
