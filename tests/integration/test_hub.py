"""hf:// names, against a hub on loopback."""

import http.server
import sys
import threading

import pytest

from tests.support.processes import Command

COMMITS = {"main": "a" * 40, "v1": "b" * 40, "refs%2Fpr%2F1": "c" * 40}
FILES = ("config.json", "model.safetensors", "vocab.txt")


class Mirror(http.server.BaseHTTPRequestHandler):
    """Each file holds its revision's name. Like a mirror, it has only a plain 404."""

    def do_HEAD(self):
        revision, name = self.path.split("/")[-2:]
        if name == self.server.dropped:
            return
        is_there = name in FILES and revision in COMMITS
        self.send_response(200 if is_there else 404)
        self.send_header("Content-Length", str(len(revision) * is_there))
        if is_there:
            self.send_header("X-Repo-Commit", COMMITS[revision])
            self.send_header("ETag", f'"{COMMITS[revision]}{FILES.index(name)}"')
        self.end_headers()
        if is_there and self.command == "GET":
            self.wfile.write(revision.encode())

    do_GET = do_HEAD

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint, server.dropped = f"http://127.0.0.1:{server.server_port}", None
        server.env = {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path), "NO_PROXY": "127.0.0.1"}
        yield server
        server.shutdown()


def read(hub, *names):
    script = f"""
from harness import HarnessError, app
from harness.checkpoints import hub
app.start_logging()
try:
    for name in {names!r}:
        weights = (hub.locate(name) / hub.WEIGHTS).read_text()
        print("found", weights, hub.fetch_file(name + "/vocab.txt", "", "--flag").read_text())
except HarnessError as error:
    print("refused:", error)
"""
    return Command(sys.executable, "-c", script, env=hub.env).result().ok()


def test_a_revision_is_fetched_and_then_loads_with_no_network(hub):
    names = ("hf://a/b", "hf://a/b@v1", "hf://a/b@refs%2Fpr%2F1")
    found = [f"found {revision} {revision}" for revision in COMMITS]
    read(hub, *names, "hf://a/b@v2").says(*found, "refused: hf://a/b@v2")
    hub.shutdown()
    hub.server_close()
    assert read(hub, *names).output.splitlines() == found


def test_an_interrupted_download_does_not_pass_for_a_model(hub):
    hub.dropped = "vocab.txt"
    read(hub, "hf://a/b").says("refused", "vocab.txt cannot be fetched")
    hub.shutdown()
    hub.server_close()
    read(hub, "hf://a/b").says("refused", "vocab.txt cannot be fetched")


def test_a_cached_encoder_that_may_be_an_embedding_model_needs_the_hub(hub, tmp_path):
    read(hub, "hf://a/b")
    hub.shutdown()
    hub.server_close()
    cached = tmp_path / "hub/models--a--b"
    (cached / ".no_exist" / COMMITS["main"] / "modules.json").unlink()
    config = cached / "snapshots" / COMMITS["main"] / "config.json"
    config.write_text('{"architectures": ["BertModel"]}')
    read(hub, "hf://a/b").says("refused", "modules.json cannot be fetched")
    config.write_text('{"architectures": ["BertForMaskedLM"]}')
    read(hub, "hf://a/b").says("found main")
