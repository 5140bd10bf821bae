"""Samples, counts and reads the records of one file, whether it is plain or compressed."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor

from harness.data.formats import compressed_records, compression, tfrecord
from harness.data.formats.tfrecord import HEADER_BYTES, OnCorrupt, RecordFile
from harness.storage import placeholders
from harness.storage.streaming import USUAL_MAX_REQUEST

# In a store, records from this size are counted by fetching only their headers.
_LARGE_RECORD_BYTES = 32 << 10
_COUNTING_THREADS = 16
_MAX_SAMPLED_BYTES = 4 << 20


def head_of(path: str) -> bytes:
    with placeholders.open_binary(path, placeholders.SMALL_READ_BYTES) as file:
        return file.read(HEADER_BYTES)


def in_order(
    path: str, on_corrupt: OnCorrupt, stop: int | None = None
) -> Generator[tuple[int, Callable[[], bytes | None]], None, None]:
    """Each record's offset, and a function that reads it or reports that it is corrupt."""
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
    """The offsets and payloads of the first intact records."""
    with contextlib.closing(in_order(path, on_corrupt, _MAX_SAMPLED_BYTES)) as found:
        read = ((offset, payload()) for offset, payload in itertools.islice(found, most))
        return [(offset, payload) for offset, payload in read if payload is not None]


def first(path: str, most: int) -> list[bytes]:
    """The first payloads. Damage is left for the job to report."""
    return [payload for _, payload in sample(path, most, _ignore)]


def count(path: str) -> int:
    """Reads only the framing, where it can. Damage is left for the job to report."""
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
    pass
