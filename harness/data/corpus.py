"""A set of record files, cut into blocks from their sizes and a look at a few of them."""

import hashlib
import itertools
import os
from collections.abc import Iterator

import numpy as np

from harness.data import shuffle
from harness.data.damage import DamageBudget
from harness.data.discovery import FilePatterns
from harness.data.schema import Schema
from harness.data.tfrecord import FRAMING_BYTES, Damage, RecordFile
from harness.errors import InputError

# These shape the order of the data, which saved positions refer to. Never change them.
BLOCKS_PER_WINDOW = 256
_MIN_BLOCK_BYTES = 1 << 16
_RECORDS_PER_BLOCK = 64
_MIN_COMPRESSED_FILES = 8
_COMPRESSED_WINDOW_BYTES = 64 << 20
_SAMPLED_FILES = 8
_SAMPLED_RECORDS = 4
_SAMPLED_BYTES = 1 << 22


class Corpus:
    """Creating one checks a sample of the records, and reads nothing else."""

    def __init__(self, patterns: FilePatterns, schema: Schema, budget: DamageBudget) -> None:
        self.flag, self.schema, self.budget = patterns.flag, schema, budget
        try:
            listed = [(path, os.path.getsize(path)) for path in patterns.expand()]
            listed = [(path, size) for path, size in listed if size]
            if not listed:
                raise InputError(f"{self.flag}: the files are empty. Make the records again.")
            self.paths = [path for path, _ in listed]
            sizes = np.array([size for _, size in listed], np.int64)
            record_bytes, compressed, first_record = self._sample()
        except OSError as error:
            raise InputError(
                f"{self.flag}: cannot read {error.filename}: {error.strerror}. Check that file."
            ) from None

        if compressed:  # They can be read only from the start, so a block is a whole file.
            self._block_bytes = int(sizes.max())
            fitting = _COMPRESSED_WINDOW_BYTES // int(sizes.mean())
            per_window = min(max(fitting, _MIN_COMPRESSED_FILES), BLOCKS_PER_WINDOW)
        else:
            wanted = 1 << (record_bytes * _RECORDS_PER_BLOCK).bit_length()
            self._block_bytes, per_window = max(_MIN_BLOCK_BYTES, wanted), BLOCKS_PER_WINDOW
        self._first_block = np.concatenate([[0], np.cumsum(-(-sizes // self._block_bytes))])
        self._blocks = int(self._first_block[-1])
        self.windows = -(-self._blocks // per_window)

        # Directories are left out, so that data can move and hosts can mount it anywhere.
        names = [(os.path.basename(path), size) for path, size in listed]
        identity = ascii((names, self._block_bytes)).encode() + first_record
        self.fingerprint = hashlib.sha256(identity).hexdigest()[:16]

    def blocks_of(self, seed: int, epoch: int, window: int) -> Iterator[tuple[int, int, int]]:
        """Yields (file number, start, stop). An epoch's windows hold every block once."""
        bounds = (self._blocks * edge // self.windows for edge in (window, window + 1))
        key = int(shuffle.hash_of(seed, epoch)[0])
        blocks = np.sort(shuffle.permutation_slice(self._blocks, key, *bounds))
        numbers = np.searchsorted(self._first_block, blocks, side="right") - 1
        starts = (blocks - self._first_block[numbers]) * self._block_bytes
        for number, start in zip(numbers.tolist(), starts.tolist(), strict=True):
            yield number, start, start + self._block_bytes

    def records_in(
        self, file: RecordFile, start: int = 0, stop: int | None = None
    ) -> Iterator[tuple[int, int]]:
        """Yields (offset, length) of the usable records of a block."""
        if file.compression:
            if start:
                return
            stop = None
        for offset, length in file.walk(self.budget, start, stop):
            # Ranks must agree on which records exist, so skipping means that each checks all.
            if not self.budget.allowed or file.read(offset, length, self.budget) is not None:
                yield offset, length

    def read(self, file: RecordFile, offset: int, length: int) -> bytes:
        payload = file.read(offset, length, self.budget)
        if payload is None:
            raise InputError(f"{file.path} changed while it was being read. Run again.")
        self.schema.check(payload, file.path, offset)
        return payload

    def _sample(self) -> tuple[int, bool, bytes]:
        """The mean record size, whether any sampled file is compressed, and the first record."""
        payloads, compressed = [], False
        for path in self.paths[:: -(-len(self.paths) // _SAMPLED_FILES)]:
            with RecordFile(path, _SAMPLED_BYTES) as file:
                compressed |= file.compression is not None
                walk = file.walk(self._sampled_damage, stop=_SAMPLED_BYTES)
                for offset, length in itertools.islice(walk, _SAMPLED_RECORDS):
                    if (payload := file.read(offset, length, self._sampled_damage)) is not None:
                        self.schema.check(payload, path, offset)
                        payloads.append(payload)
        mean = sum(map(len, payloads)) // max(1, len(payloads)) + FRAMING_BYTES
        return mean, compressed, b"".join(payloads[:1])

    def _sampled_damage(self, damage: Damage) -> None:
        # A cut may be the sample's own. If it is real, reading the file will report it.
        if "truncated" not in damage.cause:
            self.budget(damage)
