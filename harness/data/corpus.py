"""`Corpus`: the record files of one input, known by their sizes and a look at a few of them."""

import bisect
import hashlib
import itertools
import os
from collections.abc import Iterator

from harness.data import discovery, records
from harness.data.corruption import CorruptRecordLimit
from harness.data.discovery import FilePatterns
from harness.data.formats import tfrecord
from harness.data.schema import Schema
from harness.errors import InputError
from harness.storage import placeholders

SAMPLED_FILES = 8
# Every rank reads the sample, so it takes no more records once it has this much.
_SAMPLED_BYTES = 128 << 10


class Corpus:
    """The record files of one input, as one line of bytes with the files end to end.

    Creating one checks a sample of the records, and reads nothing else.
    """

    def __init__(
        self, patterns: FilePatterns, schema: Schema, corrupt_limit: CorruptRecordLimit
    ) -> None:
        self.flag, self.schema, self.corrupt_limit = patterns.flag, schema, corrupt_limit
        self._is_compressed: dict[str, bool] = {}
        try:
            listed = [(path, placeholders.size_of(path)) for path in patterns.expand()]
            if not any(size for _, size in listed):
                raise InputError(f"{self.flag}: the files are empty. Make the records again.")
            discovery.warn_of_gaps(self.flag, dict(listed))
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
            self._is_compressed[path] = bool(tfrecord.compression_of(records.head_of(path)))
        return self._is_compressed[path]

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
            head = records.head_of(path)
            self._is_compressed[path] = bool(tfrecord.compression_of(head))
            lengths.append(tfrecord.length_in(head) or 0)
            if sum(map(len, payloads)) < _SAMPLED_BYTES:
                for offset, payload in records.sample(path, 1, self.corrupt_limit):
                    self.schema.check(payload, path, offset)
                    payloads.append(payload)
        self.record_bytes = sum(lengths) // len(lengths) + tfrecord.FRAMING_BYTES
        self.has_compressed_files = any(self._is_compressed.values())
        return b"".join(payloads[:1])
