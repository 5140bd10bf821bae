"""Reads a compressed TFRecord file in one pass, without storing what it inflates to."""

import zlib
from collections.abc import Iterator
from typing import IO, NamedTuple

from harness.data.formats import compression, tfrecord
from harness.data.formats.tfrecord import FRAMING_BYTES, HEADER_BYTES, CorruptRecord


class Chunk(NamedTuple):
    """The records that end in one chunk of the compressed file, and the damage found there."""

    # In the compressed file. It stands for the place of these records, which cannot be sought.
    start: int
    # (offset in the inflated content, payload)
    records: list[tuple[int, bytes]]
    corrupt: list[CorruptRecord]


def chunks(file: IO[bytes], path: str) -> Iterator[Chunk]:
    kind, splitter = compression.detect(file.read(HEADER_BYTES)), _Splitter(path)
    file.seek(0)
    start, cause = -compression.CHUNK_BYTES, None
    try:
        for content in compression.chunks(file):
            start += compression.CHUNK_BYTES
            yield splitter.add(start, content)
    except zlib.error:
        # ZLIB's mark is two bytes, with which a text may begin too.
        is_other = kind == "ZLIB" and not (splitter.offset or splitter.pending)
        cause = tfrecord.NO_TFRECORD if is_other else f"the {kind} stream is truncated or damaged"
    if cause or (splitter.pending and not splitter.is_lost):
        damage = CorruptRecord(path, splitter.offset, cause or tfrecord.TRUNCATED)
        yield Chunk(max(start, 0), [], [damage])


class _Splitter:
    def __init__(self, path: str) -> None:
        self._path = path
        # What has been inflated and is no whole record yet, and where that begins.
        self.pending, self.offset = bytearray(), 0
        # Set between a damaged header and the next sound one.
        self.is_lost = False

    def add(self, start: int, content: bytes) -> Chunk:
        chunk, data, at = Chunk(start, [], []), self.pending, 0
        data += content
        while len(data) - at >= HEADER_BYTES:
            offset, length = (
                self.offset + at,
                tfrecord.length_in(bytes(data[at : at + HEADER_BYTES])),
            )
            if length is None:
                if not self.is_lost:
                    cause = tfrecord.BAD_HEADER if offset else tfrecord.NO_TFRECORD
                    chunk.corrupt.append(CorruptRecord(self._path, offset, cause))
                # The upper half of a length is zeros.
                zeros, self.is_lost = data.find(bytes(4), at + 5), True
                at = zeros - 4 if zeros >= 0 else len(data) - 7
                continue
            if length > tfrecord.MAX_RECORD_BYTES:
                raise tfrecord.too_long(self._path, offset)
            self.is_lost, end = False, at + length + FRAMING_BYTES
            if end > len(data):
                break
            payload = bytes(data[at + HEADER_BYTES : end - 4])
            if tfrecord.is_intact(payload, bytes(data[end - 4 : end])):
                chunk.records.append((offset, payload))
            else:
                chunk.corrupt.append(CorruptRecord(self._path, offset, tfrecord.BAD_CHECKSUM))
            at = end
        del data[:at]
        self.offset += at
        return chunk
