"""The rendezvous server, which runs in one rank of a job.

It first registers all ranks, and then serves as the key-value store in which Gloo exchanges their
addresses. Each rank posts a `Registration` repeatedly until all ranks have done so. The reply holds
a random token, without which the store can be neither read nor written.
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
# While ranks are missing, the reply to a registration waits this long. The rank then posts again.
_HOLD_SECONDS = 1
# A rank that has not posted for this long is taken to have exited, and another process may take its
# rank.
_ABSENT_SECONDS = 5


class Registration(NamedTuple):
    """A process's request to the rendezvous server to join the job as a given rank.

    `size` is the number of ranks that the process expects the job to have. `hostname` tells the
    server which ranks share a host, and `proof` shows that the process belongs to the job.
    """

    rank: int
    size: int
    hostname: str
    proof: Proof


class Layout(NamedTuple):
    """The rendezvous server's reply once all ranks have registered: which host each rank is on.

    `token` is the secret that Gloo must put in each request to the server's key-value store.
    """

    token: str
    # For each rank, the number of its host.
    hosts: list[int]
    # The server's address as other hosts reach it, or None if all ranks are on one host.
    server_address: str | None


class _Member(NamedTuple):
    """A rank that has registered with the rendezvous server, as the server remembers it.

    `process` is the random id of the process that holds the rank. `seen_at` is the
    `time.monotonic()` of its latest registration, by which the server notices that it has exited.
    """

    process: str
    # The host's name and IP address. The address is "" for the server's own host.
    host: tuple[str, str]
    seen_at: float


class Server(socketserver.ThreadingTCPServer):
    """The HTTP server that registers a job's ranks, and stores the addresses that Gloo exchanges.

    It starts serving from a background thread as soon as it is created. It is not an `HTTPServer`,
    because that does a DNS lookup when it binds, which can be slow.

    Args:
        address: The IP address and port to listen on.
        size: The number of ranks in the job.
        credentials: Checks that a registering process belongs to the job.
    """

    allow_reuse_address = daemon_threads = True
    request_queue_size = socket.SOMAXCONN  # All ranks connect at the same time.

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
        """Handles one rank's registration, and returns the HTTP status and body of the reply.

        Args:
            asked: The registration.
            peer: The IP address that the request came from.
            own: The IP address of this server that the request was sent to.

        Returns:
            OK and the `Layout`, once all ranks have registered. Otherwise a reason, with ACCEPTED
                if the rank should try again, or FORBIDDEN if it is refused.
        """
        rank, process = asked.rank, asked.proof.process
        # MUNGE accepts a credential only once.
        if process not in self._admitted and not self._credentials.accepts(asked.proof):
            return HTTPStatus.FORBIDDEN, "the rank has another job id, user or secret"
        self._admitted.add(process)
        if asked.size != self._size or rank not in range(self._size):
            return HTTPStatus.FORBIDDEN, f"the job has {self._size} ranks, not {asked.size}"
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
        """Ignores a malformed request or a dropped connection, instead of printing a traceback."""

    def _note(self, rank: int, member: _Member) -> None:
        limit = member.seen_at - _ABSENT_SECONDS
        members = {n: other for n, other in self._members.items() if other.seen_at > limit}
        if members.get(rank, member).process == member.process:
            members[rank] = member
        self._members = members
        if len(members) == self._size:
            self._complete.set()


class _Handler(http.server.BaseHTTPRequestHandler):
    """Handles POST as a rank's registration, and GET, PUT and DELETE as Gloo's key-value store."""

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
        """Logs nothing. The base class would print each request to standard error."""

    def _has_token(self) -> bool:
        """Returns whether the request's path begins with the job's secret token.

        Only registered ranks know the token, which guards the key-value store. If it is missing,
        this method also sends the reply 403 Forbidden.
        """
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
