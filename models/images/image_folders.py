"""Turns folders of images, one folder a class, into shards in ImageNet's record layout."""

import collections
import contextlib
import logging
import os
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from harness.data import shuffle, workers
from harness.data.formats import example, shards, tfrecord
from harness.errors import InputError
from harness.export import labels
from harness.logs.progress import Progress
from harness.models.images.image_files import (
    BrokenImage,
    OneDepth,
    images_under,
    is_visible,
    load,
)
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


class _Encoded(NamedTuple):
    """An item's framed record, and what was done to its image."""

    record: bytes
    path: Path
    note: str | None
    depth: int | None


@dataclass(frozen=True)
class Conversion:
    """The folder to convert, and the flags that say how."""

    folder: Path
    output_dir: Path
    split: str
    num_shards: int | None
    num_workers: int
    skip_broken: bool
    scale_each_image: bool = False


def convert(job: Conversion) -> None:
    splits = _splits(job)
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
            _write(job, split, items, writer, depths)
            counts = (writer.count, len({item.label for item in items}), len(names[split]))
            log.info("%s: %d images of %d classes, in %d shard(s).", split, *counts)
        atomic.write_text(job.output_dir / labels.NAME, "".join(f"{name}\n" for name in classes))
    log.info("They are in %s. Train with --num_classes=%d.", job.output_dir, len(classes))


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and is_visible(path.name))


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
    is_nested = len(inner) > 1 and len(inner[0]) > 1 and all(x == inner[0] for x in inner)
    if is_nested and not splits and not (listing := job.output_dir / labels.NAME).exists():
        raise InputError(
            f"{folders[0]} and the folders beside it each hold the same folders, such as "
            f"{min(inner[0])}, so either may be the classes. If the outer ones are splits, call "
            f"them train and val. If they are the classes, list them in {listing}, one a line."
        )
    return dict(sorted(splits.items())) or {job.split: job.folder}


def _classes(job: Conversion, folders: Sequence[Path]) -> list[str]:
    """Those of an earlier conversion, so that all splits number them alike, or else sorted."""
    listing = job.output_dir / labels.NAME
    classes = labels.read(listing, "--output_dir") if listing.exists() else []
    if len(set(classes)) < len(classes):
        raise InputError(f"--output_dir: {listing} names a class twice. Correct or remove it.")
    found: dict[str, Path] = {}
    for folder in folders:
        for name, path in _class_folders(folder, classes or list(found)).items():
            if not name.isprintable() or not name:
                raise InputError(f"{str(path)!r} cannot name a class. Rename the folder.")
            if name != path.name.strip():
                log.warning("%s is taken for the class %s.", path, name)
            if path.resolve() != job.output_dir.resolve():
                found.setdefault(name, path)
    if not listing.exists():
        return sorted(found)
    if unknown := sorted(found.keys() - set(classes)):
        raise InputError(
            f"{found[unknown[0]]} is not among the classes in {listing}. Add it at the end of "
            "that file, or choose a new --output_dir."
        )
    return classes


def _class_folders(folder: Path, known: Sequence[str]) -> dict[str, Path]:
    """By class. A name that is a known one but for its case is that one, unless both are here."""

    def plain(name: str) -> str:
        return unicodedata.normalize("NFC", name).casefold()

    own: dict[str, Path] = {}
    for path in _subfolders(folder):
        if (other := own.setdefault(path.name.strip(), path)) != path:
            raise InputError(
                f"{str(other)!r} and {str(path)!r} differ only in spaces. Merge or rename them."
            )
    absent = {plain(name): name for name in known if name not in own}
    return {name if name in known else absent.pop(plain(name), name): x for name, x in own.items()}


def _items(folder: Path, classes: Sequence[str]) -> list[_Item]:
    """Shuffled, because other programs read the shards in order."""
    numbers = {name: label for label, name in enumerate(classes, 1)}
    items = [
        _Item(path, name, numbers[name])
        for name, subfolder in _class_folders(folder, classes).items()
        if name in numbers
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


def _write(
    job: Conversion, split: str, items: list[_Item], writer: shards.ShardWriter, depths: OneDepth
) -> None:
    tasks = (items[at : at + _IMAGES_PER_TASK] for at in range(0, len(items), _IMAGES_PER_TASK))
    done, notes = 0, collections.Counter[str | None]()
    with Progress(split.capitalize(), "images", len(items)) as progress:
        for results in workers.map_in_order(_encode_all, tasks, job.num_workers):
            encoded = [result for result in results if isinstance(result, _Encoded)]
            for each in encoded:
                depths.check(each.path, each.depth)
                notes[each.note] += 1
            for problem in (result for result in results if isinstance(result, str)):
                if not job.skip_broken:
                    raise InputError(f"{problem}. Replace or remove it, or add --skip_broken.")
                log.warning("%s; skipped.", problem)
            writer.write([each.record for each in encoded])
            done += len(results)
            progress.update(done)
    warn_of_changes(notes)
    if not writer.count:
        raise InputError(f"none of the {split} images can be read. Check those files.")


def warn_of_changes(notes: Mapping[str | None, int]) -> None:
    for note, count in notes.items():
        if note:
            log.warning("in %d image(s), %s.", count, note)


def _encode_all(items: Sequence[_Item]) -> list[_Encoded | str]:
    return list(_encoded(items))


def _encoded(items: Sequence[_Item]) -> Iterator[_Encoded | str]:
    """For each item, its record, or what is wrong with it."""
    for item in items:
        try:
            content, kind, (width, height), _, note, depth = load(item.path)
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
        yield _Encoded(tfrecord.frame(example.encode(integers, {}, named)), item.path, note, depth)
