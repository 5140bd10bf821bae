"""TFRecord framing, readable from any byte offset.

A record is its length (8 bytes), the length's checksum (4), the payload and the payload's
checksum (4). The checksums let a reader find the next record from anywhere in a file, which
gives random access without an index, and a way past damage.
"""

import functools
import os
import re
import struct
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO

import google_crc32c

from harness.data import compression
from harness.errors import InputError
from harness.storage import placeholders

MAX_RECORD_BYTES = 1 << 30
FRAMING_BYTES = 16
BAD_CHECKSUM = "the record's checksum does not match"

_HEADER = struct.Struct("<QI")
_CHECKSUM = struct.Struct("<I")
_SEARCH_BYTES = 1 << 14
# The upper half of a length, and the checksum after it.
_HEADER_HINT = re.compile(rb"\0\0\0\0(?!\0\0\0\0)")


def _checksum(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def frame(payload: bytes) -> bytes:
    length = struct.pack("<Q", len(payload))
    return b"".join(
        [length, _CHECKSUM.pack(_checksum(length)), payload, _CHECKSUM.pack(_checksum(payload))]
    )


def is_intact(payload: bytes, checksum: bytes) -> bool:
    return checksum == _CHECKSUM.pack(_checksum(payload))


def length_in(header: bytes) -> int | None:
    if len(header) < _HEADER.size:
        return None
    length, checksum = _HEADER.unpack(header)
    return length if checksum == _checksum(header[:8]) else None


@dataclass(frozen=True)
class Damage:
    path: str
    offset: int
    cause: str

    def __str__(self) -> str:
        return f"{self.path}, offset {self.offset}: {self.cause}"


OnDamage = Callable[[Damage], None]


def count_records(path: str) -> int:
    """Reads only the framing. Damage is left for whoever reads the records to report."""
    with RecordFile(path) as file:
        return sum(1 for _ in file.walk(lambda damage: None))


class RecordFile:
    """One file. If it is compressed, offsets are those of its inflated content.

    `head_bytes` spares inflating more than about that much; the rest then looks truncated.
    """

    def __init__(self, path: str, head_bytes: int | None = None) -> None:
        self.path = path
        self._file: IO[bytes] = placeholders.open_binary(path)
        self._head_bytes = head_bytes
        self._stream_is_whole = True
        self._size: int | None = None

    def __enter__(self) -> "RecordFile":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._file.close()

    @functools.cached_property
    def compression(self) -> str | None:
        head = self._bytes(0, _HEADER.size)
        return None if length_in(head) is not None else compression.detect(head)

    @property
    def size(self) -> int:
        if self._size is None:
            if self.compression:
                with self._file as source:
                    source.seek(0)
                    self._file = tempfile.TemporaryFile()  # noqa: SIM115
                    whole = compression.inflate(source, self._file, self._head_bytes)
                    self._stream_is_whole = whole
            self._size = self._file.seek(0, os.SEEK_END)
        return self._size

    def prefetch(self, start: int, stop: int) -> None:
        """A hint that these bytes will be read, which only a remote file takes."""
        if fetch := getattr(getattr(self._file, "raw", None), "prefetch", None):
            fetch(0, _HEADER.size)
            fetch(start, stop + _SEARCH_BYTES)

    def walk(
        self, on_damage: OnDamage, start: int = 0, stop: int | None = None
    ) -> Iterator[tuple[int, int]]:
        """Yields (offset, payload length) of each record that begins in [start, stop).

        Walks over ranges that tile the file yield every record once and report all damage to
        the framing. Payloads are checked by `read`.
        """
        size = self.size
        stop = size if stop is None else min(stop, size)
        offset = 0 if start == 0 else self._find_record(start, stop)
        while offset is not None and offset < stop:
            length = self._length_at(offset)
            if length is None or offset + length + FRAMING_BYTES > size:
                on_damage(self._framing_damage(offset))
                offset = self._find_record(offset + 1, stop)
                continue
            if length > MAX_RECORD_BYTES:
                raise InputError(
                    f"{self.path}, offset {offset}: the record is over the limit of "
                    f"{MAX_RECORD_BYTES >> 30} GiB. Write smaller records."
                )
            yield offset, length
            offset += length + FRAMING_BYTES
        if offset == size and not self._stream_is_whole:
            on_damage(self._framing_damage(size))
        # The next range starts at the first record it can recognise, so it would miss this.
        elif offset is not None and offset < size and not self._starts_record(offset):
            on_damage(self._framing_damage(offset))

    def read(self, offset: int, length: int, on_damage: OnDamage) -> bytes | None:
        """The payload of a record from `walk`, or None once its damage has been reported."""
        payload = self._payload(offset, length)
        if payload is None:
            on_damage(Damage(self.path, offset, BAD_CHECKSUM))
        return payload

    def _bytes(self, offset: int, count: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(count)

    def _length_at(self, offset: int) -> int | None:
        return length_in(self._bytes(offset, _HEADER.size))

    def _payload(self, offset: int, length: int) -> bytes | None:
        payload = self._bytes(offset + _HEADER.size, length)
        intact = is_intact(payload, self._file.read(_CHECKSUM.size))
        return payload if intact else None

    def _starts_record(self, offset: int) -> bool:
        """One checksum matches by chance in a large corpus, so ask for a second sign."""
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
        for base in range(start, stop, _SEARCH_BYTES):
            count = min(_SEARCH_BYTES, stop - base)
            data = self._bytes(base, count + _HEADER.size)
            at = 0
            while (hint := _HEADER_HINT.search(data, at + 4)) and (at := hint.start() - 4) < count:
                plausible = length_in(data[at : at + _HEADER.size]) is not None
                if plausible and self._starts_record(base + at):
                    return base + at
                at += 1
        return None

    def _framing_damage(self, offset: int) -> Damage:
        length = self._length_at(offset)
        if length is None and offset == 0:
            cause = "this is not a TFRecord file, or its first length header is damaged"
        elif offset + (length or 0) + FRAMING_BYTES <= self.size:
            cause = "the record or its length header is damaged"
        elif self._stream_is_whole:
            cause = "the file is truncated in the middle of a record"
        else:
            cause = f"the {self.compression} stream is truncated or damaged"
        return Damage(self.path, offset, cause)
