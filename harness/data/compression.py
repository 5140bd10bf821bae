"""Recognises and inflates GZIP and ZLIB record files."""

import zlib
from typing import IO

from harness.errors import InputError

MAX_INFLATED_BYTES = 16 << 30

_CHUNK_BYTES = 1 << 14  # Inflates to 17 MB at the very most.
_EITHER_HEADER = 32 + zlib.MAX_WBITS


def detect(head: bytes) -> str | None:
    if head.startswith(b"\x1f\x8b\x08"):
        return "GZIP"
    if len(head) > 1 and head[0] & 0x8F == 0x08 and int.from_bytes(head[:2], "big") % 31 == 0:
        return "ZLIB"
    return None


def inflate(source: IO[bytes], target: IO[bytes], enough: int | None = None) -> bool:
    """Copies all that can be inflated, or about `enough` bytes. False if the stream is damaged."""
    stream = zlib.decompressobj(_EITHER_HEADER)
    pending = b""
    while pending := pending or source.read(_CHUNK_BYTES):
        if stream.eof:  # GZIP files may be joined end to end.
            stream = zlib.decompressobj(_EITHER_HEADER)
        try:
            target.write(stream.decompress(pending))
        except zlib.error:
            return False
        pending = stream.unused_data
        if enough is not None and target.tell() >= enough:
            return True
        if target.tell() > MAX_INFLATED_BYTES:
            raise InputError(
                f"{source.name} inflates past the limit of {MAX_INFLATED_BYTES >> 30} GiB. "
                "Split it, or store it uncompressed."
            )
    return stream.eof
