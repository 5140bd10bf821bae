"""`python -m harness.records images`."""

import codecs
import io

import numpy as np
import pytest
from PIL import Image

from harness.data.formats import example
from harness.data.formats.tfrecord import RecordFile
from tests.support.image_jobs import encode, make_images
from tests.support.processes import python

CLASSES = ("ant", "big cat", "zèbre")


def write_folder(folder, count, classes=CLASSES):
    images, _ = make_images(count)
    kinds = [("jpg", "JPEG", "RGB"), ("JPEG", "PNG", "RGBA"), ("jpeg", "JPEG", "CMYK")]
    kinds += [("webp", "WEBP", "RGB"), ("bmp", "BMP", "L")]
    for number, image in enumerate(images):
        suffix, kind, mode = kinds[number % len(kinds)]
        path = folder / classes[number % len(classes)] / f"{number} a.{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode(image, kind, mode))
    for clutter in (".DS_Store", "notes.txt", "._0 a.jpg"):
        (folder / classes[0] / clutter).write_text("not an image")


def read(directory, split):
    records = []
    for path in sorted(directory.glob(f"{split}-*")):
        with RecordFile(str(path)) as file:
            records += [example.decode(file.read(*place, None)) for place in file.walk(None)]
    return [{name[6:]: values[0] for name, (_, values) in r.items()} for r in records]


def convert(folder, output, *flags):
    return python("harness.records", "images", folder, f"--output_dir={output}", *flags)


def test_folders_become_shards_that_train(resnet):
    folder, output = resnet.root / "my photos", resnet.root / "shards"
    write_folder(folder / "train", 45)
    write_folder(folder / "val", 10, CLASSES[1:])
    convert(folder, output, "--num_shards=2").ok().says("45 images of 3 classes", "--num_classes=3")
    assert (output / "labels.txt").read_text().splitlines() == list(CLASSES)
    records = read(output, "train")
    assert len(records) == 45 and (output / "train-00001-of-00002").exists()
    for record in records + read(output, "validation"):
        assert CLASSES[record["class/label"] - 1] == record["class/text"].decode()
        assert (record["height"], record["width"]) == (20, 24)
    assert len({record["class/label"] for record in records[:6]}) > 1
    (first,) = (record for record in records if record["filename"] == b"0 a.jpg")
    assert first["encoded"] == (folder / "train/ant/0 a.jpg").read_bytes()
    convert(folder, resnet.root / "again", "--num_shards=2", "--num_workers=1").ok()
    assert read(resnet.root / "again", "train") == records
    resnet.run(f"--data_dir={output}", "--num_classes=3", "--mode=train_and_evaluate")
    assert resnet.out.results()["images"] == 10


def test_one_split_trains_but_is_not_evaluated(resnet):
    folder, output = resnet.root / "photos", resnet.root / "shards"
    write_folder(folder, 12)
    convert(folder, output).ok()
    flags = (f"--data_dir={output}", "--num_classes=3")
    refused = resnet.attempt(*flags, "--mode=train_and_evaluate")
    refused.fails("no validation-*", "--split=validation", "--mode=train")
    resnet.run(*flags, "--mode=train")
    assert resnet.out.steps()


def test_a_later_split_keeps_the_numbers_of_labels_txt(tmp_path):
    write_folder(tmp_path / "held out", 4, CLASSES[2:])
    (tmp_path / "out").mkdir()
    listing = tmp_path / "out/labels.txt"
    listing.write_bytes(codecs.BOM_UTF8 + "ant\r\n\r\nzèbre \r\nbig cat".encode())
    convert(tmp_path / "held out", tmp_path / "out", "--split=validation").ok()
    assert {record["class/label"] for record in read(tmp_path / "out", "validation")} == {2}
    listing.write_text("ant\n")
    convert(tmp_path / "held out", tmp_path / "out").fails(
        "zèbre", "not among the classes", str(listing)
    )


@pytest.mark.parametrize("keep", [0, 10, -40])
def test_a_broken_image_is_named_and_leaves_nothing(tmp_path, keep):
    write_folder(tmp_path / "in", 7)
    broken = tmp_path / "in/ant/0 a.jpg"
    broken.write_bytes(broken.read_bytes()[:keep])
    convert(tmp_path / "in", tmp_path / "out").fails(str(broken), "--skip_broken")
    assert not list((tmp_path / "out").iterdir())
    convert(tmp_path / "in", tmp_path / "out", "--skip_broken").ok().says(str(broken), "6 images")


def test_mistakes(tmp_path):
    write_folder(tmp_path / "in", 4)
    convert(tmp_path / "in/ant", tmp_path / "out").fails("in/ant", "no class folders")
    convert(tmp_path / "nowhere", tmp_path / "out").fails("nowhere", "not a folder")
    convert(tmp_path / "in", tmp_path / "out", "--num_shards=2").ok()
    convert(tmp_path / "in", tmp_path / "out").fails(
        "--output_dir", "train-00000-of-00002", "read together"
    )


def test_other_names_of_splits_links_and_16_bit_images(tmp_path):
    for split in ("Training", "valid", "test"):
        write_folder(tmp_path / "in" / split, 3)
    (tmp_path / "elsewhere").mkdir()
    Image.fromarray(np.full((4, 4), 25700, np.uint16)).save(tmp_path / "elsewhere/deep.tif")
    (tmp_path / "in/Training/ant/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/loop").symlink_to(tmp_path / "elsewhere")
    result = convert(tmp_path / "in", tmp_path / "out").ok()
    result.says("train: 4 images of 3 classes", "validation: 3 images", "in/test is skipped")
    (deep,) = (r for r in read(tmp_path / "out", "train") if r["filename"] == b"deep.tif")
    assert Image.open(io.BytesIO(deep["encoded"])).getpixel((0, 0)) == (100, 100, 100)
