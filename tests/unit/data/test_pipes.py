"""The framings, and `PipeModeDataset` on real FIFOs."""

import contextlib
import io
import json
import os
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

import harness
from harness.compat import tf
from harness.data.formats import framing, tfrecord
from tests.support.fifos import Feeder, recordio

RECORDIO_ABC = bytes.fromhex("0a23d7ce 03000000 61626300")
TFRECORD_ABC = bytes.fromhex("0300000000000000 b099490e 616263 6e57f121")
TFRECORD_EMPTY = bytes(8) + bytes.fromhex("29039807 d8ea82a2")


FRAME = {"RecordIO": recordio, "TFRecord": tfrecord.frame, "TextLine": lambda x: x + b"\n"}


def payloads(content, kind, **options):
    return [frame.payload for frame in framing.frames(io.BytesIO(content), kind, **options)]


def dataset(root, kind, **options):
    config = {"train": {"TrainingInputMode": "Pipe"}, "files": {"TrainingInputMode": "File"}}
    (root / "inputdataconfig.json").write_text(json.dumps(config))
    channel = options.pop("channel", "train")
    return harness.PipeModeDataset(channel, kind, root / "state", root, root, **options)


@pytest.mark.parametrize(
    ("kind", "content", "wanted"),
    [
        ("RecordIO", RECORDIO_ABC * 2, [b"abc"] * 2),
        ("RecordIO", recordio(b"a", 1) + recordio(b"b", 2) + recordio(b"\0", 3), [b"ab\0"]),
        ("TFRecord", TFRECORD_ABC + TFRECORD_EMPTY, [b"abc", b""]),
        ("TextLine", b"a\n\nb", [b"a", b"", b"b"]),
    ],
)
def test_each_iteration_reads_the_next_fifo(tmp_path, kind, content, wanted):
    with Feeder(tmp_path, "train", [content, content, b""]):
        records = dataset(tmp_path, kind)
        assert [x.numpy() for x in records.repeat(2)] == wanted * 2
        assert not list(dataset(tmp_path, kind))


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        ([], "channel train.*0.3 s.*train_0.*not appear"),
        ([TFRECORD_ABC], "train_1.*not appear.*used up"),
        ([TFRECORD_ABC * 2 + TFRECORD_ABC[:-1]], "train_0.*offset 38.*truncated"),
    ],
)
def test_a_missing_exhausted_or_cut_pipe_is_an_error(tmp_path, passes, message):
    with Feeder(tmp_path, "train", passes), pytest.raises(tf.errors.OpError, match=message):
        list(dataset(tmp_path, "TFRecord", timeout_secs=0.3).repeat())


def test_a_silent_pipe_is_an_error(tmp_path):
    os.mkfifo(tmp_path / "train_0")
    with pytest.raises(tf.errors.OpError, match="train_0 sent nothing"):
        list(dataset(tmp_path, "TFRecord", timeout_secs=0.3))


def test_bad_arguments(tmp_path):
    for kind, options, message in (
        ("TFRecord", {"channel": "test"}, "no channel 'test'"),
        ("TFRecord", {"channel": "files"}, "not in Pipe mode"),
        ("Parquet", {}, "record_format.*'Parquet'"),
        (
            "RecordIO",
            {"max_corrupted_records_to_skip": 1},
            "RecordIO.*max_corrupted_records_to_skip",
        ),
    ):
        with pytest.raises(harness.InputError, match=message):
            dataset(tmp_path, kind, **options)


def test_damaged_records_are_skipped_up_to_a_number_in_a_row():
    damaged = TFRECORD_ABC.replace(b"abc", b"abd")
    assert payloads((damaged + TFRECORD_ABC) * 2, "TFRecord", may_skip=1) == [b"abc"] * 2
    with pytest.raises(framing.FramingError, match=r"offset 19:.*checksum"):
        payloads(damaged * 2, "TFRecord", may_skip=1)


@given(st.sampled_from(["RecordIO", "TFRecord"]), st.lists(st.binary(), min_size=1), st.data())
def test_a_cut_is_noticed_unless_it_falls_between_records(kind, records, data):
    framed = list(map(FRAME[kind], records))
    assert payloads(b"".join(framed), kind) == records
    cut = data.draw(st.integers(1, len(framed[-1]) - 1))
    with pytest.raises(framing.FramingError, match="truncated"):
        payloads(b"".join(framed)[:-cut], kind)


@given(
    st.sampled_from(framing.FORMATS),
    st.lists(st.binary(max_size=99), min_size=1),
    st.lists(st.tuples(st.integers(0, 9999), st.binary(max_size=8)), max_size=4),
)
def test_any_damage_gives_records_within_the_limit_or_our_error(kind, records, changes):
    content = bytearray(b"".join(map(FRAME[kind], records)))
    for place, noise in changes:
        content[place % len(content) : place % len(content) + len(noise)] = noise
    tracemalloc.start()
    with contextlib.suppress(framing.FramingError):
        assert all(len(x) <= 64 for x in payloads(bytes(content), kind, limit=64))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20
