"""Reads an S3 or GCS object with random access, caching the fetched parts in TMPDIR."""

import os
import tempfile
from concurrent.futures import Future
from typing import Any

from harness.errors import explaining_tmpdir
from harness.storage import remote
from harness.storage.seekable import SeekableFile
from harness.storage.streaming import requests

_CHUNK_BYTES = 1 << 18
# During sequential reading, requests grow up to this many chunks.
_MOST_CHUNKS = 32


class SpooledFile(SeekableFile):
    """An object in S3 or GCS as a seekable file, in which each part is fetched only once.

    The fetched parts are kept in a sparse temporary file until this file is closed.
    """

    def __init__(self, source: remote.Object) -> None:
        super().__init__(source.size)
        self.name = source.url
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        self._chunks: dict[int, Future[None]] = {}
        self._run = 1

    def prefetch(self, start: int, stop: int) -> None:
        """Starts fetching the bytes from `start` to `stop` in the background."""
        stop = -(-min(stop, self._size) // _CHUNK_BYTES)
        number = start // _CHUNK_BYTES
        while number < stop:
            first = number
            while number < min(stop, first + _MOST_CHUNKS) and number not in self._chunks:
                number += 1
            if number > first:
                self._chunks.update(
                    dict.fromkeys(
                        range(first, number), requests().submit(self._fetch, first, number)
                    )
                )
            number = max(number, first + 1)

    def readinto(self, buffer: Any) -> int:
        start, stop = self._place, min(self._place + len(buffer), self._size)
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
                request.exception()  # Wait, so that it cannot write to a reused descriptor.
        self._spool.close()
        super().close()

    def _fetch(self, first: int, stop: int) -> None:
        url, start = self.name, first * _CHUNK_BYTES
        content = memoryview(
            remote.store_of(url).read(url, start, min(stop * _CHUNK_BYTES, self._size))
        )
        with explaining_tmpdir():
            while content:
                written = os.pwrite(self._spool.fileno(), content, start)
                content, start = content[written:], start + written
