"""Samples, counts and reads the records of one TFRecord file, compressed or not."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor

from harness.data.formats import compressed_records, compression, tfrecord
from harness.data.formats.tfrecord import HEADER_BYTES, OnCorrupt, RecordFile
from harness.storage import placeholders
from harness.storage.streaming import USUAL_MAX_REQUEST

# In an object store, records of at least this size are counted by fetching only their headers.
_LARGE_RECORD_BYTES = 32 << 10
_COUNTING_THREADS = 16
_MAX_SAMPLED_BYTES = 4 << 20


def head_of(path: str) -> bytes:
    """Returns the first 12 bytes of a file, which in a TFRecord file are a length header."""
    with placeholders.open_binary(path, placeholders.SMALL_READ_BYTES) as file:
        return file.read(HEADER_BYTES)


def in_order(
    path: str, on_corrupt: OnCorrupt, stop: int | None = None
) -> Generator[tuple[int, Callable[[], bytes | None]], None, None]:
    """Yields the offset of each record in a TFRecord file, with a function that reads it.

    Args:
        path: The file, which may be compressed.
        on_corrupt: Called with each damaged record. If that happens while a record is being read,
            the reading function returns None.
        stop: If set, reading ends at about this many bytes into the file.
    """
    # A reader that is only after the first records should fetch little more than those.
    opened = placeholders.open_binary(path, compression.CHUNK_BYTES if stop else USUAL_MAX_REQUEST)
    with RecordFile(path, opened=opened) as file:
        if not file.compression:
            for offset, length in file.walk(on_corrupt, stop=stop):
                yield offset, functools.partial(file.read, offset, length, on_corrupt)
            return
        opened.seek(0)
        for chunk in compressed_records.chunks(opened, path):
            if stop and chunk.start >= stop:
                return
            # Damage is reported only once the reader has got that far.
            found: list[tuple[int, bytes | tfrecord.CorruptRecord]] = [*chunk.records]
            found += ((damage.offset, damage) for damage in chunk.corrupt)
            for offset, item in sorted(found, key=lambda pair: pair[0]):
                if isinstance(item, bytes):
                    yield offset, functools.partial(bytes, item)
                else:
                    on_corrupt(item)


def sample(path: str, most: int, on_corrupt: OnCorrupt) -> list[tuple[int, bytes]]:
    """Returns (offset, payload) for each intact one of the first `most` records in a TFRecord file.

    It looks only at about the first 4 MiB, and passes each damaged record to `on_corrupt`.
    """
    with contextlib.closing(in_order(path, on_corrupt, _MAX_SAMPLED_BYTES)) as found:
        read = ((offset, payload()) for offset, payload in itertools.islice(found, most))
        return [(offset, payload) for offset, payload in read if payload is not None]


def first(path: str, most: int) -> list[bytes]:
    """Returns the payloads of a file's first `most` records, leaving out damaged ones."""
    return [payload for _, payload in sample(path, most, _ignore)]


def count(path: str) -> int:
    """Returns the number of records in a TFRecord file, from the length headers where possible.

    Damage is ignored here, and is reported when the job reads the file.
    """
    is_remote = placeholders.is_remote(path)
    if not is_remote or (tfrecord.length_in(head_of(path)) or 0) < _LARGE_RECORD_BYTES:
        return sum(1 for _ in in_order(path, _ignore))

    def count_from(start: int) -> int:
        opened = placeholders.open_binary(path, placeholders.SMALL_READ_BYTES)
        with RecordFile(path, opened=opened, is_plain=True) as file:
            return sum(1 for _ in file.walk(_ignore, start, start + part))

    # Each header is a request of its own, so several threads each walk a part.
    size = placeholders.size_of(path)
    part = max(size // _COUNTING_THREADS + 1, _MAX_SAMPLED_BYTES)
    with ThreadPoolExecutor(_COUNTING_THREADS) as pool:
        return sum(pool.map(count_from, range(0, size, part)))


def _ignore(damage: tfrecord.CorruptRecord) -> None:
    """Does nothing. It is the `on_corrupt` callback for counting and sampling records.

    The job reports the damage later, when it reads the file.
    """
