"""Recognizes and decompresses record files that are compressed with GZIP or ZLIB."""

import zlib
from collections.abc import Iterator
from typing import IO

from harness.errors import InputError, explaining_tmpdir

MAX_INFLATED_BYTES = 16 << 30

# A chunk decompresses to at most 17 MB. Saved data positions depend on this size, so it must never
# change.
CHUNK_BYTES = 1 << 14
EITHER_HEADER = 32 + zlib.MAX_WBITS


def detect(head: bytes) -> str | None:
    """Returns "GZIP" or "ZLIB" if a file's first bytes are that format's header, or else None."""
    if head.startswith(b"\x1f\x8b\x08"):
        return "GZIP"
    if len(head) > 1 and head[0] & 0x8F == 0x08 and int.from_bytes(head[:2], "big") % 31 == 0:
        return "ZLIB"
    return None


def chunks(source: IO[bytes]) -> Iterator[bytes]:
    """Reads a GZIP or ZLIB file `CHUNK_BYTES` at a time, and yields what each read decompresses to.

    It raises `zlib.error` if the file is damaged or truncated.
    """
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
    """Decompresses `source` into `target`, and returns False if damage ended that early.

    If `enough` is set, it stops after about that many decompressed bytes.
    """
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
                    f"{source.name} is over the limit of {MAX_INFLATED_BYTES >> 30} GiB when "
                    "decompressed. Split it into smaller files, or store it uncompressed."
                )
    except zlib.error:
        return False
    return True
