"""moto's S3 server on loopback, which counts the bytes it sends, and can fail or stop."""

import socket
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import boto3
from moto.core import DEFAULT_ACCOUNT_ID
from moto.s3.models import s3_backends
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import WSGIRequestHandler, make_server


class _Quiet(WSGIRequestHandler):
    """A request handler that logs nothing."""

    def log(self, *arguments: Any) -> None:
        pass


class Server:
    """A running S3 server with one bucket. The variables in `env` point a client at it."""

    def __init__(self, bucket: str) -> None:
        self._moto, self.bucket = DomainDispatcherApplication(create_backend_app), bucket
        self.is_holding, self._release = threading.Event(), threading.Event()
        self._held: str | None = None
        # The size of each response's body.
        self.sent: list[int] = []
        # Given a request's WSGI environment, it may name an error to answer with.
        self.fault: Callable[[Any], tuple[str, str] | None] = lambda environ: None
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self._port = probe.getsockname()[1]
        endpoint = f"http://127.0.0.1:{self._port}"
        self.env = {
            **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "dummy"),
            **dict.fromkeys(("AWS_ENDPOINT_URL", "S3_ENDPOINT"), endpoint),
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_DEFAULT_REGION": "us-east-1",
        }
        self.start()
        self.client = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=endpoint,
            aws_access_key_id="dummy",
            aws_secret_access_key="dummy",
        )
        self.client.create_bucket(Bucket=bucket)

    def start(self) -> None:
        """Starts serving. After `stop`, it uses the same port and has the same objects."""
        self._server = make_server("127.0.0.1", self._port, self._gate, True, 1, _Quiet)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def stop(self) -> None:
        """Stops the server, and fails any upload that `hold_upload` is holding."""
        self._release.set()
        self._server.shutdown()
        self._server.server_close()

    def hold_upload(self, suffix: str) -> None:
        """Makes the next upload of a key with this suffix hang, and then sets `is_holding`."""
        self._held = suffix

    def _gate(self, environ: Any, respond: Any) -> Any:
        is_put = environ["REQUEST_METHOD"] == "PUT"
        if is_put and self._held and environ["PATH_INFO"].endswith(self._held):
            self._held = None
            self.is_holding.set()
            self._release.wait()
            respond("503 Service Unavailable", [])
            return []
        if fault := self.fault(environ):
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            respond(fault[0], [("Content-Type", "application/xml")])
            return [f"<Error><Code>{fault[1]}</Code><Message>{fault[1]}</Message></Error>".encode()]
        body = list(self._moto(environ, respond))
        self.sent.append(sum(map(len, body)))
        return body

    def url(self, key: str) -> str:
        """Returns the s3:// URL of a key in the bucket."""
        return f"s3://{self.bucket}/{key}"

    def listed(self, prefix: str = "") -> list[str]:
        """Returns the keys in the bucket that start with `prefix`."""
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket=self.bucket, Prefix=prefix
        )
        return [each["Key"] for page in pages for each in page.get("Contents", ())]

    def put(self, path: Path, key: str) -> None:
        """Uploads a local file under `key`."""
        self.client.put_object(Bucket=self.bucket, Key=key, Body=path.read_bytes())

    def fill(self, keys: Iterable[str], content: bytes) -> None:
        """Stores `content` under each key, directly in memory, which is quicker than uploading."""
        for key in keys:
            s3_backends[DEFAULT_ACCOUNT_ID]["aws"].put_object(self.bucket, key, content)

    def fetch(self, prefix: str, directory: Path) -> None:
        """Downloads every object whose key starts with `prefix` into `directory`."""
        for key in self.listed(prefix):
            (path := directory / key).parent.mkdir(parents=True, exist_ok=True)
            self.client.download_file(self.bucket, key, str(path))
