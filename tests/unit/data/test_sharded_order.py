"""The order in which each rank reads only its own share."""

import collections
import functools
import gzip
import itertools
import random
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.data import file_source, inflated
from harness.data.file_source import FileSource
from harness.data.formats import example
from harness.data.formats.tfrecord import frame
from harness.data.order import census, layouts, pieces, sharded
from harness.data.order.sharded import ShardedOrder
from harness.data.order.shared import SharedOrder
from harness.errors import InputError
from tests.support.corpora import corpus_of, corpus_with, take
from tests.support.jobs import flip_byte

SIZES = [700, 3, *[10] * 30, 497]
COUNT = sum(SIZES)


def leave_compressed(patch):
    """Has a small corpus read as one of many large compressed files is."""
    patch.setattr(inflated, "is_worthwhile", lambda corpus: False)


@pytest.fixture(
    scope="module",
    params=[
        (SIZES, [bytes]),
        (SIZES, [gzip.compress, zlib.compress]),
        ([COUNT], [gzip.compress]),
        (SIZES, [bytes, gzip.compress, *[bytes] * 99]),
    ],
    ids=["plain", "compressed", "one compressed file", "a compressed file that no sample meets"],
)
def corpus(request, tmp_path_factory):
    rng, (sizes, packs) = random.Random(0), request.param
    files = [[rng.randint(0, 600) for _ in range(size)] for size in sizes]
    return corpus_with(tmp_path_factory.mktemp("corpus"), files, packs)


@pytest.fixture(params=["as a small corpus", "as a large corpus"])
def small_blocks(request, monkeypatch):
    """So that a small corpus has several windows, and a compressed file several groups."""
    monkeypatch.setattr(layouts, "BLOCKS_PER_WINDOW", 7)
    monkeypatch.setattr(layouts, "_BLOCKS_OF_ALL_WINDOWS", 14)
    monkeypatch.setattr(layouts, "_GROUP_BYTES", 40_000)
    if request.param == "as a large corpus":
        leave_compressed(monkeypatch)
        monkeypatch.setattr(census, "_MAX_COUNTED_RECORDS", 10)
        monkeypatch.setattr(pieces, "_MAX_COMMON_BYTES", 0)
        monkeypatch.setattr(sharded, "_MIN_BYTES_FOR_THREADS", 0)


def by_epoch(monkeypatch):
    """The numbers that batches hold from now on, by the epoch that each is of."""
    drawn, epochs = collections.defaultdict(list), {}
    read, take_records = sharded._PieceReader.next, sharded._Stream.take

    def noting_epoch(reader):
        if record := read(reader):
            epochs[id(record)] = reader.piece.epoch
        return record

    def noting_batch(stream, count):
        for record in (records := take_records(stream, count)):
            drawn[epochs[id(record)]].append(example.decode(record.payload)["n"][1][0])
        return records

    monkeypatch.setattr(sharded._PieceReader, "next", noting_epoch)
    monkeypatch.setattr(sharded._Stream, "take", noting_batch)
    return drawn


def test_one_rank_gets_every_record_once_an_epoch_in_a_new_order(corpus, small_blocks):
    ((seen,), _) = take(corpus, 1, 100, 2 * COUNT // 100)
    assert sorted(seen[:COUNT]) == sorted(seen[COUNT:]) == list(range(COUNT))
    assert sum(a == b for a, b in zip(seen[:COUNT], seen[COUNT:], strict=True)) < 30
    assert take(corpus, 1, 100, 1, seed=2)[0] != [seen[:100]]


@settings(max_examples=5)
@given(st.integers(1, 4), st.integers(1, 60), st.integers(1, 40))
def test_resuming_gives_the_very_batches(corpus, small_blocks, ranks, batch, steps):
    head, cursors = take(corpus, ranks, batch, steps)
    tail, after = take(corpus, ranks, batch, 15, cursors)
    straight, end = take(corpus, ranks, batch, steps + 15)
    assert [a + b for a, b in zip(head, tail, strict=True)] == straight
    assert [sorted(x.window) for x in after] == [sorted(x.window) for x in end]


@settings(max_examples=5)
@given(st.lists(st.tuples(st.integers(1, 7), st.integers(1, 45)), min_size=1, max_size=4))
def test_no_epoch_loses_or_repeats_a_record_as_the_ranks_change(corpus, small_blocks, starts):
    with pytest.MonkeyPatch.context() as patch:
        drawn, cursors = by_epoch(patch), ()
        for ranks, steps in starts:
            cursors = take(corpus, ranks, 9, steps, cursors)[1]
        begun = max(drawn)
        take(corpus, 2, 500, 2 * (begun + 2), cursors)
    for epoch in range(begun + 1):
        assert sorted(drawn[epoch]) == list(range(COUNT)), epoch


def test_a_record_comes_at_another_time_in_each_epoch(tmp_path):
    ((seen,), _) = take(corpus_of(tmp_path, [8000], padding=900), 1, 1000, 16)
    times = np.argsort(np.reshape(seen, (2, -1)))
    assert abs(np.corrcoef(times)[0, 1]) < 0.3


@pytest.mark.parametrize(
    ("sizes", "pack"),
    [
        ([20000], bytes),
        ([2000] * 10, bytes),
        ([2000] * 10, gzip.compress),
        ([20000], gzip.compress),
    ],
    ids=["one file", "a file a class", "compressed", "one compressed file"],
)
@pytest.mark.parametrize("ranks", [1, 4])
def test_records_sorted_by_class_come_out_mixed(tmp_path, sizes, pack, ranks):
    corpus = corpus_of(tmp_path, sizes, padding=900, pack=pack)
    seen, _ = take(corpus, ranks, 1000 // ranks, 12)
    for start in (0, 11 * 1000 // ranks):
        classes = [number // 2000 for own in seen for number in own[start:][: 1000 // ranks]]
        assert all(50 < classes.count(label) < 160 for label in range(10))


def test_the_order_that_saved_cursors_refer_to_never_changes(tmp_path, monkeypatch):
    def first_numbers(corpus):
        return take(corpus, 2, 2, 2, seed=9)[0]

    corpus = corpus_of(tmp_path / "plain", [4000, 3, 997], padding=900)
    assert corpus.fingerprint == "9cfc574d45e69065"
    assert first_numbers(corpus) == [[4051, 4239, 831, 4730], [338, 4798, 3518, 234]]
    monkeypatch.setattr(census, "_MAX_COUNTED_RECORDS", 10)
    assert first_numbers(corpus) == [[2600, 4816, 1380, 125], [3643, 2330, 3042, 4378]]
    leave_compressed(monkeypatch)
    stored = functools.partial(gzip.compress, compresslevel=0)  # The same with any zlib.
    assert first_numbers(corpus_of(tmp_path / "gzip", [40] * 4 + [9], 900, stored)) == [
        [85, 5, 163, 34],
        [125, 45, 74, 124],
    ]


@pytest.mark.parametrize("is_inflated", [True, False])
def test_a_compressed_file_that_is_cut_short_is_one_damaged_place(
    tmp_path, monkeypatch, is_inflated
):
    if not is_inflated:
        leave_compressed(monkeypatch)
    corpus_with(tmp_path, [[500] * 100] * 2, [gzip.compress])
    path = tmp_path / "part-0001"
    path.write_bytes(path.read_bytes()[:-5000])
    with pytest.raises(InputError, match=r"part-0001.*offset \d+.*GZIP.*truncated"):
        take(corpus_of(tmp_path, []), 1, 200, 1)
    ((seen,), _) = take(corpus_of(tmp_path, [], allowed=1), 1, 190, 1)
    assert sorted(seen) == list(range(190))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("place", [3, 40], ids=["header", "payload"])
def test_damage_stops_every_restart_until_it_may_be_skipped(tmp_path, pack, place):
    corpus_of(tmp_path, [100], padding=50)
    path, size = tmp_path / "part-0000", len(frame(example.encode({"n": [1], "pad": [1] * 50}, {})))
    flip_byte(path, 60 * size + place)
    path.write_bytes(pack(path.read_bytes()))
    seen, cursors = [], ()
    for _ in range(100):
        try:
            (more,), cursors = take(corpus_of(tmp_path, []), 1, 1, 1, cursors)
        except InputError as error:
            assert f"offset {60 * size}" in str(error)
            break
        seen += more
    else:
        pytest.fail("the damage was passed over")
    (rest,), _ = take(corpus_of(tmp_path, [], allowed=1), 1, 99 - len(seen), 1, cursors)
    assert sorted(seen + rest) == [number for number in range(100) if number != 60]


def test_more_ranks_than_records_and_no_records_at_all(tmp_path):
    seen, _ = take(corpus_of(tmp_path, [3]), 8, 2, 3)
    assert collections.Counter(itertools.chain(*seen)) == {0: 16, 1: 16, 2: 16}
    (tmp_path / "part-0000").write_text("no records here, only words")
    with pytest.raises(InputError, match="no intact record"):
        take(corpus_of(tmp_path, [], allowed=9), 2, 2, 1)


def test_a_run_keeps_the_order_that_it_began_in(tmp_path, monkeypatch):
    corpus = corpus_of(tmp_path, [50])
    assert isinstance(FileSource(corpus).order, SharedOrder)
    old = {FileSource(corpus).fingerprint: [1, 0, 0, 5]}
    new = {corpus.fingerprint: take(corpus, 1, 5, 1)[1]}
    assert isinstance(FileSource(corpus).in_order(None, new).order, ShardedOrder)
    monkeypatch.setattr(file_source, "SMALL_CORPUS_BYTES", 0)
    cases = [
        (None, {}),
        (None, old),
        (None, {"others": [1, 0, 0, 5]}),
        ("shared", new),
        ("sharded", old),
    ]
    kinds = [type(FileSource(corpus).in_order(*case).order) for case in cases]
    assert kinds == [ShardedOrder, SharedOrder, ShardedOrder, SharedOrder, ShardedOrder]
