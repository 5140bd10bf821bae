"""Photos and annotations as cameras and labelling tools save them."""

import io
import json

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps, features

from harness.compat import tf
from harness.errors import InputError
from harness.models.detection import coco_files, converting, records, voc_files
from harness.models.images import image_files, image_folders
from harness.models.images.batches import decode_rgb
from tests.support.jobs import read_examples


def seen_by_the_model(path):
    with tf.Graph().as_default(), tf.Session() as session:
        return session.run(decode_rgb(image_files.read_image(path)))


def photo(path, orientation=1):
    """80x48 as stored, with a red patch. Returns it as a viewer shows it."""
    image, exif = Image.new("RGB", (80, 48), "blue"), Image.Exif()
    image.paste("red", (8, 4, 32, 20))
    exif[0x112] = orientation
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, exif=exif)
    image.getexif()[0x112] = orientation
    return np.asarray(ImageOps.exif_transpose(image))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", [1, 2, 3, 6, 7, 8])
def test_a_photo_reaches_the_model_upright(tmp_path, orientation, suffix):
    shown = photo(path := tmp_path / f"photo.{suffix}", orientation)
    assert np.abs(seen_by_the_model(path) - shown.astype(int)).mean() < 6


def convert(tmp_path, size, boxes, categories=({"id": 1, "name": "patch"},), ignore_exif=False):
    content = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": size[0], "height": size[1]}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": box} for box in boxes],
        "categories": categories,
    }
    (tmp_path / "a.json").write_text(json.dumps(content))
    collection = coco_files.read(str(tmp_path / "a.json"), str(tmp_path), False)
    converting.write(
        collection, image_folders.Target(tmp_path / "out", "train", 1, 1, False, ignore_exif)
    )
    return read_examples(tmp_path / "out/train-00000-of-00001")[0]


@pytest.mark.parametrize(
    ("orientation", "size", "box", "ignore_exif", "is_warned_of"),
    [
        (6, (48, 80), [28, 8, 16, 24], False, False),
        (6, (80, 48), [8, 4, 24, 16], False, False),
        (3, (80, 48), [48, 28, 24, 16], False, True),
        (3, (80, 48), [8, 4, 24, 16], True, False),
    ],
)
def test_a_box_lies_on_its_object(
    tmp_path, logged, orientation, size, box, ignore_exif, is_warned_of
):
    photo(tmp_path / "a.jpg", orientation)
    record = convert(tmp_path, size, [box], ignore_exif=ignore_exif)
    pixels = np.asarray(Image.open(io.BytesIO(record[records.IMAGE][0])))
    edges = np.ravel([record[edge] for edge in records.EDGES]) * (pixels.shape[:2] * 2)
    top, left, bottom, right = edges.round().astype(int)
    assert (pixels[top:bottom, left:right, 0] > 180).mean() > 0.9
    assert ("EXIF" in logged.text) == is_warned_of


def test_roboflows_unused_parent_category_is_left_out(tmp_path):
    photo(tmp_path / "a.jpg")
    categories = [{"id": 0, "name": "puddle"}, {"id": 1, "name": "puddle"}]
    record = convert(tmp_path, (80, 48), [[8, 4, 24, 16]], categories)
    assert (record[records.TEXT], record[records.LABEL]) == ([b"puddle"], [1])


def test_boxes_from_0_to_1_are_refused_and_no_objects_are_warned_of(tmp_path, logged):
    photo(tmp_path / "a.jpg")
    with pytest.raises(InputError, match="from 0 to 1"):
        convert(tmp_path, (80, 48), [[0.1, 0.1, 0.3, 0.3]])
    convert(tmp_path, (80, 48), [])
    assert "no objects" in logged.text


@pytest.mark.parametrize("ink", ["black", "white"])
@pytest.mark.parametrize("suffix", ["png", "gif", "webp"])
def test_ink_on_transparency_is_seen(tmp_path, ink, suffix):
    image = Image.new("RGBA", (32, 32))
    ImageDraw.Draw(image).ellipse((4, 4, 28, 28), ink)
    image.save(path := tmp_path / f"ink.{suffix}")
    pixels = seen_by_the_model(path).astype(int)
    assert abs(pixels[16, 16, 0] - pixels[0, 0, 0]) > 240


@pytest.mark.parametrize("suffix", ["tif", "png"])
@pytest.mark.parametrize("brightest", [255, 4095, 65535])
def test_16_bit_values_use_the_whole_range(tmp_path, suffix, brightest):
    values = np.linspace(0, brightest, 1024).astype(np.uint16).reshape(32, 32)
    Image.fromarray(values).save(path := tmp_path / f"scope.{suffix}")
    np.testing.assert_allclose(
        seen_by_the_model(path)[..., 0], values * 255.0 / brightest, atol=1.01
    )


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_an_image_that_passes_is_one_that_tensorflow_decodes(tmp_path, suffix):
    photo(path := tmp_path / f"photo.{suffix}")
    whole, refused = path.read_bytes(), 0
    for cut in range(1, 40):
        path.write_bytes(whole[:-cut])
        try:
            assert seen_by_the_model(path).shape == (48, 80, 3)
        except image_files.BrokenImage as error:
            refused += "truncated" in str(error)
    assert refused > 20


def classes_of(tmp_path, *folders):
    for folder in folders:
        photo(tmp_path / "photos" / folder / "a.jpg")
    image_folders.convert(
        tmp_path / "photos", image_folders.Target(tmp_path / "out", "train", 1, 1, False)
    )
    return (tmp_path / "out/labels.txt").read_text().split()


def test_a_class_may_have_another_case_in_another_split(tmp_path, logged):
    assert classes_of(tmp_path, "train/Cat", "train/dog", "val/cat") == ["Cat", "dog"]
    (record,) = read_examples(tmp_path / "out/validation-00000-of-00001")
    assert record["image/class/label"] == [1] and "val/cat" in logged.text
    assert "the class Cat" in logged.text


def test_classes_of_one_split_that_differ_in_case_stay_apart(tmp_path):
    assert classes_of(tmp_path, "train/A", "train/a", "val/a") == ["A", "a"]


def test_no_photo_is_passed_over_whatever_its_name(tmp_path, logged):
    photo(first := tmp_path / ("a.avif" if features.check("avif") else "a.png"))
    photo(tmp_path / "b.ppm")
    photo(tmp_path / "c.jpg")
    (tmp_path / "c.jpg").rename(tmp_path / "c")
    for name in ("a.HEIC", "d.heic", "notes.txt"):
        (tmp_path / name).touch()
    *readable, heic = image_files.images_under(tmp_path)
    assert [path.name for path in readable] == [first.name, "b.ppm", "c"]
    assert {seen_by_the_model(path).shape for path in readable} == {(48, 80, 3)}
    assert "(1 .heic)" in logged.text
    with pytest.raises(image_files.BrokenImage, match=r"\.heic files cannot"):
        image_files.load(heic)


def test_folders_that_may_be_splits_or_classes_are_refused_until_the_classes_are_listed(tmp_path):
    folders = ("day/cat", "day/dog", "night/cat", "night/dog")
    with pytest.raises(InputError, match=r"same subfolders.*labels\.txt"):
        classes_of(tmp_path, *folders)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/labels.txt").write_text("day\nnight\n")
    assert classes_of(tmp_path, *folders) == ["day", "night"]


def test_classes_that_differ_by_a_slip_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"cat '.*only in spaces"):
        classes_of(tmp_path, "cat", "cat ", "dog")
    objects = "".join(f"<object><name>{name}</name></object>" for name in ("Dog", "dog"))
    (tmp_path / "a.xml").write_text(f"<annotation>{objects}</annotation>")
    with pytest.raises(InputError, match=r"'Dog'.*'dog'.*only in case"):
        voc_files.read(str(tmp_path), "train", None)


def test_a_dark_16_bit_image_is_not_brightened_beyond_the_others(tmp_path):
    for name, brightest in (("dark", 200), ("light", 4000)):
        (tmp_path / "photos" / name).mkdir(parents=True)
        pixels = np.full((8, 8), brightest, np.uint16)
        Image.fromarray(pixels).save(tmp_path / "photos" / name / "a.png")
    with pytest.raises(InputError, match=r"dark/a\.png.*brightened.*--scale_each_image"):
        classes_of(tmp_path)
    assert not list(tmp_path.glob("out/train-*"))
    target = image_folders.Target(tmp_path / "out", "train", 1, 1, False, scale_each_image=True)
    image_folders.convert(tmp_path / "photos", target)


def test_a_box_a_little_outside_its_image_is_clipped_and_one_far_outside_is_refused(tmp_path):
    photo(tmp_path / "a.jpg")
    record = convert(tmp_path, (80, 48), [[40, 24, 45, 27]])
    assert [record[edge] for edge in records.EDGES] == [[0.5], [0.5], [1], [1]]
    with pytest.raises(InputError, match=r"far outside its image.*--skip_broken"):
        convert(tmp_path, (80, 48), [[40, 24, 70, 40]])
