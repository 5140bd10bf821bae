"""Corpora of numbered records."""

import itertools

from harness.data.corpus import Corpus
from harness.data.corruption import CorruptRecordLimit
from harness.data.discovery import FilePatterns
from harness.data.formats import example
from harness.data.formats.tfrecord import frame
from harness.data.schema import Schema


def corpus_of(directory, sizes, padding=0, pack=bytes, allowed=0):
    """Records numbered from 0, in order, over shards of these sizes."""
    directory.mkdir(exist_ok=True)
    numbers = itertools.count()
    for shard, size in enumerate(sizes):
        features = ({"n": [n], "pad": [1] * padding} for n in itertools.islice(numbers, size))
        content = b"".join(frame(example.encode(integers, {})) for integers in features)
        (directory / f"part-{shard:04}").write_bytes(pack(content))
    return Corpus(FilePatterns("--data", str(directory)), Schema(()), CorruptRecordLimit(allowed))


def numbers_in(batch):
    return [example.decode(record.payload)["n"][1][0] for record in batch.records]
