"""Reads and writes TFRecord files. Reading can begin at any byte offset."""

import contextlib
import functools
import itertools
import os
import re
import struct
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO

import google_crc32c

from harness.data.formats import compression
from harness.errors import InputError
from harness.storage import placeholders

MAX_RECORD_BYTES = 1 << 30
FRAMING_BYTES, HEADER_BYTES = 16, 12
BAD_CHECKSUM = "the record's checksum does not match"
NO_TFRECORD = "this is not a TFRecord file, or its first length header is damaged"
BAD_HEADER = "the record or its length header is damaged"
TRUNCATED = "the file is truncated in the middle of a record"

_HEADER = struct.Struct("<QI")
_CHECKSUM = struct.Struct("<I")
_FIRST_SEARCH_BYTES, _SEARCH_BYTES = 1 << 10, 1 << 13
# The upper half of a length, and the checksum after it.
_HEADER_HINT = re.compile(rb"\0\0\0\0(?!\0\0\0\0)")


def _checksum(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def frame(payload: bytes) -> bytes:
    """Returns a record as a TFRecord file stores it: with its length and the two checksums."""
    length = struct.pack("<Q", len(payload))
    return b"".join(
        [length, _CHECKSUM.pack(_checksum(length)), payload, _CHECKSUM.pack(_checksum(payload))]
    )


def is_intact(payload: bytes, checksum: bytes) -> bool:
    """Returns whether a record's payload matches its stored 4-byte checksum."""
    return checksum == _CHECKSUM.pack(_checksum(payload))


# Records of one length have one header, and most files have few lengths.
@functools.lru_cache(4096)
def length_in(header: bytes) -> int | None:
    """Returns the payload length in a 12-byte TFRecord header, or None if the header is invalid."""
    if len(header) < _HEADER.size:
        return None
    length, checksum = _HEADER.unpack(header)
    return length if checksum == _checksum(header[:8]) else None


def compression_of(head: bytes) -> str | None:
    """Returns "GZIP" or "ZLIB" if a record file's first 12 bytes show compression, or else None."""
    return None if length_in(head) is not None else compression.detect(head)


@dataclass(frozen=True)
class CorruptRecord:
    """The file and byte offset of a damaged record, and what is wrong with it."""

    path: str
    offset: int
    cause: str

    def __str__(self) -> str:
        return f"{self.path}, offset {self.offset}: {self.cause}"


OnCorrupt = Callable[[CorruptRecord], None]


def broken_stream(kind: str | None) -> str:
    """Returns the cause to report when decompression fails. `kind` is "GZIP" or "ZLIB"."""
    return f"the {kind} stream is truncated or damaged"


def too_long(path: str, offset: int) -> InputError:
    """Returns the error to raise for a record that is larger than `MAX_RECORD_BYTES`."""
    return InputError(
        f"{path}, offset {offset}: the record is over the limit of {MAX_RECORD_BYTES >> 30} GiB. "
        "Write smaller records."
    )


class RecordFile:
    """An open TFRecord file, whose records can be found and read from any byte offset.

    A compressed file is decompressed into a temporary file, and offsets then refer to the
    decompressed bytes.

    Args:
        path: The file's path.
        head_bytes: If set, only about this many bytes of a compressed file are decompressed.
        opened: The file object to read, if the file is already open.
        is_plain: Whether the file is known to be uncompressed, which saves reading its start.
        broken: "GZIP" or "ZLIB" if `opened` holds the readable part of a damaged compressed file.
    """

    def __init__(
        self,
        path: str,
        head_bytes: int | None = None,
        opened: IO[bytes] | None = None,
        is_plain: bool = False,
        broken: str | None = None,
    ) -> None:
        self.path, self._is_plain = path, is_plain
        self._file = opened or placeholders.open_binary(path)
        self._head_bytes = head_bytes
        self._broken = broken
        # Where the last read ended. Reading straight on from there needs no seek.
        self._place: int | None = None

    def __enter__(self) -> "RecordFile":
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(OSError):  # A full TMPDIR has been reported already.
            self._file.close()

    @functools.cached_property
    def compression(self) -> str | None:
        """The file's compression, which is "GZIP", "ZLIB" or None."""
        return None if self._is_plain else compression_of(self._bytes(0, _HEADER.size))

    @functools.cached_property
    def size(self) -> int:
        """The file's uncompressed size in bytes. The first use decompresses a compressed file."""
        if self.compression:
            with self._file as source:
                source.seek(0)
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                whole = compression.inflate(source, self._file, self._head_bytes)
                self._broken = None if whole else self.compression
        self._place = self._file.seek(0, os.SEEK_END)
        return self._place

    def prefetch(self, start: int, stop: int) -> None:
        """Starts fetching a byte range if the file is in an object store, as a hint for speed."""
        if fetch := getattr(getattr(self._file, "raw", None), "prefetch", None):
            fetch(0, _HEADER.size)
            fetch(start, stop + _SEARCH_BYTES)

    def walk(
        self,
        on_corrupt: OnCorrupt,
        start: int = 0,
        stop: int | None = None,
        is_aligned: bool = False,
    ) -> Iterator[tuple[int, int]]:
        """Yields the offset and payload length of each record that begins in bytes [start, stop).

        Walking adjacent ranges that cover the file yields every record once, and passes every
        damaged header or truncated record to `on_corrupt`. Payloads are checked only by `read`. Set
        `is_aligned` if a record is known to begin at `start`; otherwise the first one is searched
        for.
        """
        size = self.size
        stop = size if stop is None else min(stop, size)
        offset = start if is_aligned or not start else self._find_record(start, stop)
        while offset is not None and offset < stop:
            length = self._length_at(offset)
            if length is None or offset + length + FRAMING_BYTES > size:
                on_corrupt(self._framing_damage(offset))
                offset = self._find_record(offset + 1, stop)
                continue
            if length > MAX_RECORD_BYTES:
                raise too_long(self.path, offset)
            yield offset, length
            offset += length + FRAMING_BYTES
        if offset == size and self._broken:
            on_corrupt(self._framing_damage(size))
        # The next range starts at the first record it can recognise, so it would miss this.
        elif offset is not None and offset < size and not self._starts_record(offset):
            on_corrupt(self._framing_damage(offset))

    def read(self, offset: int, length: int, on_corrupt: OnCorrupt) -> bytes | None:
        """Returns the payload of the record whose `offset` and `length` came from `walk`.

        If its checksum does not match, it calls `on_corrupt` with a `CorruptRecord` and returns
        None.
        """
        payload = self._payload(offset, length)
        if payload is None:
            on_corrupt(CorruptRecord(self.path, offset, BAD_CHECKSUM))
        return payload

    def _bytes(self, offset: int, count: int) -> bytes:
        if offset != self._place:
            self._file.seek(offset)
        content = self._file.read(count)
        self._place = offset + len(content)
        return content

    def _length_at(self, offset: int) -> int | None:
        return length_in(self._bytes(offset, _HEADER.size))

    def _payload(self, offset: int, length: int) -> bytes | None:
        payload = self._bytes(offset + _HEADER.size, length)
        checksum = self._bytes(offset + _HEADER.size + length, _CHECKSUM.size)
        return payload if is_intact(payload, checksum) else None

    def _starts_record(self, offset: int) -> bool:
        """Returns whether a record begins at `offset`.

        In a large corpus a header's checksum sometimes matches by chance, so the record must also
        end at another header or at the end of the file, or have an intact payload.
        """
        length = self._length_at(offset)
        if length is None:
            return False
        end = offset + length + FRAMING_BYTES
        if end > self.size:
            return False
        if end == self.size or self._length_at(end) is not None:
            return True
        return length <= MAX_RECORD_BYTES and self._payload(offset, length) is not None

    def _find_record(self, start: int, stop: int) -> int | None:
        # Most records are small, so a short search comes first.
        bases = itertools.chain([start], range(start + _FIRST_SEARCH_BYTES, stop, _SEARCH_BYTES))
        for base in bases:
            count = min(_FIRST_SEARCH_BYTES if base == start else _SEARCH_BYTES, stop - base)
            data = self._bytes(base, count + _HEADER.size)
            at = 0
            while (hint := _HEADER_HINT.search(data, at + 4)) and (at := hint.start() - 4) < count:
                plausible = length_in(data[at : at + _HEADER.size]) is not None
                if plausible and self._starts_record(base + at):
                    return base + at
                at += 1
        return None

    def _framing_damage(self, offset: int) -> CorruptRecord:
        length = self._length_at(offset)
        if length is None and offset == 0:
            cause = NO_TFRECORD
        elif offset + (length or 0) + FRAMING_BYTES <= self.size:
            cause = BAD_HEADER
        else:
            cause = broken_stream(self._broken) if self._broken else TRUNCATED
        return CorruptRecord(self.path, offset, cause)
