"""The shared order of training records, and that of evaluation."""

import contextlib
import gzip
import itertools
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.data import shuffle
from harness.data.balancing import BalancedSource
from harness.data.file_source import FileSource
from harness.data.order.shared import SharedOrder
from harness.data.streams import Position, Share
from tests.support.corpora import corpus_of, numbers_in

ALONE = Share(0, 1)


def take(corpus, position, batch_size, steps, ranks=1):
    """The records of all ranks over some steps, and the position after them."""
    seen = []
    with contextlib.ExitStack() as stack:
        streams = [
            SharedOrder(corpus).training_batches(position, batch_size, Share(r, ranks))
            for r in range(ranks)
        ]
        for stream in streams:
            stack.callback(stream.close)
        for batches in itertools.islice(zip(*streams, strict=True), steps):
            (position,) = {batch.position for batch in batches}
            seen += [number for batch in batches for number in numbers_in(batch)]
    return seen, position


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    corpus = corpus_of(tmp_path_factory.mktemp("large"), [4000, 3, *[10] * 600, 997], padding=200)
    assert SharedOrder(corpus).windows == 3
    return corpus


@given(st.integers(1, 3000), st.integers(0, 2**64 - 1), st.data())
def test_slices_make_a_permutation(size, key, data):
    cut = data.draw(st.integers(0, size))
    parts = [shuffle.permutation_slice(size, key, *bounds) for bounds in ((0, cut), (cut, size))]
    assert sorted([*parts[0], *parts[1]]) == list(range(size))


def test_each_epoch_holds_every_record_once_in_a_new_order(large):
    seen, _ = take(large, Position(1), 100, 220)
    first, second = seen[:11000], seen[11000:]
    assert sorted(first) == sorted(second) == list(range(11000))
    assert sum(a == b for a, b in zip(first, second, strict=True)) < 20
    assert take(large, Position(2), 100, 1)[0] != first[:100]


@settings(max_examples=8)
@given(st.integers(1, 4), st.integers(1, 4), st.integers(1, 40))
def test_resuming_on_any_number_of_ranks_continues_the_stream(large, before, after, steps):
    head, position = take(large, Position(5), 360 // before, steps, before)
    tail, _ = take(large, position, 360 // after, 3, after)
    assert head + tail == take(large, Position(5), 360, steps + 3)[0]


def test_one_small_file_is_shared_by_record(tmp_path):
    seen, _ = take(corpus_of(tmp_path, [6]), Position(0), 1, 3, ranks=8)
    assert [sorted(seen[start : start + 6]) for start in range(0, 24, 6)] == [list(range(6))] * 4


@pytest.mark.parametrize(
    ("sizes", "pack"),
    [([20000], bytes), ([2000] * 10, bytes), ([2000] * 10, gzip.compress)],
    ids=["one file", "a file a class", "compressed"],
)
def test_records_sorted_by_class_come_out_mixed(tmp_path, sizes, pack):
    corpus = corpus_of(tmp_path, sizes, padding=900, pack=pack)
    classes = [number // 2000 for number in take(corpus, Position(3), 1000, 1)[0]]
    assert all(50 < classes.count(label) < 160 for label in range(10))
    assert sum(a == b for a, b in itertools.pairwise(classes)) < 150


def test_plain_and_compressed_files_mix(tmp_path):
    corpus_of(tmp_path, [100] * 20, padding=2000)
    odd_one = tmp_path / "part-0001"
    odd_one.write_bytes(gzip.compress(odd_one.read_bytes(), compresslevel=0))
    corpus = corpus_of(tmp_path, [])
    assert sorted(take(corpus, Position(0), 2000, 1)[0]) == list(range(2000))


def test_memory_does_not_follow_the_size_of_the_corpus(tmp_path):
    def peak(shards):
        directory = tmp_path / str(shards)
        corpus_of(directory, [1000], padding=500)
        for number in range(1, shards):
            (directory / f"link-{number}").hardlink_to(directory / "part-0000")
        tracemalloc.start()
        take(corpus_of(directory, []), Position(0), 8, 2)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(3000) < 1.5 * peak(300)


@given(st.integers(1, 5), st.integers(1, 9), st.integers(0, 12))
def test_evaluation_has_the_same_batches_on_any_number_of_ranks(tmp_path, ranks, size, limit):
    corpus = corpus_of(tmp_path, [9, 0, 1, 13])
    shares = [
        FileSource(corpus).evaluation_batches(size, limit, Share(r, ranks)) for r in range(ranks)
    ]
    expected = [list(range(start, min(start + size, 23))) for start in range(0, 23, size)]
    assert sorted(map(numbers_in, itertools.chain(*shares))) == expected[: limit or None]


def test_the_order_that_saved_positions_refer_to_never_changes(large):
    assert SharedOrder(large).fingerprint == "21ac57c60f18dd83"
    assert take(large, Position(9, epoch=2, window=1, record=50), 6, 1)[0] == [
        6210,
        10496,
        2567,
        5650,
        6799,
        7954,
    ]


@pytest.mark.parametrize("ranks", [1, 2, 3, 12])
def test_balancing_evens_out_each_global_batch_and_keeps_its_records(tmp_path, ranks):
    plain = FileSource(corpus_of(tmp_path, [150, 51]))

    def steps(source, position, count):
        streams = [source.training_batches(position, 6, Share(r, ranks)) for r in range(ranks)]
        return list(itertools.islice(zip(*streams, strict=True), count))

    def busiest(run):
        return sum(max(sum(numbers_in(batch)) for batch in step) for step in run)

    before, after = (steps(s, Position(1), 40) for s in (plain, BalancedSource(plain, "n")))
    for old, new in zip(before, after, strict=True):
        assert {batch.position for batch in new} == {old[0].position}
        assert {len(batch.records) for batch in new} == {6}
        assert sorted(n for b in new for n in numbers_in(b)) == sorted(
            n for b in old for n in numbers_in(b)
        )
    assert steps(BalancedSource(plain, "n"), after[16][0].position, 23) == after[17:]
    even = sum(sum(numbers_in(batch)) for step in before for batch in step) / ranks
    assert busiest(after) - even <= (busiest(before) - even) / (4 if ranks <= 8 else 2)
