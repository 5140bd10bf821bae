"""Converts folders of images, one folder per class, to TFRecord shards with ImageNet's features."""

import collections
import contextlib
import functools
import itertools
import logging
import os
import sys
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from harness.data import shuffle, workers
from harness.data.formats import example, shards, tfrecord
from harness.errors import InputError
from harness.export import labels
from harness.logs.progress import Progress
from harness.models.images.image_files import BrokenImage, OneDepth, images_under, is_visible, load
from harness.storage import atomic

log = logging.getLogger(__name__)


_SPLIT_FOLDERS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
}
_SHARD_BYTES = 128 << 20
_IMAGES_PER_TASK = 32


class _Item(NamedTuple):
    path: Path
    class_name: str
    label: int


class Encoded(NamedTuple):
    """The outcome of converting one image file: its TFRecord bytes, and any problems to report."""

    path: Path
    # None if the image is unusable.
    record: bytes | None
    # The image or the objects that are left out, each with the reason.
    skipped: Sequence[str] = ()
    # The problem that stops the conversion unless --skip_broken is set, followed by a remedy.
    error: str | None = None
    # The `note` and `depth` of the `LoadedImage`.
    note: str | None = None
    depth: int | None = None
    # The number of annotated objects in the record.
    objects: int = 0


@dataclass(frozen=True)
class Target:
    """The flags of `harness.records` that say where and how the TFRecords are written."""

    output_dir: Path
    split: str
    num_shards: int | None
    num_workers: int
    skip_broken: bool
    # Only for detection data sets.
    ignore_exif: bool = False
    scale_each_image: bool = False


def convert(root: Path, job: Target) -> None:
    """Writes the images under `root` as shuffled TFRecord shards, and their classes as labels.txt.

    Args:
        root: Holds one folder per class, or train/ and val/ folders that do.
        job: The output directory, the split's name, and the other options of the conversion.
    """
    splits = _splits(root, job)
    classes = _classes(job, list(splits.values()))
    listed = {split: _items(folder, classes) for split, folder in splits.items()}
    names = {
        split: shard_paths(job.output_dir, split, [item.path for item in items], job.num_shards)
        for split, items in listed.items()
    }
    depths = OneDepth(job.scale_each_image)
    with contextlib.ExitStack() as stack:
        for split, items in listed.items():
            writer = stack.enter_context(shards.writing(names[split], "--output_dir"))
            write_images(split.capitalize(), items, _encode, job, writer, depths)
            if not writer.count:
                raise InputError(
                    f"none of the {split} images can be read. Fix the files that the warnings "
                    "above name."
                )
            counts = (writer.count, len({item.label for item in items}), len(names[split]))
            log.info("%s: %d images of %d classes, in %d shard(s).", split, *counts)
        atomic.write_text(job.output_dir / labels.NAME, "".join(f"{name}\n" for name in classes))
    log.info("The shards are in %s. Train with --num_classes=%d.", job.output_dir, len(classes))


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and is_visible(path.name))


def _splits(root: Path, job: Target) -> dict[str, Path]:
    if not root.is_dir():
        raise InputError(f"{root} is not a folder. Pass a folder that has one subfolder per class.")
    folders = _subfolders(root)
    inner = [{path.name for path in _subfolders(folder)} for folder in folders]
    # A folder named "train" that has no subfolders is a class, not a split.
    splits = {
        _SPLIT_FOLDERS[folder.name.lower()]: folder
        for folder, names in zip(folders, inner, strict=True)
        if names and folder.name.lower() in _SPLIT_FOLDERS
    }
    for folder in folders if splits else ():
        if folder not in splits.values() and folder.resolve() != job.output_dir.resolve():
            log.warning(
                "%s is skipped, because it is not named train or val. To convert it, pass that "
                "folder in a separate command with --split.",
                folder,
            )
    is_nested = len(inner) > 1 and len(inner[0]) > 1 and all(x == inner[0] for x in inner)
    if is_nested and not splits and not (listing := job.output_dir / labels.NAME).exists():
        raise InputError(
            f"{folders[0]} and the folders beside it all have the same subfolders, such as "
            f"{min(inner[0])}, so it is unclear which level holds the classes. If the outer "
            "folders are splits, rename them to train and val. If they are the classes, list their "
            f"names in {listing}, one per line."
        )
    return dict(sorted(splits.items())) or {job.split: root}


def _classes(job: Target, folders: Sequence[Path]) -> list[str]:
    """Returns the class names in label order: those of labels.txt, or else the sorted subfolders.

    Reusing an existing labels.txt keeps the labels the same across separately converted splits. A
    class folder that the file does not list raises `InputError`.

    Args:
        job: The conversion's options. labels.txt is looked for in its output directory.
        folders: The folder of each split, which has one subfolder per class.
    """
    listing = job.output_dir / labels.NAME
    classes = labels.read(listing, "--output_dir") if listing.exists() else []
    if len(set(classes)) < len(classes):
        raise InputError(f"--output_dir: {listing} lists a class twice. Remove the repeated line.")
    found: dict[str, Path] = {}
    for folder in folders:
        for name, path in _class_folders(folder, classes or list(found)).items():
            if not name.isprintable() or not name:
                raise InputError(
                    f"the folder name {str(path)!r} is blank or has unprintable characters, so it "
                    "cannot be a class name. Rename the folder."
                )
            if name != path.name.strip():
                log.warning(
                    "%s is treated as the class %s, whose name differs only in case.", path, name
                )
            if path.resolve() != job.output_dir.resolve():
                found.setdefault(name, path)
    if not listing.exists():
        return sorted(found)
    if unknown := sorted(found.keys() - set(classes)):
        raise InputError(
            f"the folder {found[unknown[0]]} is not among the classes in {listing}. Add its name "
            "as the last line of that file, or choose a new --output_dir."
        )
    return classes


def _class_folders(folder: Path, known: Sequence[str]) -> dict[str, Path]:
    """Returns a dictionary from class name to subfolder, for the subfolders of a split's `folder`.

    `known` holds the class names from labels.txt or from another split. A subfolder whose name
    differs from one of them only in case belongs to that class, unless another subfolder has the
    exact name. Any other subfolder is a class of its own name.
    """

    def plain(name: str) -> str:
        return unicodedata.normalize("NFC", name).casefold()

    own: dict[str, Path] = {}
    for path in _subfolders(folder):
        if (other := own.setdefault(path.name.strip(), path)) != path:
            raise InputError(
                f"the class folders {str(other)!r} and {str(path)!r} differ only in spaces. Merge "
                "them, or rename one."
            )
    absent = {plain(name): name for name in known if name not in own}
    return {name if name in known else absent.pop(plain(name), name): x for name, x in own.items()}


def _items(folder: Path, classes: Sequence[str]) -> list[_Item]:
    """Returns the path, class name and label of each image in the class subfolders of `folder`.

    A label is the class's position in `classes`, counted from 1. The list is shuffled, always in
    the same way, because other programs read shards in order.
    """
    numbers = {name: label for label, name in enumerate(classes, 1)}
    items = [
        _Item(path, name, numbers[name])
        for name, subfolder in _class_folders(folder, classes).items()
        if name in numbers
        for path in images_under(subfolder)
    ]
    if not items:
        raise InputError(
            f"{folder} holds no class folders with images. Put each image in a subfolder that is "
            "named after its class, as in CLASS/IMAGE.jpg."
        )
    return [items[place] for place in np.argsort(shuffle.hash_of(np.arange(len(items))))]


def shard_paths(
    output_dir: Path, split: str, images: Sequence[Path], count: int | None
) -> list[Path]:
    """Returns the paths of the TFRecord shards to write, named SPLIT-00000-of-0000N.

    Raises `InputError` if the directory has other SPLIT-* files, which the new shards would not
    overwrite, and which training would therefore read too.

    Args:
        output_dir: The directory of the shards.
        split: The prefix of their file names.
        images: The image files that they will hold.
        count: The number of shards, or None for about one per 128 MiB.
    """
    sample = [path.stat().st_size for path in images[:1000] if path.exists()]
    wanted = count or 1 + sum(sample) * len(images) // max(1, len(sample)) // _SHARD_BYTES
    count = min(wanted, len(images))
    paths = [output_dir / f"{split}-{number:05d}-of-{count:05d}" for number in range(count)]
    if stale := sorted(set(output_dir.glob(f"{split}-*")) - set(paths)):
        raise InputError(
            f"--output_dir: {stale[0]} is left from an earlier conversion, and would be read "
            f"together with the new shards. Remove the old {split}-* files, or choose another "
            "directory."
        )
    return paths


def write_images(
    title: str,
    images: Sequence[Any],
    encode: Callable[[Any], Encoded],
    job: Target,
    writer: shards.ShardWriter,
    depths: OneDepth,
    max_warnings: int = sys.maxsize,
) -> tuple[int, int]:
    """Converts images to records in worker processes, and writes the records in order.

    Args:
        title: The title of the progress bar.
        images: The arguments for `encode`, one for each image.
        encode: Converts one image. It must be picklable.
        job: Gives the number of workers, and whether broken images are skipped.
        writer: The shards to write to.
        depths: Checks the bit depth of each 16-bit image.
        max_warnings: The largest number of skipped images and objects to warn about.

    Returns:
        The number of objects written, and the number of images and objects skipped.
    """
    tasks = (images[at : at + _IMAGES_PER_TASK] for at in range(0, len(images), _IMAGES_PER_TASK))
    results = workers.map_in_order(functools.partial(_encode_all, encode), tasks, job.num_workers)
    objects = skipped = 0
    notes = collections.Counter[str | None]()
    with Progress(title, "images", len(images)) as progress:
        for done, result in enumerate(itertools.chain.from_iterable(results), 1):
            if result.error and not job.skip_broken:
                raise InputError(f"{result.error}, or add --skip_broken.")
            depths.check(result.path, result.depth)
            for problem in result.skipped[: max(0, max_warnings - skipped)]:
                log.warning("%s; skipped.", problem)
            objects, skipped = objects + result.objects, skipped + len(result.skipped)
            notes[result.note] += 1
            writer.write([result.record] if result.record else [])
            progress.update(done)
    for note in filter(None, notes):
        log.warning("in %d image(s), %s.", notes[note], note)
    return objects, skipped


def _encode_all(encode: Callable[[Any], Encoded], images: Sequence[Any]) -> list[Encoded]:
    return list(map(encode, images))


def _encode(item: _Item) -> Encoded:
    try:
        content, kind, (width, height), _, note, depth = load(item.path)
    except BrokenImage as error:
        problem = f"{item.path}: {error}"
        return Encoded(item.path, None, [problem], f"{problem}. Replace or remove the file")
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
    record = tfrecord.frame(example.encode(integers, {}, named))
    return Encoded(item.path, record, note=note, depth=depth)
