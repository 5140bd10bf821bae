"""Sends requests to S3 or GCS through fsspec, and retries failed ones for a limited time."""

import contextlib
import functools
import importlib.util
import logging
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from harness.errors import HarnessError, InputError, first_line

log = logging.getLogger(__name__)

T = TypeVar("T")

PATIENCE_VARIABLE = "HARNESS_STORAGE_PATIENCE_SECS"
UNKNOWN_SCHEME = "is a URL that cannot be used here. Pass a local path, or an s3:// or gs:// URL."
_EXTRAS = {"s3": "s3", "gs": "gcs"}
_RETRY_SECONDS = 300
# The retry limit is short until the store first answers, since a store that never has is more
# likely misnamed than down.
_FIRST_RETRY_SECONDS = 10
_LONGEST_PAUSE, _MIN_ATTEMPTS = 8.0, 3
# Errors are known by the names of their classes, because the client libraries are optional, and by
# their S3 error codes or HTTP status codes.
_BAD_REQUESTS = {"ParamValidationError", "InvalidBucketName", 400}
_BAD_CREDENTIALS = {
    *("NoCredentialsError", "PartialCredentialsError", "CredentialRetrievalError", "SSOError"),
    *("TokenRetrievalError", "LoginError", "ExpiredToken", "InvalidToken", "TokenRefreshRequired"),
    *("GoogleAuthError", "NonRetryableError", 401),
}


class Object(NamedTuple):
    """The URL, size in bytes and version of one object in S3 or GCS."""

    url: str
    size: int
    # Identifies the object's version: it changes whenever the content does.
    tag: str


def is_url(name: str) -> bool:
    """Returns whether `name` is an s3:// or gs:// URL."""
    return name.partition("://")[0] in _EXTRAS and "://" in name


def complete(url: str, what: str, needs_key: bool = False) -> str:
    """Returns an s3:// or gs:// URL without its trailing slash, after checking that it is complete.

    An unset shell variable easily leaves a part of a URL out. Nothing is sent to the store.

    Args:
        url: An s3:// or gs:// URL.
        what: The flag that gave the URL, for the error message.
        needs_key: Whether the URL must also name an object within the bucket.

    Raises:
        InputError: If the URL lacks the bucket, or a required object name.
    """
    scheme, _, rest = url.partition("://")
    bucket, _, key = rest.rstrip("/").partition("/")
    if not bucket or (needs_key and not key):
        raise InputError(
            f"{what}: {url} is incomplete: it lacks the bucket or the object's name. Write it as "
            f"{scheme}://BUCKET/NAME."
        )
    return url.rstrip("/")


def is_installed(url: str) -> bool:
    """Returns whether the client library for the URL's scheme (s3fs or gcsfs) is installed."""
    return importlib.util.find_spec(f"{_EXTRAS[url.partition('://')[0]]}fs") is not None


def store_of(url: str) -> "ObjectStore":
    """Returns the process's client for the URL's scheme, creating it on first use."""
    return _store(url.partition("://")[0])


@functools.cache
def _store(scheme: str) -> "ObjectStore":
    try:
        import fsspec

        settings = _s3_settings() if scheme == "s3" else {}
        system = fsspec.filesystem(scheme, use_listings_cache=False, **settings)
    except ImportError:
        raise InputError(
            f"{scheme}:// needs more packages. Run \"pip install 'harness[{_EXTRAS[scheme]}]'\"."
        ) from None
    if scheme == "s3":
        system.retries = 1  # Its client retries each part of an upload, and we retry the whole.
    logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # It logs each error that it raises.
    # A dropped connection fails its request, and is also logged there with a traceback.
    logging.getLogger("asyncio").addFilter(lambda record: "never retrieved" not in str(record.msg))
    return ObjectStore(scheme, system)


def _s3_settings() -> dict[str, Any]:
    """Returns s3fs's settings: timeouts, retries, and the S3_* variables that TensorFlow read.

    The client reads the AWS_* environment variables by itself.
    """
    environ, client = os.environ, {}
    if endpoint := environ.get("S3_ENDPOINT"):
        scheme = "http" if environ.get("S3_USE_HTTPS") == "0" else "https"
        client["endpoint_url"] = endpoint if "://" in endpoint else f"{scheme}://{endpoint}"
    if region := environ.get("S3_REGION"):
        client["region_name"] = region
    retries = {"total_max_attempts": _MIN_ATTEMPTS, "mode": "standard"}
    limits = {"retries": retries, "connect_timeout": 5, "read_timeout": 60}
    return {"client_kwargs": client, "config_kwargs": limits}


class ObjectStore:
    """A client for S3 or GCS that retries temporary failures, and raises readable errors.

    A permanent failure, such as denied access, raises `InputError` at once. A temporary one raises
    `HarnessError` when the time for retries is up.

    Args:
        scheme: "s3" or "gs".
        system: The fsspec file system that sends the requests.
    """

    def __init__(self, scheme: str, system: Any) -> None:
        self._scheme, self._system = scheme, system
        self._has_answered = False

    def under(self, url: str, depth: int | None = None) -> list[Object]:
        """Lists the objects under a directory URL, at most `depth` levels down if that is set."""
        found = self._with_retries(f"list {url}", lambda: self._listing(url, depth))
        return sorted(
            Object(f"{self._scheme}://{name.lstrip('/')}", int(facts["size"]), _tag(facts))
            for name, facts in found.items()
            if facts["type"] == "file" and not name.endswith("/")
        )

    def read(self, url: str, start: int, stop: int) -> bytes:
        """Returns the bytes of an object from offset `start` up to offset `stop`."""
        content: bytes = self._with_retries(
            f"read {url}", lambda: self._system.cat_file(url, start=start, end=stop)
        )
        if len(content) != stop - start:
            raise HarnessError(
                f"{url} changed while it was being read. Wait until nothing is writing to it, and "
                "run the command again."
            )
        return content

    def download(self, url: str, path: Path) -> None:
        """Copies an object to a local file, creating the file's directory if needed."""
        path.parent.mkdir(parents=True, exist_ok=True)
        self._with_retries(f"read {url}", lambda: self._system.get_file(url, str(path)))

    def upload(self, source: Path | bytes, url: str) -> None:
        """Writes a local file or bytes to `url`. Readers never see a partly written object."""
        system = self._system
        send = (
            system.pipe_file
            if isinstance(source, bytes)
            else lambda url, x: system.put_file(str(x), url)
        )
        self._with_retries(f"write {url}", lambda: send(url, source))

    def delete(self, url: str) -> None:
        """Deletes an object. It is not an error if the object does not exist."""

        def remove() -> None:
            with contextlib.suppress(FileNotFoundError):
                self._system.rm_file(url)

        self._with_retries(f"delete {url}", remove)

    def _listing(self, url: str, depth: int | None) -> dict[str, Any]:
        """Returns fsspec's details of each entry under `url`, by the entry's name.

        It goes at most `depth` levels down, or all the way if `depth` is None. It does not retry.
        """
        if depth is None:
            return dict(self._system.find(url, detail=True))
        # With a depth, gcsfs's `find` would still list everything deeper, perhaps a whole bucket.
        try:
            found = {facts["name"]: facts for facts in self._system.ls(url, detail=True)}
        except FileNotFoundError:
            return {}
        for name, facts in found.copy().items():
            if depth > 1 and facts["type"] == "directory":
                found |= self._listing(name, depth - 1)
        return found

    def _with_retries(self, what: str, request: Callable[[], T]) -> T:
        """Returns the result of `request()`, retrying it after temporary failures.

        It raises `InputError` for a permanent failure, and `HarnessError` when the time for retries
        is up. `what` describes the request in messages, such as "read s3://bucket/name".
        """
        import tenacity  # Only jobs that use a store pay for its import.

        def warn(state: tenacity.RetryCallState) -> None:
            if state.attempt_number == _MIN_ATTEMPTS and state.outcome:
                cause = first_line(state.outcome.exception() or "")
                log.warning("cannot %s (%s); trying again.", what, cause)

        def is_time_up(state: tenacity.RetryCallState) -> bool:
            # The time limit counts from the first failure, and a slow attempt is always retried.
            failed_at.append(time.monotonic())
            limit, spent = self._time_limit(), failed_at[-1] - failed_at[0]
            return spent >= limit and (len(failed_at) >= _MIN_ATTEMPTS or not limit)

        failed_at: list[float] = []
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(self._is_transient),
            wait=tenacity.wait_exponential(0.25, max=_LONGEST_PAUSE),
            stop=is_time_up,
            before_sleep=warn,
            reraise=True,
        )
        try:
            result = retrying(request)
        except Exception as error:  # Each client library has its own exception types.
            if self._is_permanent(error):
                raise InputError(
                    f"cannot {what}: {first_line(error)}. Check the bucket and object names, and "
                    "your credentials."
                ) from None
            if not self._is_transient(error):
                raise
            raise HarnessError(
                f"cannot {what}, after trying for {self._time_limit():g} s: {first_line(error)}. "
                "Check the endpoint and the network, and run again. To retry for longer, set the "
                f"environment variable {PATIENCE_VARIABLE} to a number of seconds."
            ) from None
        self._has_answered = True
        return result

    def _is_permanent(self, error: BaseException) -> bool:
        """Returns whether a request to the store failed for a reason that retrying cannot change.

        Such reasons are a missing object, denied access and an invalid request. Bad credentials
        count only if no request has succeeded yet, since they may otherwise be about to be renewed.
        """
        # s3fs raises a built-in error, whose cause is botocore's error with the S3 error code.
        response = getattr(error.__cause__ or error, "response", None)
        code = response.get("Error", {}).get("Code") if isinstance(response, dict) else None
        kinds = {code, getattr(error, "code", None), *(x.__name__ for x in type(error).__mro__)}
        if kinds & _BAD_CREDENTIALS:  # Credentials that worked before may be about to be renewed.
            return not self._has_answered
        # gcsfs raises a bare OSError for status 403, and a bare ValueError for an invalid request.
        is_bare = type(error) in (OSError, ValueError) and not getattr(error, "errno", None)
        is_refused = isinstance(error, FileNotFoundError | PermissionError)
        return is_bare or is_refused or bool(kinds & _BAD_REQUESTS)

    def _is_transient(self, error: BaseException) -> bool:
        """Returns whether to retry: the error is not permanent, and is not about a local file."""
        is_local = getattr(error, "errno", None) and getattr(error, "filename", None)
        return isinstance(error, Exception) and not (is_local or self._is_permanent(error))

    def _time_limit(self) -> float:
        if (given := os.environ.get(PATIENCE_VARIABLE, "")).isdecimal():
            return int(given)
        return _RETRY_SECONDS if self._has_answered else _FIRST_RETRY_SECONDS


def _tag(facts: dict[str, Any]) -> str:
    return str(
        [facts.get(key) for key in ("ETag", "generation", "LastModified", "updated", "created")]
    )
