"""Framing, compression and the Example message, against TensorFlow's own."""

import gzip
import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import InputError
from harness.compat import tf
from harness.data.formats import compression, example, tfrecord
from harness.data.formats.tfrecord import RecordFile, frame

PAYLOADS = st.lists(st.binary(max_size=40) | st.builds(bytes, st.integers(0, 60)), min_size=1)


def read(path, block=1 << 30):
    """The intact payloads and the distinct damage, from walks over blocks of this size."""
    payloads, damage = [], []
    with RecordFile(str(path)) as file:
        for start in range(0, max(file.size, 1), block):
            for place in file.walk(damage.append, start, start + block):
                payloads.append(file.read(*place, damage.append))
    return [payload for payload in payloads if payload is not None], list(dict.fromkeys(damage))


def offsets(payloads):
    return [0, *itertools.accumulate(len(frame(payload)) for payload in payloads)]


@pytest.mark.parametrize("kind", ["", "GZIP", "ZLIB"])
def test_reads_what_tensorflow_writes(tmp_path, kind):
    payloads = [random.Random(size).randbytes(size) for size in (0, 5, 100000, 31, 0x8B1F)]
    with tf.io.TFRecordWriter(str(tmp_path / "f"), kind) as writer:
        for payload in payloads:
            writer.write(payload)
    assert read(tmp_path / "f") == read(tmp_path / "f", block=20000) == (payloads, [])
    if not kind:
        assert (tmp_path / "f").read_bytes() == b"".join(map(frame, payloads))


def test_a_length_that_looks_like_a_compression_header(tmp_path):
    for length in (0x088B1F, 0x9C78):
        (tmp_path / "f").write_bytes(frame(bytes(length)))
        assert read(tmp_path / "f") == ([bytes(length)], [])


@given(PAYLOADS, st.integers(1, 200))
def test_blocks_of_any_size_hold_each_record_once(tmp_path, payloads, block):
    (tmp_path / "f").write_bytes(b"".join(map(frame, payloads)))
    assert read(tmp_path / "f", block) == (payloads, [])


@given(PAYLOADS, st.integers(1, 200), st.data())
def test_a_changed_byte_costs_one_record_and_is_reported(tmp_path, payloads, block, data):
    content = bytearray(b"".join(map(frame, payloads)))
    place = data.draw(st.integers(0, len(content) - 1))
    content[place] ^= data.draw(st.integers(1, 255))
    (tmp_path / "f").write_bytes(content)
    hit = sum(offset <= place for offset in offsets(payloads)) - 1
    found, damage = read(tmp_path / "f", block)
    assert found == payloads[:hit] + payloads[hit + 1 :]
    assert [item.offset for item in damage] == [offsets(payloads)[hit]]


@given(PAYLOADS, st.integers(1, 200), st.data())
def test_overwriting_any_range_never_loses_records_in_silence(tmp_path, payloads, block, data):
    original = b"".join(map(frame, payloads))
    start = data.draw(st.integers(0, len(original) - 1))
    stop = data.draw(st.integers(start, len(original)))
    (tmp_path / "f").write_bytes(original[:start] + bytes(stop - start) + original[stop:])
    found, damage = read(tmp_path / "f", block)
    assert found == payloads or damage
    bounds = zip(payloads, itertools.pairwise(offsets(payloads)), strict=True)
    assert all(payload in found for payload, (a, b) in bounds if b <= start or a >= stop)


@given(PAYLOADS, st.integers(1, 200), st.data())
def test_truncation_is_reported_where_the_cut_record_starts(tmp_path, payloads, block, data):
    content = b"".join(map(frame, payloads))
    size = data.draw(st.integers(1, len(content)))
    (tmp_path / "f").write_bytes(content[:size])
    whole = sum(offset <= size for offset in offsets(payloads)) - 1
    found, damage = read(tmp_path / "f", block)
    assert found == payloads[:whole]
    assert [item.offset for item in damage] == [o for o in [offsets(payloads)[whole]] if o < size]


def test_joined_and_truncated_gzip(tmp_path):
    payloads = [random.Random(number).randbytes(500) for number in range(200)]
    halves = [gzip.compress(b"".join(map(frame, part))) for part in (payloads[:90], payloads[90:])]
    (tmp_path / "f").write_bytes(b"".join(halves))
    assert read(tmp_path / "f") == (payloads, [])
    for cut in (4, 3000):
        (tmp_path / "f").write_bytes(b"".join(halves)[:-cut])
        found, (damage,) = read(tmp_path / "f")
        assert found == payloads[: len(found)] and len(found) > 190
        assert "GZIP stream is truncated" in damage.cause


def test_size_limits(tmp_path, monkeypatch):
    (tmp_path / "plain").write_bytes(frame(bytes(5000)))
    (tmp_path / "packed").write_bytes(gzip.compress(frame(bytes(10)) * 1000))
    monkeypatch.setattr(tfrecord, "MAX_RECORD_BYTES", 4096)
    monkeypatch.setattr(compression, "MAX_INFLATED_BYTES", 4096)
    for name in ("plain", "packed"):
        with pytest.raises(InputError, match=f"{name}.*the limit"):
            read(tmp_path / name)


@given(
    st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1),
    st.lists(st.floats(width=32, allow_nan=False), min_size=1),
)
def test_example_is_tensorflows_message(integers, floats):
    theirs = tf.train.Example.FromString(example.encode({"i": integers}, {"f": floats}))
    theirs.features.feature["b"].bytes_list.value.append(b"\0")
    expected = {"i": ("int64", integers), "f": ("float", floats), "b": ("bytes", [b"\0"])}
    assert example.decode(theirs.SerializeToString()) == expected
