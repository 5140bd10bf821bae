"""Splits a stream that cannot seek, such as a pipe, into TFRecords, RecordIO records or lines."""

import logging
import struct
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

from harness.data.formats import tfrecord

log = logging.getLogger(__name__)

FORMATS = ("RecordIO", "TFRecord", "TextLine")
_RECORDIO_MAGIC = struct.pack("<I", 0xCED7230A)
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)
# A damaged header may give a huge length, so memory is allocated only as the bytes arrive.
_READ_BYTES = 1 << 22


class FramingError(Exception):
    """Raised when a stream cannot be split into records. The message gives the offset and cause."""


class Frame(NamedTuple):
    """One record of a stream, and the byte offset at which it began."""

    offset: int
    payload: bytes


def detect(head: bytes) -> str:
    """Returns "RecordIO" if a stream begins with RecordIO's magic number, or else "TFRecord"."""
    return "RecordIO" if head.startswith(_RECORDIO_MAGIC) else "TFRecord"


def frames(
    stream: IO[bytes],
    kind: str,
    may_skip: int = 0,
    limit: int = tfrecord.MAX_RECORD_BYTES,
    on_corrupt: Callable[[int], None] | None = None,
) -> Iterator[Frame]:
    """Returns an iterator over the records of a stream, which raises `FramingError` on damage.

    Args:
        stream: The bytes to split.
        kind: One of `FORMATS`.
        may_skip: How many consecutive TFRecords with a bad payload checksum may be skipped.
        limit: The largest allowed record, in bytes.
        on_corrupt: If set, it replaces `may_skip`. It is called with the offset of each such
            record, and raises to stop reading.
    """
    reader = _Reader(stream, limit)
    if kind == "TFRecord":
        return reader.tfrecords(may_skip, on_corrupt)
    return reader.recordio() if kind == "RecordIO" else reader.lines()


class _Reader:
    def __init__(self, stream: IO[bytes], limit: int) -> None:
        self._stream, self._limit = stream, limit
        self._start = self._offset = 0

    def tfrecords(self, may_skip: int, on_corrupt: Callable[[int], None] | None) -> Iterator[Frame]:
        skipped = 0
        while header := self._next_header(12):
            if (length := tfrecord.length_in(header)) is None:
                raise self._error(
                    "the length header is damaged, or the stream is not in TFRecord format"
                )
            self._require_fit(length)
            payload = self._take(length)
            if tfrecord.is_intact(payload, self._take(4)):
                skipped = 0
                yield Frame(self._start, payload)
            elif on_corrupt:
                on_corrupt(self._start)
            elif (skipped := skipped + 1) > may_skip:
                raise self._error(tfrecord.BAD_CHECKSUM)
            else:
                log.warning("the record at offset %d of a stream is damaged; skipped.", self._start)

    def recordio(self) -> Iterator[Frame]:
        while header := self._next_header(8):
            payload, expected = bytearray(), (_WHOLE, _FIRST)
            while True:
                flag, length = divmod(int.from_bytes(header[4:], "little"), 1 << 29)
                if not header.startswith(_RECORDIO_MAGIC):
                    raise self._error(
                        "the magic number is wrong: the stream is damaged or is not RecordIO"
                    )
                if flag not in expected:
                    raise self._error("the parts of the record are out of order")
                self._require_fit(len(payload) + length)
                payload += self._take(length)
                self._take(-length % 4)
                if flag in (_WHOLE, _LAST):
                    break
                header, expected = self._take(8), (_MIDDLE, _LAST)
            yield Frame(self._start, bytes(payload))

    def lines(self) -> Iterator[Frame]:
        while line := self._stream.readline(self._limit + 1):
            self._start, self._offset = self._offset, self._offset + len(line)
            self._require_fit(len(line := line.removesuffix(b"\n")))
            yield Frame(self._start, line)

    def _next_header(self, size: int) -> bytes:
        """Returns the next record's header, or no bytes if the stream ends between two records."""
        self._start, first = self._offset, self._stream.read(1)
        self._offset += len(first)
        return first and first + self._take(size - 1)

    def _take(self, count: int) -> bytes:
        parts = []
        while count:
            if not (part := self._stream.read(min(count, _READ_BYTES))):
                raise self._error("the stream is truncated in the middle of a record")
            parts.append(part)
            count, self._offset = count - len(part), self._offset + len(part)
        return b"".join(parts)

    def _require_fit(self, length: int) -> None:
        if length > self._limit:
            raise self._error(f"the record is over the limit of {self._limit:,} bytes")

    def _error(self, cause: str) -> FramingError:
        return FramingError(f"offset {self._start}: {cause}")
