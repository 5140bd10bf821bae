"""`Corpus`: the record files of one input, known by their sizes and a look at a few of them."""

import bisect
import hashlib
import io
import itertools
import logging
import os
import weakref
from collections.abc import Iterator
from typing import IO

from harness.data import records
from harness.data.corruption import CorruptRecordLimit
from harness.data.discovery import FilePatterns
from harness.data.formats import tfrecord
from harness.data.schema import Schema
from harness.errors import InputError
from harness.storage import placeholders
from harness.storage.shared_files import Section, SharedFile

log = logging.getLogger(__name__)

# Up to this size it costs nothing for every rank to read all of a corpus.
SMALL_CORPUS_BYTES = 8 << 20
SAMPLED_FILES = 8
# Every rank reads the sample, so it takes no more records once it has this much.
_SAMPLED_BYTES = 128 << 10
_MAX_BUFFER_BYTES = 8 << 10


class Corpus:
    """The record files of one input, as one line of bytes with the files end to end.

    Creating one checks a sample of the records, and reads nothing else.
    """

    def __init__(
        self, patterns: FilePatterns, schema: Schema, corrupt_limit: CorruptRecordLimit
    ) -> None:
        self.flag, self.schema, self.corrupt_limit = patterns.flag, schema, corrupt_limit
        self._is_compressed: dict[str, bool] = {}
        self._open: weakref.WeakValueDictionary[str, SharedFile] = weakref.WeakValueDictionary()
        try:
            listed = [(path, placeholders.size_of(path)) for path in patterns.expand()]
            if not any(size for _, size in listed):
                raise InputError(f"{self.flag}: the files are empty. Make the records again.")
            if empty := [path for path, size in listed if not size]:
                log.warning(
                    "%s: %d file(s) are empty, such as %s.", self.flag, len(empty), empty[0]
                )
            # The size of every file by its path, with the empty ones that `paths` leaves out.
            self.listed = dict(listed)
            self.paths, self.sizes = zip(*(pair for pair in listed if pair[1]), strict=True)
            first_record = self._sample()
        except OSError as error:
            raise InputError(
                f"{self.flag}: cannot read {error.filename}: {error.strerror}. Check that file."
            ) from None
        # Where each file begins on the line, and last where the line ends.
        self.edges = [0, *itertools.accumulate(self.sizes)]
        identity = ascii(self.names).encode() + first_record
        self.fingerprint = hashlib.sha256(identity).hexdigest()[:16]

    @property
    def names(self) -> list[tuple[str, int]]:
        """Each file's name and size. With no directory, data can move and be mounted anywhere."""
        return list(zip(map(os.path.basename, self.paths), self.sizes, strict=True))

    @property
    def sampled_paths(self) -> tuple[str, ...]:
        return self.paths[:: -(-len(self.paths) // SAMPLED_FILES)]

    def is_compressed(self, path: str) -> bool:
        if path not in self._is_compressed:
            self.head(path)
        return self._is_compressed[path]

    def head(self, path: str) -> bytes:
        """The first bytes of a file as it is stored, as many as the smallest request fetches."""
        with placeholders.open_binary(path, placeholders.SMALL_READ_BYTES) as file:
            head = file.raw.read(placeholders.SMALL_READ_BYTES) or b""
        self._is_compressed[path] = bool(tfrecord.compression_of(head[: tfrecord.HEADER_BYTES]))
        return head

    def broken_stream(self, path: str) -> str | None:
        """The compression of a file that has been inflated, if damage cut that short."""
        return None

    def section(self, path: str) -> Section | None:
        """The content of a local file, without a buffer. A file in a store has none."""
        if placeholders.is_remote(path):
            return None
        if not (file := self._open.get(path)):
            file = self._open[path] = SharedFile(os.open(path, os.O_RDONLY))
        return Section(file, 0, self.listed[path])

    def open(self, path: str, part: range, max_request: int) -> IO[bytes]:
        """Opens a file for one of many readers, which will read about that part of it in order."""
        least = placeholders.SMALL_READ_BYTES
        if section := self.section(path):
            return io.BufferedReader(section, min(max(len(part) // 8, least), _MAX_BUFFER_BYTES))
        # The part's last record ends after the part does.
        return placeholders.open_binary(path, max_request, part.stop + least)

    def spans(self, start: int, stop: int) -> Iterator[tuple[str, int, int, int]]:
        """For each file in that part of the line: its path, its place, and the part of it."""
        for number in range(bisect.bisect_right(self.edges, start) - 1, len(self.paths)):
            place, end = self.edges[number : number + 2]
            if max(start, place) >= stop:
                return
            yield self.paths[number], place, max(start - place, 0), min(stop, end) - place

    def _sample(self) -> bytes:
        """Sets `record_bytes` and `has_compressed_files`, and returns the first record."""
        payloads: list[bytes] = []
        lengths = []
        for path in self.sampled_paths:
            lengths.append(tfrecord.length_in(self.head(path)[: tfrecord.HEADER_BYTES]) or 0)
            if sum(map(len, payloads)) < _SAMPLED_BYTES:
                for offset, payload in records.sample(path, 1, self.corrupt_limit):
                    self.schema.check(payload, path, offset)
                    payloads.append(payload)
        self.record_bytes = sum(lengths) // len(lengths) + tfrecord.FRAMING_BYTES
        self.has_compressed_files = any(self._is_compressed.values())
        return b"".join(payloads[:1])
