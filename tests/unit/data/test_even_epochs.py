"""What training sees of a corpus, judged only by counting the records in its batches."""

import collections
import functools
import gzip
import itertools
import random
import zlib

import pytest

from harness.data.file_source import FileSource
from harness.data.order import census
from harness.data.streams import Position, Share
from tests.support.corpora import corpus_with, numbers_in, take

GZIP = functools.partial(gzip.compress, compresslevel=1)


def random_files(rng, count, most):
    """Files of small records, of large ones, of both in turn, and of any size."""
    kinds = [
        lambda size: [10] * size,
        lambda size: [2000] * size,
        lambda size: [2000] * (size // 2) + [10] * (size - size // 2),
        lambda size: [rng.randrange(2000) for _ in range(size)],
    ]
    return [rng.choice(kinds)(rng.randint(1, most)) for _ in range(count)]


def missed(corpus, count, ranks):
    """The part of an epoch's worth of records that are repeats, and so took another's place."""
    seen = list(itertools.chain(*take(corpus, ranks, count // ranks, 1)[0]))
    return 1 - len(set(seen)) / len(seen)


@pytest.mark.parametrize("seed", range(24))
def test_every_record_comes_once_an_epoch_through_any_stops_and_ranks(tmp_path, seed):
    rng = random.Random(seed)
    count = rng.choice([1, 2, 3, 5, 9, 40, 70])
    files = random_files(rng, count, 3000 // count)
    packs = rng.choice([[bytes], [GZIP], [GZIP, bytes, zlib.compress]])
    corpus, size = corpus_with(tmp_path, files, packs), sum(map(len, files))
    seen, cursors, ranks = collections.Counter(), (), rng.randint(1, 8)
    for _ in range(rng.randint(0, 3)):
        batch = rng.randint(1, 16)
        if steps := rng.randint(0, (size - seen.total()) // ranks // batch // 2):
            numbers, cursors = take(corpus, ranks, batch, steps, cursors, seed)
            seen.update(itertools.chain(*numbers))
        ranks = rng.choice([ranks, rng.randint(1, 8)])
    # The epoch ends within one record on all ranks.
    if rest := (size - seen.total()) // ranks:
        numbers, cursors = take(corpus, ranks, rest, 1, cursors, seed)
        seen.update(itertools.chain(*numbers))
    assert max(seen.values()) == 1
    seen.update(itertools.chain(*take(corpus, ranks, 1, 1, cursors, seed)[0]))
    assert sorted(seen) == list(range(size))


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_ranks_share_two_sizes_of_record_evenly_without_counting_them(tmp_path, monkeypatch, ranks):
    monkeypatch.setattr(census, "_MAX_COUNTED_RECORDS", 10)
    corpus = corpus_with(tmp_path, [[200] * 6000, [2000] * 3000, [2000] * 3000])
    assert missed(corpus, 12000, ranks) < 0.01


@pytest.mark.parametrize("seed", range(4))
def test_ranks_share_many_compressed_files_evenly_without_reading_them_through(tmp_path, seed):
    rng = random.Random(seed)
    kinds = [[600] * 400, [6000] * 40, [3000] * 100]
    files = [rng.choice(kinds) for _ in range(rng.randint(65, 80))]
    corpus = corpus_with(tmp_path, files, [GZIP])
    ranks = rng.randint(2, 8)
    assert missed(corpus, sum(map(len, files)), ranks) < 0.015


@pytest.mark.parametrize(
    ("files", "pack", "ranks"),
    [
        ([[400] * 25000], bytes, 1),
        ([[400] * 25000], bytes, 4),
        ([[1500] * 25000], GZIP, 1),
        ([[10] * 25] * 1000, bytes, 1),
        ([[10] * 12500, [1000] * 12500], bytes, 1),
    ],
    ids=["one file", "on 4 ranks", "one compressed file", "a tiny file a class", "two sizes"],
)
def test_sorted_records_show_as_many_classes_as_a_uniform_shuffle(tmp_path, files, pack, ranks):
    source = FileSource(corpus_with(tmp_path, files, [pack]))
    streams = [
        source.training_batches(Position(1), 64 // ranks, Share(r, ranks)) for r in range(ranks)
    ]
    steps = itertools.islice(zip(*streams, strict=True), 40)
    seen = [number for step in steps for batch in step for number in numbers_in(batch)]
    uniform = random.Random(0).sample(range(25000), len(seen))
    for count in (64, 640, len(seen)):
        ours, theirs = ({number // 25 for number in x[:count]} for x in (seen, uniform))
        assert len(ours) > 0.93 * len(theirs)
