"""Detection records: making them, checking them, and the geometry behind them."""

import json

import numpy as np
import pytest

from harness.compat import tf
from harness.models.detection import (
    records,
)
from harness.models.detection.label_map import LabelMap
from tests.support.annotations import coco_folder, voc_folder
from tests.support.detection_jobs import picture, png
from tests.support.jobs import read_examples
from tests.support.processes import python


def test_coco_to_records(tmp_path):
    content = coco_folder(tmp_path)
    content["annotations"].append(
        {**content["annotations"][0], "bbox": [3, 3, -2, 5], "segmentation": [[3, 3, 1, 8]]}
    )
    (tmp_path / "a.json").write_text(json.dumps(content))
    command = (
        "harness.records",
        "coco",
        tmp_path / "a.json",
        tmp_path,
        f"--output_dir={tmp_path / 'out'}",
    )
    python(*command).fails("annotations[4]", "0.png", "inverted", "--skip_broken")
    python(*command, "--skip_broken").ok().says(
        "annotations[4]", "0.png", "inverted", "3 images with 4 objects", "raised by 1"
    )
    assert LabelMap.read(tmp_path / "out/label_map.pbtxt", "").names == {1: "red", 6: "blue"}
    for features, number in zip(
        read_examples(tmp_path / "out/train-00000-of-00001"), (0, 1, 4), strict=True
    ):
        pixels, found = picture(number)
        edges = np.transpose([features[edge] for edge in records.EDGES]) * (pixels.shape[:2] * 2)
        np.testing.assert_allclose(edges, np.reshape([x[1:] for x in found], (-1, 4)), atol=1e-4)
        assert features[records.TEXT] == [x[0].encode() for x in found] and features[
            records.CROWD
        ] == [number] * len(found)
        for mask, (_, top, left, bottom, right) in zip(
            features.get(records.MASK, ()), found, strict=True
        ):
            mask = tf.io.decode_png(mask).numpy()
            assert mask[top:bottom, left:right].all() and mask.sum() == (bottom - top) * (
                right - left
            )
    (tmp_path / "1.png").write_bytes(png(picture(2)[0]))
    (tmp_path / "a.json").write_text(json.dumps({**content, "annotations": []}))
    python(*command).fails("1.png", "annotated as", "--skip_broken")


def test_voc_to_records(tmp_path):
    voc_folder(tmp_path)
    command = ("harness.records", "voc", tmp_path, f"--output_dir={tmp_path / 'out'}")
    python(*command).ok()
    python(*command, "--split=test").ok().says(
        "c.xml: object 0", "is empty", "1 images with 0 objects"
    )
    (features,) = read_examples(tmp_path / "out/train-00000-of-00001")
    assert (features[records.LABEL], features[records.TEXT]) == ([2], [b"wolf"])
    assert [features[edge][0] for edge in records.EDGES] == pytest.approx([0.1, 0.2, 0.5, 0.61])
