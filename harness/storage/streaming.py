"""Streams an S3 or GCS object from front to back, as a file object."""

import functools
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from harness.storage import remote
from harness.storage.seekable import SeekableFile

USUAL_MAX_REQUEST = 8 << 20
_MIN_REQUEST = 32 << 10
_REQUESTS_AT_ONCE = 16
# How much is kept in memory behind the read position: little during sequential reading, and more
# after a seek.
_KEPT_BYTES, _KEPT_BYTES_WHEN_SEEKING = 32 << 10, 16 << 20


@functools.cache
def requests() -> ThreadPoolExecutor:
    """Returns the thread pool that sends background requests to object stores."""
    return ThreadPoolExecutor(_REQUESTS_AT_ONCE, "storage")


class _Part(NamedTuple):
    """A byte range of an object, and the request that fetches it."""

    start: int
    stop: int
    content: Future[bytes]


class StreamedFile(SeekableFile):
    """An S3 or GCS object as a file for sequential reading, with only nearby parts in memory.

    Requests start small and grow, up to `max_request` bytes, with the amount that has been read. A
    reader that stops early has therefore fetched little more than it used. Beyond the offset
    `stop`, nothing is fetched in advance.
    """

    def __init__(self, source: remote.Object, max_request: int, stop: int | None = None) -> None:
        super().__init__(source.size)
        self.name = source.url
        self._max_request, self._stop = max_request, min(stop or source.size, source.size)
        self._parts: list[_Part] = []
        self._delivered = self._last_end = 0

    def readinto(self, buffer: Any) -> int:
        place = self._place
        if place >= self._size:
            return 0
        kept = _KEPT_BYTES if place == self._last_end else _KEPT_BYTES_WHEN_SEEKING
        self._parts = [part for part in self._parts if part.stop > place - kept]
        part = next((x for x in self._parts if x.start <= place < x.stop), None)
        if part is None:
            fetched = sum(x.stop - x.start for x in self._parts)
            size = min(self._request_size(max(self._delivered, fetched) // 8), self._stop - place)
            part = self._request(place, place + max(len(buffer), size), in_background=False)
        content = memoryview(part.content.result())[place - part.start :][: len(buffer)]
        buffer[: len(content)] = content
        self._delivered += len(content)
        self._place = self._last_end = place + len(content)
        return len(content)

    def read_ahead(self) -> None:
        """Starts fetching the object's next bytes in the background, if few are left in memory.

        It is only a hint for speed, and returns at once.
        """
        end = max((part.stop for part in self._parts), default=self._place)
        if end < self._stop and end - self._place < min(self._delivered, self._max_request // 2):
            stop = min(end + self._request_size(8 * self._delivered), self._stop)
            self._request(end, stop, in_background=True)

    def close(self) -> None:
        for part in self._parts:
            part.content.cancel()
        self._parts = []
        super().close()

    def _request_size(self, wanted: int) -> int:
        return min(max(wanted, _MIN_REQUEST), self._max_request)

    def _request(self, start: int, stop: int, in_background: bool) -> _Part:
        stop = min(stop, self._size, *(x.start for x in self._parts if x.start > start))
        fetch = functools.partial(remote.store_of(self.name).read, self.name, start, stop)
        content = requests().submit(fetch) if in_background else Future[bytes]()
        if not in_background:
            content.set_result(fetch())
        self._parts.append(part := _Part(start, stop, content))
        return part
