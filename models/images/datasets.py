"""Finds the splits of a small image data set: `.npy` arrays, IDX files or raw-byte TFRecords."""

import functools
import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from harness.data import channels
from harness.data.arrays import Arrays
from harness.data.discovery import FilePatterns
from harness.data.formats import example
from harness.data.formats.array_files import read_array
from harness.data.input import Input
from harness.data.schema import Bound, Feature, RawArray, Schema
from harness.errors import InputError

log = logging.getLogger(__name__)

Role = Literal["train", "validation", "eval"]

_STEMS = {"train": ("train",), "validation": ("validation",), "eval": ("eval", "test", "t10k")}
_IMAGE_FEATURES = ("image", "image_raw")
_SAMPLED_IMAGES = 64
# Channels-first is usual. Channels-last is chosen only if its roughness is below this fraction of
# channels-first's.
_CLEARLY_SMOOTHER = 0.9


class Layout(NamedTuple):
    """The size, channel order and value range in which a data set stores its raw pixels."""

    height: int
    width: int
    channels: int
    channels_first: bool = False
    dtype: Literal["uint8", "float32"] = "uint8"
    # The stored value of white.
    white: int = 255
    feature: str = "image"

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels


@dataclass(frozen=True)
class Split:
    """The images and labels of one split (training, validation or test) of a data set."""

    data: FilePatterns | Arrays
    layout: Layout

    @functools.cached_property
    def size(self) -> int:
        return len(self.data) if isinstance(self.data, Arrays) else channels.count(self.data)

    def input(self, batch_size: int, classes: Bound) -> Input:
        """Returns the `Input` that tells the harness how to read this split in batches.

        `classes` holds the number of classes and the flag that sets it. A label that is not below
        that number raises `InputError` here if the split is in arrays. In TFRecords, it is reported
        when its record is read.
        """
        data, layout = self.data, self.layout
        if isinstance(data, Arrays) and (top := data.columns["label"].max()) >= classes.value:
            raise InputError(
                f"{data.flag}: the labels of {data.name} go up to {top}, but {classes.source} is "
                f"{classes.value}. Use {classes.source}={top + 1}."
            )
        raw = RawArray(layout.dtype, math.prod(layout.shape))
        image = Feature(layout.feature, "bytes", Bound(1), raw=raw)
        return Input(
            data, Schema((image, Feature("label", "int64", Bound(1), classes))), batch_size
        )


@dataclass(frozen=True)
class Synthetic:
    """The input of a benchmark whose `model_fn` generates its own images on the device.

    The records hold no pixels, and only set the number of examples.
    """

    batches: int

    def input(self, batch_size: int) -> Input:
        """Returns an `Input` of `batches` batches, whose only feature is a dummy, `number`."""
        numbers = np.broadcast_to(np.int32(0), self.batches * batch_size)
        arrays = Arrays("synthetic data", "synthetic data", {"number": numbers})
        return Input(arrays, Schema((Feature("number", "int64", Bound(1)),)), batch_size)


def find_split(flag: str, directory: str, role: Role, order: str = "auto") -> Split | None:
    """Returns the split for `role` that a directory holds, or None if it has no such files.

    Args:
        flag: The flag that named the directory, for error messages.
        directory: Where to look for `.npy`, IDX or TFRecord files.
        role: Which split to find. It decides the file names that are tried.
        order: The channel order of flattened colour images: "chw", "hwc", or "auto" to detect it.
    """
    folder = Path(directory).expanduser()
    for stem in _STEMS[role]:
        for images, labels in _array_names(stem):
            if (folder / images).is_file():
                return _arrays(flag, folder / images, folder / labels, order)
        for pattern in (f"{stem}.tfrecord*", f"{stem}[-_]*.tfrecord*"):
            if any(folder.glob(pattern)):
                return record_split(FilePatterns(flag, str(folder), pattern), order)
    return None


def record_split(patterns: FilePatterns, order: str) -> Split:
    """Returns a split of raw-pixel TFRecords, whose layout is inferred from the first records.

    Args:
        patterns: The TFRecord files, and the flag that named them.
        order: The channel order of flattened colour images: "chw", "hwc", or "auto" to detect it.
    """
    path, payloads = channels.first_records(patterns, _SAMPLED_IMAGES)
    name, sample = _sampled_images(payloads, f"{patterns.flag}: {path}")
    layout = _flat_layout(sample, order, f"{patterns.flag}: {path}")
    return Split(patterns, layout._replace(feature=name))


def _array_names(stem: str) -> list[tuple[str, str]]:
    idx = [
        (f"{stem}-images{joint}idx3-ubyte{suffix}", f"{stem}-labels{joint}idx1-ubyte{suffix}")
        for suffix in ("", ".gz")
        for joint in "-."
    ]
    return [(f"{stem}_data.npy", f"{stem}_labels.npy"), *idx]


def _arrays(flag: str, images_path: Path, labels_path: Path, order: str) -> Split:
    images, labels = read_array(images_path, flag), _labels(labels_path, flag)
    if len(images) != len(labels):
        raise InputError(
            f"{flag}: {images_path} has {len(images)} rows, but {labels_path} has {len(labels)}. "
            "Save the two files again, with exactly one label for each image."
        )
    sample = images[:: -(-len(images) // _SAMPLED_IMAGES)]
    layout = _array_layout(sample, order, f"{flag}: {images_path}")
    if images.dtype != np.uint8:
        is_scaled = images.dtype.kind in "bf" and 0 <= sample.min() <= sample.max() <= 1
        layout = layout._replace(dtype="float32", white=1 if is_scaled else 255)
        if is_scaled:
            log.info("The pixel values in %s lie in [0, 1], so 1 is treated as white.", images_path)
    arrays = Arrays(flag, str(images_path), {"image": images, "label": labels})
    return Split(arrays, layout)


def _labels(path: Path, flag: str) -> NDArray[np.int64]:
    labels = read_array(path, flag)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and (labels.sum(1) == 1).all() and (labels.max(1) == 1).all():
        labels = labels.argmax(1)
    if labels.ndim != 1 or not ((labels >= 0) & (labels < 2**31) & (labels == labels // 1)).all():
        raise InputError(
            f"{flag}: {path} does not hold valid class labels. Save one label for each image, "
            "either as a whole number from 0 upward or as a one-hot row."
        )
    return labels.astype(np.int64)


def _array_layout(sample: NDArray[Any], order: str, where: str) -> Layout:
    match sample.shape[1:]:
        case (_,):
            return _flat_layout(sample, order, where)
        case (height, width):
            return Layout(height, width, 1)
        case (height, width, 1 | 3 as channels):
            return Layout(height, width, channels)
        case (1 | 3 as channels, height, width):
            return Layout(height, width, channels, channels_first=True)
    raise InputError(
        f"{where} holds images of shape {sample.shape[1:]}, which is not supported. Save them as "
        "[height, width], or with 1 or 3 channels as their first or last dimension."
    )


def _flat_layout(sample: NDArray[Any], order: str, where: str) -> Layout:
    count = sample.shape[1]
    if count and (side := math.isqrt(count)) ** 2 == count:
        return Layout(side, side, 1)
    if not count or 3 * (side := math.isqrt(count // 3)) ** 2 != count:
        raise InputError(
            f"{where} has {count} values per image, which does not fit a square image with 1 or 3 "
            "channels. Store raw pixels, not JPEG or PNG bytes. Save images that are not square as "
            ".npy arrays of shape [images, height, width, channels]."
        )
    if order == "auto":
        first = _roughness(sample.reshape(-1, 3, side, side).transpose(0, 2, 3, 1))
        last = _roughness(sample.reshape(-1, side, side, 3))
        order = "hwc" if last < _CLEARLY_SMOOTHER * first else "chw"
        log.info(
            "%s is read as %s pixel order. If that is wrong, set --image_layout.", where, order
        )
    return Layout(side, side, 3, channels_first=order == "chw")


def _roughness(images: NDArray[Any]) -> float:
    """Returns the total absolute difference between neighbouring pixels of NHWC images.

    A record does not state its channel order, but the correct order gives the smoother image.
    """
    return sum(float(np.abs(np.diff(images.astype(float), axis=axis)).sum()) for axis in (1, 2))


def _sampled_images(payloads: list[bytes], where: str) -> tuple[str, NDArray[np.uint8]]:
    """Returns the name of the records' image feature, and their pixels as one row per image.

    Images whose length differs from the first one's are left out. Raises `InputError` if no record
    has the bytes feature `image` or `image_raw`.

    Args:
        payloads: Serialized `tf.train.Example`s, from the start of a file.
        where: The flag and file that they came from, for the error message.
    """
    try:
        records = [example.decode(payload) for payload in payloads]
    except DecodeError:
        records = []
    for name in _IMAGE_FEATURES:
        features = (record.get(name, ("", [])) for record in records)
        if images := [values[0] for kind, values in features if kind == "bytes" and values]:
            alike = [image for image in images if len(image) == len(images[0])]
            return name, np.stack([np.frombuffer(image, np.uint8) for image in alike])
    raise InputError(
        f"{where} holds no TFRecords with the bytes feature 'image' or 'image_raw'. Store the "
        "pixels under one of those names. To list the features that the file has, run 'python -m "
        "harness.records inspect FILE'."
    )
