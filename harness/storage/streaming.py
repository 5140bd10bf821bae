"""Reads an object by ranges, as if it were a file."""

import functools
import io
import os
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from harness.storage import remote

_CHUNK_BYTES = 1 << 18
# While reading goes straight on, the ranges that are asked for grow to this many chunks.
_MOST_CHUNKS = 32
_REQUESTS_AT_ONCE = 16


@functools.cache
def _requests() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_REQUESTS_AT_ONCE, "storage")


class RemoteFile(io.RawIOBase):
    """What has been fetched stays in a sparse temporary file, until this one is closed."""

    def __init__(self, source: remote.Object) -> None:
        self._source, self.name = source, source.url
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        self._chunks: dict[int, Future[None]] = {}
        self._place, self._run = 0, 1

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._place = offset + (0, self._place, self._source.size)[whence]
        return self._place

    def prefetch(self, start: int, stop: int) -> None:
        stop = -(-min(stop, self._source.size) // _CHUNK_BYTES)
        number = start // _CHUNK_BYTES
        while number < stop:
            first = number
            while number < min(stop, first + _MOST_CHUNKS) and number not in self._chunks:
                number += 1
            if number > first:
                self._chunks.update(
                    dict.fromkeys(
                        range(first, number), _requests().submit(self._fetch, first, number)
                    )
                )
            number = max(number, first + 1)

    def readinto(self, buffer: Any) -> int:
        start, stop = self._place, min(self._place + len(buffer), self._source.size)
        if start >= stop:
            return 0
        numbers = range(start // _CHUNK_BYTES, -(-stop // _CHUNK_BYTES))
        if missing := [number for number in numbers if number not in self._chunks]:
            self._run = min(2 * self._run, _MOST_CHUNKS) if missing[0] - 1 in self._chunks else 1
            self.prefetch(start, stop + (self._run - 1) * _CHUNK_BYTES)
        for number in numbers:
            self._chunks[number].result()
        self._place += (
            count := os.preadv(self._spool.fileno(), [memoryview(buffer)[: stop - start]], start)
        )
        return count

    def close(self) -> None:
        for request in self._chunks.values():
            if not request.cancel():
                request.exception()  # It must not write to a descriptor that has been reused.
        self._spool.close()
        super().close()

    def _fetch(self, first: int, stop: int) -> None:
        url, start = self._source.url, first * _CHUNK_BYTES
        content = memoryview(
            remote.store_of(url).read(url, start, min(stop * _CHUNK_BYTES, self._source.size))
        )
        while content:
            written = os.pwrite(self._spool.fileno(), content, start)
            content, start = content[written:], start + written
