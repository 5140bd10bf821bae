"""Recognises and inflates GZIP and ZLIB record files."""

import zlib
from collections.abc import Iterator
from typing import IO

from harness.errors import InputError, explaining_tmpdir

MAX_INFLATED_BYTES = 16 << 30

# It inflates to 17 MB at the very most. Saved data positions count in these; never change it.
CHUNK_BYTES = 1 << 14
EITHER_HEADER = 32 + zlib.MAX_WBITS


def detect(head: bytes) -> str | None:
    if head.startswith(b"\x1f\x8b\x08"):
        return "GZIP"
    if len(head) > 1 and head[0] & 0x8F == 0x08 and int.from_bytes(head[:2], "big") % 31 == 0:
        return "ZLIB"
    return None


def chunks(source: IO[bytes]) -> Iterator[bytes]:
    """What each CHUNK_BYTES of the source inflate to. Raises `zlib.error` if it is damaged."""
    stream = zlib.decompressobj(EITHER_HEADER)
    while pending := source.read(CHUNK_BYTES):
        parts = []
        try:
            while pending:
                if stream.eof:  # GZIP files may be joined end to end.
                    stream = zlib.decompressobj(EITHER_HEADER)
                parts.append(stream.decompress(pending))
                pending = stream.unused_data
        except zlib.error:
            yield b"".join(parts)
            raise
        yield b"".join(parts)
    if not stream.eof:
        raise zlib.error("the stream is truncated")


def inflate(source: IO[bytes], target: IO[bytes], enough: int | None = None) -> bool:
    """Copies all that can be inflated, or about `enough` bytes. False if the stream is damaged."""
    start = target.tell()
    try:
        for chunk in chunks(source):
            with explaining_tmpdir():
                target.write(chunk)
                target.flush()
            if enough is not None and target.tell() - start >= enough:
                return True
            if target.tell() - start > MAX_INFLATED_BYTES:
                raise InputError(
                    f"{source.name} inflates past the limit of {MAX_INFLATED_BYTES >> 30} GiB. "
                    "Split it, or store it uncompressed."
                )
    except zlib.error:
        return False
    return True
