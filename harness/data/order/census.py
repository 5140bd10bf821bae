"""Finds out how the records are spread over a corpus, as far as that can be done quickly.

The order of the records follows from these answers, so they must never change.
"""

import array
import contextlib
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from harness.data.corpus import Corpus
from harness.data.formats import compression, tfrecord
from harness.storage import placeholders

# Counting this many takes about half a second. With more, blocks of equal size even out well.
_MAX_COUNTED_RECORDS = 1 << 18
_MAX_COUNTED_BYTES = 2 << 30
_MAX_VISITED_FILES = 2048
_THREADS = 16
_LENGTH_BYTES = 8


def record_offsets(corpus: Corpus) -> NDArray[np.int64] | None:
    """Where each record begins, from the length headers alone, or None for a large corpus.

    The offsets only say where to cut blocks. Damage may make them wrong, and is found in reading.
    """
    if corpus.edges[-1] > _MAX_COUNTED_BYTES or len(corpus.paths) > _MAX_VISITED_FILES:
        return None
    offsets = array.array("q")
    for path, base, offset, size in corpus.spans(0, corpus.edges[-1]):
        if corpus.is_compressed(path):
            return None
        with corpus.section(path) or placeholders.open_binary(path) as file:
            while offset + _LENGTH_BYTES <= size:
                if len(offsets) == _MAX_COUNTED_RECORDS:
                    return None
                offsets.append(base + offset)
                file.seek(offset)
                length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
                offset += length + tfrecord.FRAMING_BYTES
    return np.array(offsets, np.int64) if offsets else None


def stored_record_bytes(corpus: Corpus) -> list[float]:
    """For each file, about how many of its bytes a record takes, judged by its first records.

    Among thousands of files such differences even out, so those are all taken to be alike.
    """
    if len(corpus.paths) > _MAX_VISITED_FILES:
        return [1.0] * len(corpus.paths)
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(map(_stored_record_bytes, pool.map(corpus.head, corpus.paths)))


def _stored_record_bytes(head: bytes) -> float:
    content = head
    if tfrecord.compression_of(head[: tfrecord.HEADER_BYTES]):
        with contextlib.suppress(zlib.error):  # Reading the file will report the damage.
            content = zlib.decompressobj(compression.EITHER_HEADER).decompress(head) or head
    count = end = 0
    while (length := tfrecord.length_in(content[end : end + tfrecord.HEADER_BYTES])) is not None:
        count, end = count + 1, end + length + tfrecord.FRAMING_BYTES
    return end / count * len(head) / len(content) if count else 1.0
