"""The three splits of a convnet job, from files or synthetic."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.cli.flagset import Flags
from harness.data import channels
from harness.data.arrays import Arrays
from harness.data.discovery import FilePatterns
from harness.errors import InputError
from harness.models.images.datasets import Layout, Role, Split, find_split, record_split

SYNTHETIC_STEPS = 100

_SYNTHETIC_LAYOUT = Layout(28, 28, 1, dtype="float32", white=1)
_SYNTHETIC_EVAL_IMAGES = 10000


class Splits(NamedTuple):
    """The training, validation and test data. Either of the last two stands in for the other."""

    train: Split | None
    validation: Split | None
    eval: Split | None


def find_splits(flags: Flags) -> Splits:
    if flags.synthetic:
        return _synthetic()
    train = _find(flags, "train") if flags.do_train else None
    if flags.do_train and not train:
        raise InputError("training needs data. Give --train, or --synthetic.")
    validation, test = _find(flags, "validation"), _find(flags, "eval")
    splits = Splits(train, validation or test, test or validation)
    shapes = {split.layout.shape: split.data.flag for split in splits if split}
    if not shapes:
        raise InputError("evaluation needs data. Give --eval.")
    if len(shapes) > 1:
        found = " and ".join(f"{shape} in {flag}" for shape, flag in shapes.items())
        raise InputError(f"the splits have images of shape {found}. Give splits of one data set.")
    return splits


def _find(flags: Flags, role: Role) -> Split | None:
    place, order = flags[role].value, flags.image_layout
    if not place:
        return find_split("--train", flags.train, role, order) if flags.train else None
    return split_at(f"--{role}", place, role, order)


def split_at(flag: str, place: str, role: Role, order: str) -> Split:
    if channels.pipe_of(piped := FilePatterns(flag, place)):
        return record_split(piped, order)
    if split := find_split(flag, place, role, order):
        return split
    folder = Path(place).expanduser()
    # The script's flag says what the files are for, whatever their names say.
    if role != "train" and (split := find_split(flag, place, _other(role), order)):
        return split
    if folder.is_dir():
        names = sorted(path.name for path in folder.glob("*.tfrecord*"))
        others = "eval|test|val|t10k" if role == "train" else "train"
        if not names or any(re.search(others, name) for name in names):
            raise InputError(
                f"{flag}: {place} holds no {role}_data.npy, IDX files or {role}.tfrecords. Correct "
                "the path, or name the split's own files."
            )
    return record_split(FilePatterns(flag, place, "*.tfrecord*"), order)


def _other(role: Role) -> Role:
    return "eval" if role == "validation" else "validation"


def _synthetic() -> Splits:
    def split(images: NDArray[Any], labels: NDArray[Any]) -> Split:
        arrays = Arrays("--synthetic", "synthetic data", {"image": images, "label": labels})
        return Split(arrays, _SYNTHETIC_LAYOUT)

    shape, random = _SYNTHETIC_LAYOUT.shape, np.random.default_rng(0)
    noise = split(
        random.random((_SYNTHETIC_EVAL_IMAGES, *shape), np.float32),
        random.integers(0, 9, _SYNTHETIC_EVAL_IMAGES),
    )
    return Splits(split(np.ones((1024, *shape), np.float32), np.ones(1024, int)), noise, noise)
