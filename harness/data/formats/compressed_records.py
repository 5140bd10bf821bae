"""Reads a compressed TFRecord file in one pass, without storing the decompressed data."""

import zlib
from collections.abc import Iterator
from typing import IO, NamedTuple

from harness.data.formats import compression, tfrecord
from harness.data.formats.tfrecord import FRAMING_BYTES, HEADER_BYTES, CorruptRecord


class Chunk(NamedTuple):
    """The records that end in one chunk of the compressed file, and the damage found there."""

    # The chunk's offset in the compressed file. Data positions use it for these records, since a
    # compressed file cannot seek to one of them.
    start: int
    # Each record's offset in the decompressed data, and its payload.
    records: list[tuple[int, bytes]]
    corrupt: list[CorruptRecord]


def chunks(file: IO[bytes], path: str) -> Iterator[Chunk]:
    """Yields a `Chunk` of records and damage for each 16 KiB of a GZIP or ZLIB TFRecord file.

    `file` is the compressed file, open at its start. `path` only names it in reports of damage,
    which is yielded and not raised.
    """
    kind, splitter = compression.detect(file.read(HEADER_BYTES)), _Splitter(path)
    file.seek(0)
    start, cause = -compression.CHUNK_BYTES, None
    try:
        for content in compression.chunks(file):
            start += compression.CHUNK_BYTES
            yield splitter.add(start, content)
    except zlib.error:
        # ZLIB's header is only two bytes, which a text file may begin with by chance.
        is_other = kind == "ZLIB" and not (splitter.offset or splitter.pending)
        cause = tfrecord.NO_TFRECORD if is_other else tfrecord.broken_stream(kind)
    if cause or (splitter.pending and not splitter.is_lost):
        damage = CorruptRecord(path, splitter.offset, cause or tfrecord.TRUNCATED)
        yield Chunk(max(start, 0), [], [damage])


class _Splitter:
    """Splits the decompressed bytes of a TFRecord file into records as they arrive.

    After a damaged header it searches for the next sound one. `path` names the file in reports of
    damage.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        # The decompressed bytes that are not yet a complete record, and their offset.
        self.pending, self.offset = bytearray(), 0
        # Set between a damaged header and the next sound one.
        self.is_lost = False

    def add(self, start: int, content: bytes) -> Chunk:
        """Appends decompressed bytes, and returns a `Chunk` of the records that they complete.

        `content` was decompressed from the chunk at offset `start` of the compressed file. The
        bytes of an unfinished record are kept for the next call.
        """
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
