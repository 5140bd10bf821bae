"""Requests to an object store through fsspec, each repeated until it succeeds or patience ends."""

import contextlib
import functools
import importlib.util
import logging
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from harness.errors import HarnessError, InputError

log = logging.getLogger(__name__)

T = TypeVar("T")

PATIENCE_VARIABLE = "HARNESS_STORAGE_PATIENCE_SECS"
UNKNOWN_SCHEME = "is a URL that cannot be used. Give a local path, s3:// or gs://."
_EXTRAS = {"s3": "s3", "gs": "gcs"}
_USUAL_PATIENCE = 300
# A store that has never answered is more likely misnamed than down.
_FIRST_PATIENCE = 10
_LONGEST_PAUSE = 8.0
_HOPELESS = re.compile(
    "credential|NoSuchBucket|bucket does not exist|Invalid bucket", re.IGNORECASE
)


class Object(NamedTuple):
    url: str
    size: int
    # It changes when the content does.
    tag: str


def is_url(name: str) -> bool:
    return name.partition("://")[0] in _EXTRAS and "://" in name


def complete(url: str, what: str, needs_key: bool = False) -> str:
    """Without a trailing slash. A variable that the shell did not know leaves a part out."""
    scheme, _, rest = url.partition("://")
    bucket, _, key = rest.rstrip("/").partition("/")
    if not bucket or (needs_key and not key):
        raise InputError(f"{what}: {url} is incomplete. Write {scheme}://BUCKET/NAME.")
    return url.rstrip("/")


def is_installed(url: str) -> bool:
    return importlib.util.find_spec(f"{_EXTRAS[url.partition('://')[0]]}fs") is not None


def store_of(url: str) -> "Store":
    return _store(url.partition("://")[0])


@functools.cache
def _store(scheme: str) -> "Store":
    try:
        import fsspec

        settings = _s3_settings() if scheme == "s3" else {}
        system = fsspec.filesystem(scheme, use_listings_cache=False, **settings)
    except ImportError:
        raise InputError(
            f"{scheme}:// needs more packages. Run \"pip install 'harness[{_EXTRAS[scheme]}]'\"."
        ) from None
    system.retries = 1  # The repeats are ours, so that they have one limit and are logged.
    # A dropped connection fails its request, and is also logged there with a traceback.
    logging.getLogger("asyncio").addFilter(lambda record: "never retrieved" not in str(record.msg))
    return Store(scheme, system)


def _s3_settings() -> dict[str, Any]:
    """AWS's own variables need no help. These are the ones that TensorFlow read."""
    environ, client = os.environ, {}
    if endpoint := environ.get("S3_ENDPOINT"):
        scheme = "http" if environ.get("S3_USE_HTTPS") == "0" else "https"
        client["endpoint_url"] = endpoint if "://" in endpoint else f"{scheme}://{endpoint}"
    if region := environ.get("S3_REGION"):
        client["region_name"] = region
    limits = {"retries": {"total_max_attempts": 1}, "connect_timeout": 5, "read_timeout": 60}
    return {"client_kwargs": client, "config_kwargs": limits}


class Store:
    def __init__(self, scheme: str, system: Any) -> None:
        self._scheme, self._system = scheme, system
        self._has_answered = False

    def under(self, url: str, depth: int | None = None) -> list[Object]:
        """The objects below a directory. The library follows the pages of a long listing."""
        found = self._repeated(f"list {url}", lambda: self._system.find(url, depth, detail=True))
        return sorted(
            Object(f"{self._scheme}://{name.lstrip('/')}", int(facts["size"]), _tag(facts))
            for name, facts in found.items()
            if facts["type"] == "file" and not name.endswith("/")
        )

    def read(self, url: str, start: int, stop: int) -> bytes:
        content: bytes = self._repeated(
            f"read {url}", lambda: self._system.cat_file(url, start=start, end=stop)
        )
        if len(content) != stop - start:
            raise HarnessError(f"{url} changed while it was being read. Run again.")
        return content

    def download(self, url: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._repeated(f"read {url}", lambda: self._system.get_file(url, str(path)))

    def upload(self, source: Path | bytes, url: str) -> None:
        """The object appears whole or not at all."""
        system = self._system
        send = (
            system.pipe_file
            if isinstance(source, bytes)
            else lambda url, x: system.put_file(str(x), url)
        )
        self._repeated(f"write {url}", lambda: send(url, source))

    def delete(self, url: str) -> None:
        def remove() -> None:
            with contextlib.suppress(FileNotFoundError):
                self._system.rm_file(url)

        self._repeated(f"delete {url}", remove)

    def _repeated(self, what: str, request: Callable[[], T]) -> T:
        began, pause = time.monotonic(), 0.25
        while True:
            try:
                result = request()
                self._has_answered = True
                return result
            except Exception as error:  # Each client has kinds of its own.
                cause = (
                    (str(error).strip() or type(error).__name__)
                    .partition("\n")[0][:200]
                    .rstrip(". ")
                )
                if isinstance(error, FileNotFoundError | PermissionError) or _HOPELESS.search(
                    repr(error)
                ):
                    raise InputError(
                        f"cannot {what}: {cause}. Check the name and your credentials."
                    ) from None
                if getattr(error, "errno", None) and getattr(error, "filename", None):
                    raise  # The fault is the local disk's.
                if time.monotonic() - began + pause > (patience := self._patience()):
                    raise HarnessError(
                        f"cannot {what}, after trying for {patience:g} s: {cause}. Check the "
                        f"endpoint and the network, or raise {PATIENCE_VARIABLE}, and run again."
                    ) from None
                if pause == 1:
                    log.warning("cannot %s (%s); trying again.", what, cause)
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _patience(self) -> float:
        if (given := os.environ.get(PATIENCE_VARIABLE, "")).isdecimal():
            return int(given)
        return _USUAL_PATIENCE if self._has_answered else _FIRST_PATIENCE


def _tag(facts: dict[str, Any]) -> str:
    return str(
        [facts.get(key) for key in ("ETag", "generation", "LastModified", "updated", "created")]
    )
