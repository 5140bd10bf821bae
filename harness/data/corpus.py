"""Defines `Corpus`, which lists and samples the TFRecord files of one input."""

import bisect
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
from harness.storage import files, placeholders
from harness.storage.shared_files import Section, SharedFile

log = logging.getLogger(__name__)

# Up to this size it costs nothing for every rank to read all of a corpus.
SMALL_CORPUS_BYTES = 8 << 20
SAMPLED_FILES = 8
# Every rank reads the sample, so it takes no more records once it has this much.
_SAMPLED_BYTES = 128 << 10
_MAX_BUFFER_BYTES = 8 << 10


class Corpus:
    """The TFRecord files of one input, addressed as if they were concatenated into one file.

    Creating a corpus gets the files' sizes and checks a sample of records. It reads nothing else.

    Args:
        patterns: The files.
        schema: The features that each record must have.
        corrupt_limit: Decides whether a corrupt record is skipped or is an error.
    """

    def __init__(
        self, patterns: FilePatterns, schema: Schema, corrupt_limit: CorruptRecordLimit
    ) -> None:
        self.flag, self.schema, self.corrupt_limit = patterns.flag, schema, corrupt_limit
        self._is_compressed: dict[str, bool] = {}
        # "GZIP" or "ZLIB", by path, for each file whose decompressed copy was cut short by damage.
        self.broken_streams: dict[str, str | None] = {}
        self._open: weakref.WeakValueDictionary[str, SharedFile] = weakref.WeakValueDictionary()
        with files.reading(self.flag):
            listed = [(path, placeholders.size_of(path)) for path in patterns.expand()]
            if not any(size for _, size in listed):
                raise InputError(
                    f"{self.flag}: the files are empty (0 bytes). Create the TFRecord files "
                    "again, or check the path."
                )
            if empty := [path for path, size in listed if not size]:
                log.warning(
                    "%s: %d file(s) are empty, such as %s. They are skipped.",
                    self.flag,
                    len(empty),
                    empty[0],
                )
            # The size of every file by its path, with the empty ones that `paths` leaves out.
            self.listed = dict(listed)
            self.paths, self.sizes = zip(*(pair for pair in listed if pair[1]), strict=True)
            first_record = self._sample()
        # The offset of each file in the concatenation, followed by the total size.
        self.edges = [0, *itertools.accumulate(self.sizes)]
        identity = ascii(self.names).encode() + first_record
        self.fingerprint = files.short_hash(identity)

    @property
    def names(self) -> list[tuple[str, int]]:
        """Each non-empty file's base name and size, which identify the data even if it moves."""
        return list(zip(map(os.path.basename, self.paths), self.sizes, strict=True))

    @property
    def sampled_paths(self) -> tuple[str, ...]:
        """Up to 8 evenly spaced files, whose first records are checked at startup."""
        return self.paths[:: -(-len(self.paths) // SAMPLED_FILES)]

    def is_compressed(self, path: str) -> bool:
        """Returns whether one of the files is compressed with GZIP or ZLIB."""
        if path not in self._is_compressed:
            self.head(path)
        return self._is_compressed[path]

    def head(self, path: str) -> bytes:
        """Returns the first 2 KiB of a file, without decompressing them."""
        with placeholders.open_binary(path, placeholders.SMALL_READ_BYTES) as file:
            head = file.raw.read(placeholders.SMALL_READ_BYTES) or b""
        self._is_compressed[path] = bool(tfrecord.compression_of(head[: tfrecord.HEADER_BYTES]))
        return head

    def section(self, path: str) -> Section | None:
        """Returns an unbuffered file object for the whole of `path`, one of the corpus's files.

        All such objects for one file share a descriptor, but each has its own position. For a file
        in S3 or GCS it returns None.
        """
        if placeholders.is_remote(path):
            return None
        if not (file := self._open.get(path)):
            file = self._open[path] = SharedFile(os.open(path, os.O_RDONLY))
        return Section(file, 0, self.listed[path])

    def open(self, path: str, part: range, max_request: int) -> IO[bytes]:
        """Opens one of the files for sequential reading, with a buffer sized to suit `part`.

        Args:
            path: The file.
            part: The byte range in which the records to be read begin.
            max_request: For a file in an object store, the most bytes to fetch in one request.
        """
        least = placeholders.SMALL_READ_BYTES
        if section := self.section(path):
            return io.BufferedReader(section, min(max(len(part) // 8, least), _MAX_BUFFER_BYTES))
        # The part's last record ends after the part does.
        return placeholders.open_binary(path, max_request, part.stop + least)

    def spans(self, start: int, stop: int) -> Iterator[tuple[str, int, int, int]]:
        """Yields the parts of files that make up the bytes [start, stop) of the concatenation.

        Each item is a file's path, its offset in the concatenation, and the start and stop of the
        part within the file.
        """
        for number in range(bisect.bisect_right(self.edges, start) - 1, len(self.paths)):
            place, end = self.edges[number : number + 2]
            if max(start, place) >= stop:
                return
            yield self.paths[number], place, max(start - place, 0), min(stop, end) - place

    def no_records_error(self) -> InputError:
        """Returns the error to raise when not one record of the files could be read."""
        return InputError(
            f"{self.flag}: the files hold no intact record. Check that they are TFRecord files, "
            "and copy or create them again."
        )

    def _sample(self) -> bytes:
        """Checks the first record of up to 8 files against the schema, and returns the first.

        The result is serialized, and empty if no record was intact. It also sets `record_bytes`,
        the estimated mean size of a record, and `has_compressed_files`.
        """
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
