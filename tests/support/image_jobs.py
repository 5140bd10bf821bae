"""Very small image jobs, and data for them in every format."""

import gzip
import io
import struct

import numpy as np
from PIL import Image

from harness.data.formats import example, tfrecord
from tests.support.jobs import Job


def make_images(count, seed=0, shape=(20, 24, 3), classes=10):
    """Smooth images whose brightness gives their class away, and those classes."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, classes, count)
    rows, columns = np.indices(shape[:2])[:, None, :, :, None] / max(shape)
    slopes = rng.uniform(-20, 20, (2, count, 1, 1, shape[2]))
    level = 40 + 180 * labels[:, None, None, None] / classes
    pixels = level + slopes[0] * (rows - 0.5) + slopes[1] * (columns - 0.5)
    return pixels.astype(np.uint8), labels


def encode(pixels, kind="JPEG", mode="RGB"):
    Image.fromarray(pixels).convert(mode).save(encoded := io.BytesIO(), kind, quality=95)
    return encoded.getvalue()


def write_shard(path, encoded, labels, boxes=None):
    """ImageNet's layout. The labels are given from 0."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for number, (content, label) in enumerate(zip(encoded, labels, strict=True)):
            strings = {"image/encoded": content, "image/filename": f"photo {number}.JPEG".encode()}
            floats = {f"image/object/bbox/{edge}": x for edge, x in (boxes or {}).items()}
            integers = {"image/class/label": [label + 1]}
            file.write(tfrecord.frame(example.encode(integers, floats, strings)))


def write_npy(directory, stem, images, labels):
    directory.mkdir(parents=True, exist_ok=True)
    np.save(directory / f"{stem}_data.npy", images)
    np.save(directory / f"{stem}_labels.npy", labels)


def idx_bytes(array):
    header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
    return header + array.astype(np.uint8).tobytes()


def write_idx(directory, stem, images, labels):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / f"{stem}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx_bytes(images)))
    (directory / f"{stem}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx_bytes(labels)))


def write_raw_records(directory, stem, images, labels, feature="image"):
    directory.mkdir(parents=True, exist_ok=True)
    records = (
        example.encode({"label": [label]}, {}, {feature: image.tobytes()})
        for image, label in zip(images, labels, strict=True)
    )
    (directory / f"{stem}.tfrecords").write_bytes(b"".join(map(tfrecord.frame, records)))


class ResNetJob(Job):
    """ResNet-20 on uneven shards of JPEGs, with augmentation, smoothing and mixup on."""

    program, watched = "resnet", "label:0"
    endless = ("--num_train_steps=1000000", "--lr_warmup_epochs=1000", "--nouse_xla")
    third_step = ", 3) imgs_per_sec"
    overflowing_scale = 2**20

    def __init__(self, root):
        self.root, self.data, self.out = root, root / "image data", None
        self.out = self.output("out")
        images, self.labels = make_images(61)
        self.encoded = list(map(encode, images))
        for name, part in {
            "train-00000-of-00002": slice(31),
            "train-00001-of-00002": slice(31, 40),
            "validation-00000-of-00001": slice(40, None),
        }.items():
            write_shard(self.data / name, self.encoded[part], self.labels[part])

    def flags(self, *extra, out="out", seed=7):
        return [
            *(f"--data_dir={self.data}", f"--results_dir={self.root / out}", f"--seed={seed}"),
            *("--arch=resnet20", "--image_size=8", "--crop_padding=1", "--mode=train"),
            *("--batch_size=4", "--iter_unit=batch", "--num_iter=12", "--warmup_steps=1"),
            *("--lr_init=0.32", "--lr_warmup_epochs=0.2", "--mixup=0.4", "--label_smoothing=0.1"),
            *("--display_every=1", "--log_filename=dllog.json", *extra),
        ]


class ConvnetJob(Job):
    program, watched = "convnet", "label:0"

    def __init__(self, root):
        self.root, self.data = root, root / "digit data"
        self.out = self.output("out")
        images, self.labels = make_images(150, shape=(12, 12, 1), classes=3)
        self.images = images[..., 0]
        write_npy(self.data, "train", self.images[:100].reshape(100, -1), self.labels[:100])
        write_npy(self.data, "eval", self.images[100:].reshape(50, -1), self.labels[100:])

    def flags(self, *extra, out="out", seed=7):
        return [
            *(f"--train={self.data}", f"--model_dir={self.root / out}", f"--seed={seed}"),
            *("--batch-size", "16", "--epochs", "2", "--display_loss_steps=1", *extra),
        ]
