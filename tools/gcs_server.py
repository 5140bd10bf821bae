"""An emulator of Google Cloud Storage on loopback, which notes its requests and can refuse them."""

import functools
import http.server
import json
import threading
import urllib.parse
import urllib.request
from typing import Any

from gcp_storage_emulator.handlers import buckets
from gcp_storage_emulator.server import RequestHandler
from gcp_storage_emulator.storage import Storage


class Server:
    """A running GCS emulator with one bucket.

    Attributes:
        env: The environment variables that point a client at it, with no credentials.
        requests: The path of each GET request so far.
        is_forbidden: Set it to answer every GET request with status 403.
    """

    def __init__(self, bucket: str) -> None:
        self.bucket, self.requests, self.is_forbidden = bucket, list[str](), False
        storage = Storage(use_memory_fs=True)
        buckets.create_bucket(bucket, storage)
        handler = functools.partial(_Handler, self, storage)
        self._server = http.server.HTTPServer(("127.0.0.1", 0), handler)
        self._endpoint = f"http://127.0.0.1:{self._server.server_port}"
        self.env = {
            "STORAGE_EMULATOR_HOST": self._endpoint,
            "FSSPEC_GS_TOKEN": "anon",
            "NO_GCE_CHECK": "true",
        }
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def stop(self) -> None:
        """Stops the server and closes its port."""
        self._server.shutdown()
        self._server.server_close()

    def url(self, key: str) -> str:
        """Returns the gs:// URL of a key in the bucket."""
        return f"gs://{self.bucket}/{key}"

    def put(self, key: str, content: bytes) -> None:
        """Stores an object under `key`."""
        query = urllib.parse.urlencode({"uploadType": "media", "name": key})
        self._ask(f"/upload/storage/v1/b/{self.bucket}/o?{query}", content)

    def get(self, key: str) -> bytes:
        """Returns the content of the object under `key`."""
        name = urllib.parse.quote(key, safe="")
        return self._ask(f"/download/storage/v1/b/{self.bucket}/o/{name}?alt=media")

    def _ask(self, path: str, content: bytes | None = None) -> bytes:
        headers = {"Content-Type": "application/octet-stream"}
        request = urllib.request.Request(self._endpoint + path, content, headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return bytes(answer.read())


class _Handler(RequestHandler):
    """Records each GET request, and refuses it while the server's `is_forbidden` is set."""

    def __init__(self, owner: Server, *arguments: Any) -> None:
        self._owner = owner
        super().__init__(*arguments)

    def do_GET(self) -> None:
        self._owner.requests.append(urllib.parse.unquote(self.path))
        if not self._owner.is_forbidden:
            super().do_GET()
            return
        content = json.dumps({"error": {"code": 403, "message": "No access."}}).encode()
        self.send_response(403)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments: Any) -> None:
        pass
