"""Boxes, label maps, annotation files and scores."""

import json
import logging

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco_masks

from harness import InputError
from harness.compat import tf
from harness.data.discovery import FilePatterns
from harness.data.input import Input
from harness.export import detections, examples
from harness.models.detection import (
    boxes,
    coco_files,
    matching,
    nms,
    objects,
    results,
    voc_files,
)
from harness.models.detection.label_map import LabelMap
from harness.models.detection.records import Layout
from harness.models.ssd import inputs as ssd_inputs
from harness.models.ssd.schema import Pipeline
from harness.nn.compute import Compute
from tests.support.annotations import coco_folder, voc_folder
from tests.support.detection_jobs import LABEL_MAP, png, record, write_records

NAMES = LabelMap.of({1: "red", 2: "blue"})
BOX = st.tuples(*[st.floats(0, 50, width=32)] * 2, *[st.floats(1, 50, width=32)] * 2).map(
    lambda x: [x[0], x[1], x[0] + x[2], x[1] + x[3]]
)


def decoded(path, payload, layout):
    write_records(path, [payload])
    wanted = Input(
        FilePatterns("--x", str(path)),
        layout.schema(),
        1,
        lambda x, key: objects.for_scoring(x, *objects.decode(x, layout)),
    )
    (batch,) = examples.each_record(wanted, dict)
    return tf.io.parse_tensor(batch["truth/objects"][0], tf.float32).numpy()


@pytest.fixture
def warnings(caplog):
    logging.getLogger("harness").addHandler(caplog.handler)
    yield caplog
    logging.getLogger("harness").removeHandler(caplog.handler)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"xmin": [0.1, 0.99]}, "object 1 .*'picture 0.png'.*inverted"),
        ({"ymax": [0.9, 40.0]}, "object 1 .* lies outside the image"),
        ({"text": [b"red", b"green"]}, "'green'.*not in the label map"),
        ({"text": None, "label": [1, 3]}, "class 3.*from 1 to 2"),
    ],
)
def test_a_grave_fault_stops_the_run_unless_it_is_to_be_skipped(
    tmp_path, warnings, change, message
):
    with pytest.raises(
        InputError, match=f"part, record at offset 0: .*{message}.*--skip_bad_boxes"
    ):
        decoded(tmp_path / "part", record(0, **change), Layout(2, NAMES))
    assert (
        len(decoded(tmp_path / "part", record(0, **change), Layout(2, NAMES, skips_bad_boxes=True)))
        == 1
    )
    assert "left out" in warnings.text


@pytest.mark.parametrize(
    ("change", "message", "kept"),
    [
        ({"ymin": [0.1, 0.5], "ymax": [0.9, 0.5]}, "is empty", 1),
        ({"ymin": [0.1, float("nan")]}, "not a number", 1),
        ({"ymax": [0.9, 1.05]}, "is clipped", 2),
    ],
)
def test_a_slight_fault_is_reported_and_mended(tmp_path, warnings, change, message, kept):
    found = decoded(tmp_path / "part", record(0, **change), Layout(2, NAMES))
    assert len(found) == kept and found[:, :4].max() <= 1 and message in warnings.text


def test_each_model_reads_the_others_classes(tmp_path):
    both = record(0, text=[b"blue", b"blue"], label=[1, 1])
    for payload, layout, label in (
        (both, Layout(2, NAMES), 2),
        (both, Layout(2, NAMES, prefers_text=False), 1),
        (record(0, text=[b"blue"] * 2, label=None), Layout(2, NAMES, prefers_text=False), 2),
    ):
        assert list(decoded(tmp_path / "part", payload, layout)[:, 4]) == [label] * 2
    speck = png(np.zeros((2, 3), np.uint8))
    for payload, layout, remedy in (
        (record(0, label=None), Layout(2), "--label_map_path"),
        (record(0, mask=None), Layout(2, needs_masks=True), "--noinclude_mask"),
        (record(0, xmax=[0.5]), Layout(2), "2 boxes.* 1 .*xmax"),
        (record(0, mask=[speck[:-20]] * 2), Layout(2, needs_masks=True), "broken PNG"),
        (record(0, mask=[speck] * 2), Layout(2, needs_masks=True), "mask 0 .*3x2"),
    ):
        with pytest.raises(InputError, match=remedy):
            decoded(tmp_path / "part", payload, layout)


def test_label_maps(tmp_path):
    path = tmp_path / "map"
    text = f"# Colours\nitem: {{ name: 'background', id: 0 }}\n{LABEL_MAP}".replace("\n", "\r\n")
    path.write_text(text, encoding="utf-8-sig")
    assert LabelMap.read(path, "") == LabelMap(NAMES.names, {"red": 1, "blue": 2, "/m/b": 2})
    path.write_bytes(b"\n\x07\n\x03red\x10\x01")
    assert LabelMap.read(path, "").names == {1: "red"}
    LabelMap.of({7: 'caf\u00e9 "x"'}).write(path)
    assert LabelMap.read(path, "").names == {7: 'caf\u00e9 "x"'}
    for text, message in (
        ("item { name: 'a' id: 0 }", "0 is the background"),
        ("item { name: 'a' id: 1 }\nitem { id: x }", "line 2"),
        ("\nitems { name: 'a' id: 1 }", "line 2: items"),
        ("item {" * 40, "nests deeper"),
    ):
        path.write_text(text)
        with pytest.raises(InputError, match=message):
            LabelMap.read(path, "")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"category_id": 9}, "category_id 9 .*not listed"),
        ({"image_id": 9}, "image_id 9 .*not listed"),
        ({"bbox": [1, 2, "3", 4]}, "four numbers"),
        ({"segmentation": {"size": [1, 1], "counts": [1]}}, "neither polygons"),
        ({"segmentation": [[1, 2, 3, 1e30, 5, 6]]}, "neither polygons"),
    ],
)
def test_a_bad_coco_annotation_is_named(tmp_path, change, message):
    content = coco_folder(tmp_path)
    content["annotations"][2].update(change)
    (tmp_path / "a.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=rf"a.json, annotations\[2\]: .*{message}"):
        coco_files.read(str(tmp_path / "a.json"), str(tmp_path), True)


@given(st.integers(0, 1000))
def test_packed_run_lengths(seed):
    rng = np.random.default_rng(seed)
    mask = np.asfortranarray(rng.random((40, 30)) < rng.random() ** 4, np.uint8)
    runs = coco_files._unpacked(coco_masks.encode(mask)["counts"].decode())
    np.testing.assert_array_equal(np.repeat(np.arange(len(runs)) % 2, runs), mask.ravel("F"))


def test_a_voc_file_tells_its_image_from_a_namesake(tmp_path):
    voc_folder(tmp_path)
    (tmp_path / "JPEGImages/c.jpg").touch()
    with pytest.raises(InputError, match=r"c\.xml may describe"):
        voc_files.read(str(tmp_path), "test", None)
    path = tmp_path / "Annotations/c.xml"
    path.write_bytes(path.read_bytes().replace(b"<size>", b"<filename>D:\\c.PNG</filename><size>"))
    assert voc_files.read(str(tmp_path), "test", None).images[0].path.name == "c.PNG"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<annotation>", "not valid XML"),
        ('<!DOCTYPE a [<!ENTITY x "y">]><annotation/>', "declares entities"),
        ("<annotation><object><name>a</name></object></annotation>", "xmin> is missing"),
        ("<svg/>", "not <annotation>"),
    ],
)
def test_a_bad_voc_file_is_named(tmp_path, text, message):
    voc_folder(tmp_path)
    (tmp_path / "Annotations/c.xml").write_text(text)
    with pytest.raises(InputError, match=f"c.xml.*{message}"):
        voc_files.read(str(tmp_path), "test", None)


@given(BOX, BOX, st.booleans())
def test_a_code_decodes_to_its_box(box, anchor, in_pixels):
    coder, (box, anchor) = (
        boxes.Coder((10.0, 10.0, 5.0, 5.0), in_pixels),
        map(tf.constant, (box, anchor)),
    )
    np.testing.assert_allclose(coder.decode(coder.encode(box, anchor), anchor), box, atol=1e-3)


@given(st.lists(BOX, max_size=4), st.lists(BOX, min_size=1, max_size=12))
def test_matching(found, anchors):
    found, anchors = np.float32(found).reshape(-1, 4), np.float32(anchors)
    overlaps = boxes.iou(found, anchors).numpy()
    exact = coco_masks.iou(
        *(results.in_pixels(x, 1, 1).tolist() for x in (found, anchors)), [0] * len(anchors)
    )
    np.testing.assert_allclose(overlaps, np.reshape(exact, overlaps.shape), atol=1e-5)
    expected = []
    for column in overlaps.T:
        best = max(column, default=0)
        expected.append(
            column.argmax()
            if best >= 0.5
            else matching.NEGATIVE
            if best < 0.2
            else matching.IGNORED
        )
    for number in reversed(range(len(found))):
        expected[overlaps[number].argmax()] = number
    assert (
        list(matching.Matcher(0.5, 0.2).match(tf.constant(found), tf.constant(anchors))) == expected
    )


@given(st.integers(0, 1000))
def test_balanced_sampling(seed):
    rng = np.random.default_rng(seed)
    kinds = rng.choice(3, (2, 30), p=rng.dirichlet([1, 1, 1]))
    drawn = matching.balanced(tf.constant(kinds == 1), tf.constant(kinds == 0), 4, 12, [seed, 0])
    wanted = np.minimum((kinds == 1).sum(1), 4)
    assert np.sum(drawn, 2).tolist() == [
        list(wanted),
        list(np.minimum((kinds == 0).sum(1), 12 - wanted)),
    ]
    assert (kinds[drawn[0]] == 1).all() and (kinds[drawn[1]] == 0).all()


@pytest.mark.parametrize(
    "name",
    ["random_horizontal_flip", "random_vertical_flip", "random_rotation90", "random_crop_image"],
)
def test_augmented_boxes_stay_on_their_objects(name):
    image = np.zeros((40, 60, 3), np.uint8)
    image[4:20, 6:36] = 1
    columns = ([[0.1, 0.1, 0.5, 0.6]], [1], [False], [1.0], [0.0], [b""])
    example, seen = (tf.constant(image), objects.Objects(*map(tf.constant, columns))), set()
    settings = getattr(Pipeline().train_config.data_augmentation_options.add(), name)
    if "crop" in name:
        settings.min_object_covered = 0.4
    for seed in range(12):
        pixels, found = ssd_inputs._augmented(name, settings, example, tf.constant([seed, 0]))
        rows, columns, _ = np.nonzero(pixels)
        edges = [rows.min(), columns.min(), rows.max() + 1, columns.max() + 1]
        np.testing.assert_allclose(found.boxes[0] * (tuple(pixels.shape[:2]) * 2), edges, atol=1e-3)
        seen.add(tuple(edges))
    assert len(seen) > 1


def test_the_check_of_an_export_passes_swaps_and_catches_faults():
    rng = np.random.default_rng(0)
    columns = (
        rng.random((1, 40, 4)),
        np.linspace(0.9, 0.1, 40)[None],
        rng.integers(1, 4, (1, 40)),
        [40],
    )
    original = dict(zip(results.OUTPUTS, columns, strict=True))

    def gap(**changes):
        sides = detections.align(original, {**original, **changes}, True)
        return np.abs(sides[0]["detections"] - sides[1]["detections"]).max()

    assert gap(**{name: original[name][:, ::-1] for name in results.OUTPUTS[:3]}) == 0
    assert gap(num_detections=[39]) == 0 < gap(num_detections=[36])
    for name, shift in zip(results.OUTPUTS, (1e-3, 1e-3, 1), strict=False):
        assert gap(**{name: original[name] + shift}) > 5e-4


def test_of_equal_proposals_the_first_wins():
    corners = np.float32([[0, n, 10, n + 10] for n in (0, 1, 2, 30, 31, 60)])
    scores = tf.constant([[0.5, 0.5, 0.5, 0.25, 0.75, 0.0]])
    found = nms.suppress_one_class(tf.constant(corners[None]), scores, 3, 0.5, 0.0, Compute())
    assert found.boxes.numpy()[0, :, 1].tolist() == [31, 0, 0]
    assert found.scores.numpy().tolist() == [[0.75, 0.5, 0.0]]


def test_of_equal_detections_the_first_wins():
    corners = np.float32([[0, n, 10, n + 10] for n in (0, 1, 2, 30, 31, 32, 60, 61, 62, 90)])
    scores = tf.constant([[[0.5]] * 9 + [[0.04]]])
    found = nms.suppress_each_class(corners[None, :, None], scores, 4, 0.5, 0.05, Compute())
    assert found.boxes.numpy()[0, :, 1].tolist() == [0, 30, 60, 0]
    assert found.scores.numpy().tolist() == [[0.5, 0.5, 0.5, 0.0]]
