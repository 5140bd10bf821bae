"""Finds a convnet job's training, validation and test data, or generates synthetic data."""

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
    """The training, validation and test (`eval`) data of a job. A missing split is None.

    If only one of the validation and test splits exists, `find_splits` puts it in both fields.
    """

    train: Split | None
    validation: Split | None
    eval: Split | None


def find_splits(flags: Flags) -> Splits:
    """Returns the data that --train, --validation and --eval name, or that --synthetic generates.

    A split whose flag is unset is looked for in the --train directory. Raises `InputError` if the
    job lacks the data that it needs, or if the splits' images differ in shape.
    """
    if flags.synthetic:
        return _synthetic()
    train = _find(flags, "train") if flags.do_train else None
    if flags.do_train and not train:
        raise InputError("training needs data. Pass its directory as --train, or use --synthetic.")
    validation, test = _find(flags, "validation"), _find(flags, "eval")
    splits = Splits(train, validation or test, test or validation)
    shapes = {split.layout.shape: split.data.flag for split in splits if split}
    if not shapes:
        raise InputError("evaluation needs data. Pass its directory as --eval.")
    if len(shapes) > 1:
        found = " and ".join(f"{shape} in {flag}" for shape, flag in shapes.items())
        raise InputError(
            f"the splits have images of different shapes: {found}. Point --train, --validation and "
            "--eval at splits of the same data set."
        )
    return splits


def _find(flags: Flags, role: Role) -> Split | None:
    place, order = flags[role].value, flags.image_layout
    if not place:
        return find_split("--train", flags.train, role, order) if flags.train else None
    return split_at(f"--{role}", place, role, order)


def split_at(flag: str, place: str, role: Role, order: str) -> Split:
    """Returns the split at a path that a flag names, or raises `InputError` if there is none.

    Args:
        flag: The flag, for error messages.
        place: A directory, or a TFRecord file or pattern.
        role: Which split is wanted.
        order: The channel order of flattened colour images: "chw", "hwc" or "auto".
    """
    if channels.pipe_of(piped := FilePatterns(flag, place)):
        return record_split(piped, order)
    if split := find_split(flag, place, role, order):
        return split
    folder = Path(place).expanduser()
    # The flag decides what the files are for, so --validation accepts test files, and the reverse.
    other: Role = "eval" if role == "validation" else "validation"
    if role != "train" and (split := find_split(flag, place, other, order)):
        return split
    if folder.is_dir():
        names = sorted(path.name for path in folder.glob("*.tfrecord*"))
        others = "eval|test|val|t10k" if role == "train" else "train"
        if not names or any(re.search(others, name) for name in names):
            raise InputError(
                f"{flag}: {place} holds no {role}_data.npy, IDX files or {role}.tfrecords. Correct "
                f"the path, or set {flag} to a file pattern that matches only the {role} TFRecords."
            )
    return record_split(FilePatterns(flag, place, "*.tfrecord*"), order)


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
