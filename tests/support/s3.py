"""moto's S3 server on loopback, behind a gate that can hold a request or go away."""

import socket
import threading

import boto3
from moto.core import DEFAULT_ACCOUNT_ID
from moto.s3.models import s3_backends
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import WSGIRequestHandler, make_server


class _Quiet(WSGIRequestHandler):
    def log(self, *arguments):
        pass


class Server:
    def __init__(self, bucket):
        self._moto, self.bucket = DomainDispatcherApplication(create_backend_app), bucket
        self._held, self.is_holding, self._release = None, threading.Event(), threading.Event()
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

    def start(self):
        self._server = make_server("127.0.0.1", self._port, self._gate, True, 1, _Quiet)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def stop(self):
        self._release.set()
        self._server.shutdown()
        self._server.server_close()

    def hold_upload(self, suffix):
        """The next upload of such a key never completes."""
        self._held = suffix

    def _gate(self, environ, respond):
        is_put = environ["REQUEST_METHOD"] == "PUT"
        if is_put and self._held and environ["PATH_INFO"].endswith(self._held):
            self._held = None
            self.is_holding.set()
            self._release.wait()
            respond("503 Service Unavailable", [])
            return []
        return self._moto(environ, respond)

    def url(self, key):
        return f"s3://{self.bucket}/{key}"

    def listed(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket=self.bucket, Prefix=prefix
        )
        return [each["Key"] for page in pages for each in page.get("Contents", ())]

    def put(self, path, key):
        self.client.put_object(Bucket=self.bucket, Key=key, Body=path.read_bytes())

    def fill(self, keys, content):
        """Straight into the server's memory, which is far quicker than a request for each."""
        for key in keys:
            s3_backends[DEFAULT_ACCOUNT_ID]["aws"].put_object(self.bucket, key, content)

    def fetch(self, prefix, directory):
        for key in self.listed(prefix):
            (path := directory / key).parent.mkdir(parents=True, exist_ok=True)
            self.client.download_file(self.bucket, key, str(path))
