"""Decompresses a small set of record files into TMPDIR, so that they can be read in any order.

A compressed file can be read only from its start. With many such files, shuffling whole files and
assigning them to ranks is good enough. With only a few, the records could be neither shuffled well
nor split evenly.
"""

import contextlib
import itertools
import logging
import os
import tempfile
import weakref
from typing import IO

from harness.data.corpus import SMALL_CORPUS_BYTES, Corpus
from harness.data.formats import compression, tfrecord
from harness.errors import explaining_tmpdir
from harness.storage import placeholders
from harness.storage.shared_files import Section, SharedFile

log = logging.getLogger(__name__)

# Saved data positions depend on which corpora are inflated, so these must never change.
_FEW_FILES, _SOME_FILES, _SOME_FILES_BYTES = 8, 64, 2 << 30

_copies: "weakref.WeakKeyDictionary[Corpus, Corpus]" = weakref.WeakKeyDictionary()


def is_worthwhile(corpus: Corpus) -> bool:
    """Returns whether a corpus should be decompressed into TMPDIR before it is shuffled.

    It should if it has compressed files, and either is small or has too few files to be shuffled
    well as whole files.
    """
    count, size = len(corpus.paths), corpus.edges[-1]
    if count <= _FEW_FILES or (count <= _SOME_FILES and size <= _SOME_FILES_BYTES):
        return any(map(corpus.is_compressed, corpus.paths))
    return size <= SMALL_CORPUS_BYTES and corpus.has_compressed_files


def copy_of(corpus: Corpus) -> Corpus:
    """Returns a corpus with the same records, whose compressed files are decompressed in TMPDIR.

    The copy is made once, and lasts as long as `corpus` does.
    """
    if corpus not in _copies:
        _copies[corpus] = _InflatedCorpus(corpus)
    return _copies[corpus]


class _InflatedCorpus(Corpus):
    """A corpus whose compressed files are read from one decompressed temporary file.

    The files keep their original paths, so that messages name the user's files.
    """

    def __init__(self, stored: Corpus) -> None:
        vars(self).update(vars(stored))
        packed = [path for path in dict.fromkeys(self.paths) if stored.is_compressed(path)]
        if (size := sum(self.listed[path] for path in packed)) > SMALL_CORPUS_BYTES:
            log.info(
                "%s: decompressing %d file(s) of %.0f MB into %s, so that they can be shuffled.",
                *(self.flag, len(packed), size / 1e6, tempfile.gettempdir()),
            )
        # Where each file's content lies in the copy, and its size.
        self._places: dict[str, tuple[int, int]] = {}
        self.broken_streams = {}
        with explaining_tmpdir():
            # It has no name, so nothing is left behind however the job ends.
            copy = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            for path in packed:
                self._append(path, copy)
            self._copy = SharedFile(os.dup(copy.fileno()))
        finally:
            with contextlib.suppress(OSError):  # A full TMPDIR is being reported already.
                copy.close()
        sizes = self.listed | {path: size for path, (_, size) in self._places.items()}
        self.sizes = tuple(sizes[path] for path in self.paths)
        self.edges = [0, *itertools.accumulate(self.sizes)]
        lengths = list(map(self._first_length, self.sampled_paths))
        self.record_bytes = sum(lengths) // len(lengths) + tfrecord.FRAMING_BYTES
        self.has_compressed_files = False

    def is_compressed(self, path: str) -> bool:
        return False

    def section(self, path: str) -> Section | None:
        place = self._places.get(path)
        return Section(self._copy, *place) if place else super().section(path)

    def _append(self, path: str, copy: IO[bytes]) -> None:
        start = copy.tell()
        with placeholders.open_binary(path) as source:
            kind = compression.detect(source.peek(tfrecord.HEADER_BYTES))
            if not compression.inflate(source, copy):
                self.broken_streams[path] = kind
        self._places[path] = start, copy.tell() - start
        # No reader visits an empty file, so report the damage here.
        if path in self.broken_streams and copy.tell() == start:
            self.corrupt_limit(tfrecord.CorruptRecord(path, 0, tfrecord.broken_stream(kind)))

    def _first_length(self, path: str) -> int:
        with self.open(path, range(0), placeholders.SMALL_READ_BYTES) as file:
            return tfrecord.length_in(file.read(tfrecord.HEADER_BYTES)) or 0
