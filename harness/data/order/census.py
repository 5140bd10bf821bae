"""Measures where the records of a corpus lie and how large they are, where that is quick to do.

The shuffled order depends on these results, and saved data positions refer to that order, so the
results must never change.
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

# Counting this many records takes about half a second. With more, blocks of equal byte size hold
# nearly equal numbers of records anyway.
_MAX_COUNTED_RECORDS = 1 << 18
_MAX_COUNTED_BYTES = 2 << 30
_MAX_VISITED_FILES = 2048
_THREADS = 16
_LENGTH_BYTES = 8


def record_offsets(corpus: Corpus) -> NDArray[np.int64] | None:
    """Returns the offset of each record in the concatenated files, from the length headers alone.

    Returns None if the corpus is large or compressed. The offsets only decide where blocks are cut,
    so it is harmless if damage makes them wrong. The damage is reported when the records are read.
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
    """Returns an estimate of the bytes that one record takes on disk, for each file of a corpus.

    It is measured on a file's first 2 KiB, and is the compressed size if the file is compressed. It
    serves to give each rank a similar mix of files. With over 2048 files the differences even out,
    so nothing is read and every file gets 1.0.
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
