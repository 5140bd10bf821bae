"""The server in one rank, which registers all ranks and then stores Gloo's addresses for them.

A rank posts a `Registration` until all have. The answer holds a random token, without which the
store can be neither read nor written.
"""

import hmac
import http.server
import json
import os
import socket
import socketserver
import threading
import time
from http import HTTPStatus
from typing import Any, NamedTuple

from harness.cluster.rendezvous.credentials import Credentials, Proof

_MAX_REQUEST_BYTES = 1 << 20
# A registration is held this long while ranks are missing, and is then repeated.
_HOLD_SECONDS = 1
# A rank that has not repeated it for this long has ended, and its replacement may take its place.
_ABSENT_SECONDS = 5


class Registration(NamedTuple):
    """A process's request to be a rank of the job."""

    rank: int
    size: int
    hostname: str
    proof: Proof


class Layout(NamedTuple):
    """What every rank is told once all have registered."""

    token: str
    # For each rank, the number of its host.
    hosts: list[int]
    # The server's address as other hosts reach it, or None if there are no others.
    server_address: str | None


class _Member(NamedTuple):
    process: str
    # Its host's name, and for another host than the server's, that host's address.
    host: tuple[str, str]
    seen_at: float


class Server(socketserver.ThreadingTCPServer):
    """Serves from a background thread. An `HTTPServer` would first wait for a name server."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = socket.SOMAXCONN  # Every rank calls at once.

    def __init__(self, address: tuple[str, int], size: int, credentials: Credentials) -> None:
        super().__init__(address, _Handler)
        self.token, self.values = os.urandom(16).hex(), dict[str, bytes]()
        self._size, self._credentials = size, credentials
        self._admitted: set[str] = set()
        self._members: dict[int, _Member] = {}
        self._server_address: str | None = None
        self._complete, self._lock = threading.Event(), threading.Lock()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def register(self, asked: Registration, peer: str, own: str) -> tuple[HTTPStatus, Any]:
        """Answers a request that came from the address `peer` to the address `own`."""
        rank, process = asked.rank, asked.proof.process
        # MUNGE accepts a credential only once.
        if process not in self._admitted and not self._credentials.accepts(asked.proof):
            return HTTPStatus.FORBIDDEN, "it belongs to another job or user, or has another secret"
        self._admitted.add(process)
        if asked.size != self._size or rank not in range(self._size):
            return HTTPStatus.FORBIDDEN, f"its job has {self._size} ranks, not {asked.size}"
        with self._lock:
            if not self._complete.is_set():
                is_remote = peer != own and not peer.startswith("127.")
                self._server_address = own if is_remote else self._server_address
                host = (str(asked.hostname), peer if is_remote else "")
                self._note(rank, _Member(process, host, time.monotonic()))
            if self._members[rank].process != process:
                return HTTPStatus.ACCEPTED, f"another process is rank {rank}"
        if not self._complete.wait(_HOLD_SECONDS):
            missing = [str(n) for n in range(self._size) if n not in self._members]
            return HTTPStatus.ACCEPTED, f"rank {', '.join(missing[:8])} has not started"
        hosts = [self._members[n].host for n in range(self._size)]
        numbers = {host: number for number, host in enumerate(dict.fromkeys(hosts))}
        return HTTPStatus.OK, Layout(self.token, [numbers[x] for x in hosts], self._server_address)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A stranger's request, or a rank that has gone, is nothing to report."""

    def _note(self, rank: int, member: _Member) -> None:
        limit = member.seen_at - _ABSENT_SECONDS
        members = {n: other for n, other in self._members.items() if other.seen_at > limit}
        if members.get(rank, member).process == member.process:
            members[rank] = member
        self._members = members
        if len(members) == self._size:
            self._complete.set()


class _Handler(http.server.BaseHTTPRequestHandler):
    server: Server
    timeout = 30

    def do_POST(self) -> None:
        rank, size, hostname, proof = json.loads(self._body())
        asked = Registration(rank, size, hostname, Proof(*proof))
        addresses = (self.client_address[0], self.connection.getsockname()[0])
        status, answer = self.server.register(asked, *addresses)
        self._answer(status, json.dumps(answer).encode())

    def do_GET(self) -> None:
        if self._has_token():
            value = self.server.values.get(self.path)
            self._answer(HTTPStatus.NOT_FOUND if value is None else HTTPStatus.OK, value or b"")

    def do_PUT(self) -> None:
        value = self._body()
        if self._has_token():
            self.server.values[self.path] = value
            self._answer(HTTPStatus.OK)

    def do_DELETE(self) -> None:
        if self._has_token():
            self._answer(HTTPStatus.OK)

    def log_message(self, format: str, *arguments: Any) -> None:
        pass

    def _has_token(self) -> bool:
        """Refuses the request if its path does not begin with the token."""
        expected = f"/{self.server.token}".encode()
        if not (is_right := hmac.compare_digest(self.path.encode()[: len(expected)], expected)):
            self._answer(HTTPStatus.FORBIDDEN)
        return is_right

    def _body(self) -> bytes:
        return self.rfile.read(min(abs(int(self.headers["Content-Length"])), _MAX_REQUEST_BYTES))

    def _answer(self, status: HTTPStatus, content: bytes = b"") -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)
