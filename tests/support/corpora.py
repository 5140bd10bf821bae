"""Corpora of numbered records."""

import contextlib
import itertools
import json
import random

from harness.data.corpus import Corpus
from harness.data.corruption import CorruptRecordLimit
from harness.data.discovery import FilePatterns
from harness.data.formats import example
from harness.data.formats.tfrecord import frame
from harness.data.order.pieces import Cursor
from harness.data.order.sharded import ShardedOrder
from harness.data.schema import Schema
from harness.data.streams import Position, Share


def corpus_of(directory, sizes, padding=0, pack=bytes, allowed=0):
    """Records numbered from 0, in order, over shards of these sizes."""
    directory.mkdir(exist_ok=True)
    numbers = itertools.count()
    for shard, size in enumerate(sizes):
        features = ({"n": [n], "pad": [1] * padding} for n in itertools.islice(numbers, size))
        content = b"".join(frame(example.encode(integers, {})) for integers in features)
        (directory / f"part-{shard:04}").write_bytes(pack(content))
    return Corpus(FilePatterns("--data", str(directory)), Schema(()), CorruptRecordLimit(allowed))


def corpus_with(directory, files, packs=(bytes,)):
    """Numbered records that compress little. `files` gives each record's padding in each file."""
    directory.mkdir(exist_ok=True)
    rng, numbers = random.Random(0), itertools.count()
    for shard, (paddings, pack) in enumerate(zip(files, itertools.cycle(packs))):
        records = (
            example.encode({"n": [next(numbers)]}, {}, {"pad": rng.randbytes(size)})
            for size in paddings
        )
        (directory / f"part-{shard:04}").write_bytes(pack(b"".join(map(frame, records))))
    return corpus_of(directory, [])


def take(corpus, ranks, batch, steps, saved=(), seed=1):
    """Each rank's numbers in the sharded order, and the cursors as a checkpoint gives them back."""
    seen, cursors = [], []
    for rank in range(ranks):
        stream = ShardedOrder(corpus, saved).training_batches(
            Position(seed), batch, Share(rank, ranks)
        )
        with contextlib.closing(stream):
            batches = list(itertools.islice(stream, steps))
        seen.append([number for found in batches for number in numbers_in(found)])
        cursors.append(Cursor.from_json(json.loads(json.dumps(batches[-1].cursor))))
    return seen, cursors


def numbers_in(batch):
    return [example.decode(record.payload)["n"][1][0] for record in batch.records]
