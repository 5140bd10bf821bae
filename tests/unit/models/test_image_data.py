"""Decoding and augmenting images, and reading arrays."""

import gzip
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.compat import tf
from harness.data.arrays import Arrays, ArraySource
from harness.data.formats import example
from harness.data.formats.array_files import read_array
from harness.data.schema import Bound, Feature, Schema
from harness.data.streams import Position, Share
from harness.errors import InputError
from harness.models.images import batches, datasets
from harness.models.resnet import preprocessing
from harness.models.resnet.config import BOX_EDGES, IMAGE, LABEL
from tests.support.image_jobs import (
    encode,
    idx_bytes,
    make_images,
    write_npy,
    write_raw_records,
)


def decoded(content, training, key=0, box=()):
    edges = {name: tf.constant(box[n : n + 1], tf.float32) for n, name in enumerate(BOX_EDGES)}
    features = {IMAGE: tf.constant([content]), LABEL: tf.constant([1]), **edges}
    settings = {"size": 16, "training": training, "small": False}
    return preprocessing.decode_record(features, tf.constant([key, 0]), **settings)["image"].numpy()


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("kind", "mode"),
    [("JPEG", "CMYK"), ("JPEG", "L"), ("PNG", "RGB"), ("PNG", "RGBA"), ("PNG", "P"), ("PNG", "L")],
)
def test_every_kind_of_image_decodes_to_its_colour(kind, mode, training):
    content = encode(np.full((30, 41, 3), (204, 102, 51), np.uint8), kind, mode)
    expected = np.broadcast_to(127 if mode == "L" else (204, 102, 51), (16, 16, 3))
    np.testing.assert_allclose(decoded(content, training), expected, atol=3)


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_training_crops_vary_mirror_and_cover_the_box(kind):
    rows, columns = np.indices((128, 128)) * 2
    content = encode(np.stack([rows, columns, 0 * rows], -1).astype(np.uint8), kind)
    crops = [decoded(content, True, key, box=(0.0, 0.0, 0.3, 0.3)) for key in range(40)]
    assert np.array_equal(crops[3], decoded(content, True, 3, box=(0.0, 0.0, 0.3, 0.3)))
    assert 10 < sum(crop[0, 0, 1] > crop[0, -1, 1] for crop in crops) < 30
    corners = np.array([crop[..., :2].min((0, 1)) for crop in crops])
    assert corners.max() < 0.3 * 256 and len(np.unique(corners, axis=0)) > 20


@given(st.integers(1, 40), st.integers(1, 5), st.integers(1, 3), st.integers(0, 30))
def test_arrays_give_each_row_once_an_epoch_and_resume_anywhere(size, batch, ranks, stop):
    schema = Schema((Feature("n", "int64", Bound(1)),))
    source = ArraySource(Arrays("--data", "rows", {"n": np.arange(size)}), schema)

    def rows(found):
        return [example.decode(r.payload)["n"][1][0] for part in found for r in part.records]

    shares = [Share(rank, ranks) for rank in range(ranks)]
    streams = [source.training_batches(Position(3), batch, share) for share in shares]
    steps = list(itertools.islice(zip(*streams, strict=True), 90 // batch + 30))
    seen = rows(itertools.chain(*steps))
    assert sorted(seen[:size]) == sorted(seen[size : 2 * size]) == list(range(size))
    assert size < 10 or seen[:size] != seen[size : 2 * size]
    resumed = source.training_batches(steps[stop][-1].position, 7, Share(0, 1))
    assert rows([next(resumed)]) == seen[(stop + 1) * batch * ranks :][:7]
    scored = itertools.chain(*(source.evaluation_batches(batch, 0, share) for share in shares))
    assert sorted(rows(scored)) == list(range(size))


@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.booleans(), st.data())
def test_an_idx_file_reads_whole_or_not_at_all(tmp_path, shape, packed, data):
    array = np.arange(np.prod(shape)).reshape(shape)
    content, path = gzip.compress(idx_bytes(array)) if packed else idx_bytes(array), tmp_path / "x"
    path.write_bytes(content)
    assert np.array_equal(read_array(path, "--train"), array)
    path.write_bytes(content[: data.draw(st.integers(0, len(content) - 1))])
    with pytest.raises(InputError, match="--train: cannot use"):
        read_array(path, "--train")


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (np.array([{"a": 1}]), [0], "pickled"),
        (np.zeros((0, 784)), [], "not rows of numbers"),
        (np.zeros((3, 784)), [0, 1], "has 3 rows"),
        (np.zeros((2, 783)), [0, 1], "train_data.npy.*783 values"),
        (np.zeros((2, 5, 5, 2)), [0, 1], "1 or 3 channels"),
        (np.zeros((2, 784)), [0, -1], "train_labels.npy.*whole number"),
        (np.zeros((2, 784)), [0, 0.5], "train_labels.npy.*whole number"),
        (np.zeros((2, 784)), [0, 10], "--num_classes=11"),
        (np.full((2, 784), np.nan), [0, 1], "row 0 of .* not finite"),
    ],
)
def test_bad_arrays_are_named(tmp_path, images, labels, message):
    write_npy(tmp_path, "train", images, labels)
    with pytest.raises(InputError, match=message):
        wanted = datasets.find_split("--train", tmp_path, "train").input(
            1, Bound(10, "--num_classes")
        )
        ArraySource(wanted.data, wanted.schema)


@pytest.mark.parametrize("order", ["chw", "hwc"])
def test_the_byte_layout_of_records_is_recognised(tmp_path, order):
    images, labels = make_images(20, shape=(32, 32, 3))
    stored = images.transpose(0, 3, 1, 2) if order == "chw" else images
    write_raw_records(tmp_path, "train", stored, labels)
    split = datasets.find_split("--train", tmp_path, "train")
    features = {"image": stored.reshape(20, -1), "label": labels[:, None]}
    assert split.size == 20 and np.array_equal(batches.unpack(features, split.layout)[0], images)
    other = "hwc" if order == "chw" else "chw"
    forced = datasets.find_split("--train", tmp_path, "train", other).layout
    assert forced.channels_first != split.layout.channels_first
