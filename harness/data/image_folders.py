"""Turns folders of images, one folder a class, into shards in ImageNet's record layout."""

import contextlib
import io
import itertools
import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from harness import files
from harness.data import example, shards, shuffle, tfrecord, workers
from harness.errors import InputError
from harness.reporting.progress import Progress

log = logging.getLogger(__name__)

LABELS_NAME = "labels.txt"
MAX_IMAGE_BYTES = 1 << 28
MAX_PIXELS = 1 << 27

_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff"}
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF")
_SPLIT_FOLDERS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
}
_SHARD_BYTES = 128 << 20
_IMAGES_PER_TASK = 32
_MAX_LABELS_BYTES = 1 << 26


class BrokenImage(Exception):
    """The message says why a file cannot be used as an image."""


class _Item(NamedTuple):
    path: Path
    class_name: str
    label: int


@dataclass(frozen=True)
class Conversion:
    """Each field but `folder` is the flag of that name."""

    folder: Path
    output_dir: Path
    split: str
    num_shards: int | None
    num_workers: int
    skip_broken: bool


def is_image_name(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def images_under(folder: Path) -> list[Path]:
    """Sorted, and without hidden files and folders."""
    found = []
    visited = set()
    for parent, folders, names in os.walk(folder, onerror=_refuse_folder, followlinks=True):
        visited.add(os.path.realpath(parent))
        is_new = (os.path.realpath(os.path.join(parent, name)) not in visited for name in folders)
        folders[:] = filter(_is_visible, itertools.compress(folders, list(is_new)))
        paths = (Path(parent, name) for name in filter(_is_visible, names))
        found += [path for path in paths if is_image_name(path)]
    return sorted(found)


def read_labels(path: str | Path, flag: str) -> list[str]:
    """Class names, one a line, the first being class 0."""
    return list(filter(None, map(str.strip, files.read_lines(path, flag, _MAX_LABELS_BYTES))))


def read_image(path: Path) -> bytes:
    return load(path)[0]


def convert(job: Conversion) -> None:
    splits = _splits(job)
    classes = _classes(job, list(splits.values()))
    listed = {split: _items(folder, classes) for split, folder in splits.items()}
    names = {
        split: shard_paths(job.output_dir, split, [item.path for item in items], job.num_shards)
        for split, items in listed.items()
    }
    with contextlib.ExitStack() as stack:
        for split, items in listed.items():
            writer = stack.enter_context(shards.writing(names[split], "--output_dir"))
            _write(job, split, items, writer)
            counts = (writer.count, len({item.label for item in items}), len(names[split]))
            log.info("%s: %d images of %d classes, in %d shard(s).", split, *counts)
        files.write_text(job.output_dir / LABELS_NAME, "".join(f"{name}\n" for name in classes))
    log.info("They are in %s. Train with --num_classes=%d.", job.output_dir, len(classes))


def _refuse_folder(error: OSError) -> None:
    raise InputError(f"cannot list {error.filename}: {error.strerror}. Check its permissions.")


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and _is_visible(path.name))


def _splits(job: Conversion) -> dict[str, Path]:
    if not job.folder.is_dir():
        raise InputError(f"{job.folder} is not a folder. Give a folder of class folders.")
    folders = _subfolders(job.folder)
    inner = [{path.name for path in _subfolders(folder)} for folder in folders]
    # A class may be called "train" too, but holds no folders.
    splits = {
        _SPLIT_FOLDERS[folder.name.lower()]: folder
        for folder, names in zip(folders, inner, strict=True)
        if names and folder.name.lower() in _SPLIT_FOLDERS
    }
    for folder in folders if splits else ():
        if folder not in splits.values() and folder.resolve() != job.output_dir.resolve():
            log.warning("%s is passed over; convert it by itself, with --split.", folder)
    if not splits and len(inner) > 1 and len(inner[0]) > 1 and all(x == inner[0] for x in inner):
        log.warning("the classes are %s and its siblings, not the folders in them.", folders[0])
    return splits or {job.split: job.folder}


def _classes(job: Conversion, folders: Sequence[Path]) -> list[str]:
    """Those of an earlier conversion, so that all splits number them alike, or else sorted."""
    found = {
        path.name.strip(): path
        for folder in folders
        for path in _subfolders(folder)
        if path.resolve() != job.output_dir.resolve()
    }
    for name, path in found.items():
        if not name.isprintable() or not name:
            raise InputError(f"{str(path)!r} cannot name a class. Rename the folder.")
    listing = job.output_dir / LABELS_NAME
    if not listing.exists():
        return sorted(found)
    classes = read_labels(listing, "--output_dir")
    if len(set(classes)) < len(classes):
        raise InputError(f"--output_dir: {listing} names a class twice. Correct or remove it.")
    if unknown := sorted(found.keys() - set(classes)):
        raise InputError(
            f"{found[unknown[0]]} is not among the classes in {listing}. Add it at the end of "
            "that file, or choose a new --output_dir."
        )
    return classes


def _items(folder: Path, classes: Sequence[str]) -> list[_Item]:
    """Shuffled, because other programs read the shards in order."""
    labels = {name: label for label, name in enumerate(classes, 1)}
    items = [
        _Item(path, name, labels[name])
        for subfolder in _subfolders(folder)
        if (name := subfolder.name.strip()) in labels
        for path in images_under(subfolder)
    ]
    if not items:
        raise InputError(
            f"{folder} holds no class folders with images. Lay them out as CLASS/IMAGE.jpg."
        )
    return [items[place] for place in np.argsort(shuffle.hash_of(np.arange(len(items))))]


def shard_paths(
    output_dir: Path, split: str, images: Sequence[Path], count: int | None
) -> list[Path]:
    sample = [path.stat().st_size for path in images[:1000] if path.exists()]
    wanted = count or 1 + sum(sample) * len(images) // max(1, len(sample)) // _SHARD_BYTES
    count = min(wanted, len(images))
    paths = [output_dir / f"{split}-{number:05d}-of-{count:05d}" for number in range(count)]
    if stale := sorted(set(output_dir.glob(f"{split}-*")) - set(paths)):
        raise InputError(
            f"--output_dir: {stale[0]} would be read together with the new shards. Remove the "
            f"old {split}-* files, or choose another directory."
        )
    return paths


def _write(job: Conversion, split: str, items: list[_Item], writer: shards.ShardWriter) -> None:
    tasks = (items[at : at + _IMAGES_PER_TASK] for at in range(0, len(items), _IMAGES_PER_TASK))
    done = 0
    with Progress(split.capitalize(), "images", len(items)) as progress:
        for results in workers.map_in_order(_encode_all, tasks, job.num_workers):
            for problem in (result for result in results if isinstance(result, str)):
                if not job.skip_broken:
                    raise InputError(f"{problem}. Replace or remove it, or add --skip_broken.")
                log.warning("%s; skipped.", problem)
            writer.write([result for result in results if isinstance(result, bytes)])
            done += len(results)
            progress.update(done)
    if not writer.count:
        raise InputError(f"none of the {split} images can be read. Check those files.")


def _encode_all(items: Sequence[_Item]) -> list[bytes | str]:
    return list(_encoded(items))


def _encoded(items: Sequence[_Item]) -> Iterator[bytes | str]:
    """For each item, its framed record or what is wrong with it."""
    for item in items:
        try:
            content, kind, (width, height) = load(item.path)
        except BrokenImage as error:
            yield f"{item.path}: {error}"
            continue
        numbers = {"class/label": item.label, "height": height, "width": width, "channels": 3}
        strings = {
            "encoded": content,
            "format": kind.encode(),
            "colorspace": b"RGB",
            "filename": os.fsencode(item.path.name),
            **dict.fromkeys(("class/synset", "class/text"), item.class_name.encode()),
        }
        integers = {f"image/{name}": [number] for name, number in numbers.items()}
        named = {f"image/{name}": string for name, string in strings.items()}
        yield tfrecord.frame(example.encode(integers, {}, named))


def load(path: Path) -> tuple[bytes, str, tuple[int, int]]:
    """Decodes the whole image to check it. JPEG and PNG stay as they are; others become PNG."""
    from PIL import Image, UnidentifiedImageError

    try:
        if not path.is_file() or path.stat().st_size > MAX_IMAGE_BYTES:
            raise BrokenImage(f"it is not a file of at most {MAX_IMAGE_BYTES >> 20} MiB")
        content = path.read_bytes()
    except OSError as error:
        raise BrokenImage(error.strerror) from None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            image = Image.open(io.BytesIO(content), formats=_FORMATS)
            size = image.size
            if size[0] * size[1] > MAX_PIXELS:
                raise ValueError(f"it is over the limit of {MAX_PIXELS:,} pixels")
            image.draft(None, (1, 1))  # A JPEG at an eighth of its size still reads every byte.
            image.load()
            if image.format in ("JPEG", "MPO", "PNG"):
                return content, "PNG" if image.format == "PNG" else "JPEG", size
            if image.mode in ("I", "F"):
                raise ValueError("its 32-bit values have no fixed range")
            # Pillow's own conversion would clip 16-bit values.
            is_deep = image.mode.startswith("I;16")
            plain = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)) if is_deep else image
            plain.convert("RGB").save(converted := io.BytesIO(), "PNG")
            return converted.getvalue(), "PNG", size
    except UnidentifiedImageError:
        raise BrokenImage("it is not an image") from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise BrokenImage(f"it cannot be decoded ({error})") from None
