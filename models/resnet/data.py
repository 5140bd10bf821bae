"""Finds a ResNet job's images: ImageNet-style TFRecords, a small data set, or synthetic data."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.cli.flagset import Flags
from harness.data import channels, records
from harness.data.discovery import FilePatterns
from harness.data.input import Input
from harness.data.schema import Bound, Feature, Schema
from harness.errors import InputError
from harness.models.images.datasets import Role, Split, Synthetic, find_split
from harness.models.resnet.config import BOX_EDGES, IMAGE, LABEL, Form
from harness.storage import placeholders


@dataclass(frozen=True)
class Shards:
    """TFRecord files of encoded images, with the feature names of the usual ImageNet shards."""

    patterns: FilePatterns

    @functools.cached_property
    def size(self) -> int:
        """The number of images, estimated from the first and last shards.

        NVIDIA's code estimates it this way, and its learning-rate schedules depend on the result.
        """
        return channels.count(self.patterns, estimate=True)

    def input(self, batch_size: int, classes: Bound, **settings: Any) -> Input:
        def decode(features: Mapping[str, Any], key: Any) -> Mapping[str, Any]:
            from harness.models.resnet import preprocessing

            return preprocessing.decode_record(features, key, **settings)

        features = (
            Feature(IMAGE, "bytes", Bound(1)),
            Feature(LABEL, "int64", Bound(1), classes, first=1),
            *(Feature(edge, "float", None) for edge in BOX_EDGES),
        )
        return Input(self.patterns, Schema(features, "image/filename"), batch_size, decode)


Images = Synthetic | Shards | Split


def form_of(images: Images) -> Form:
    """Returns the form in which the `model_fn` receives the images of the data source `images`.

    That is the `Layout` (size, channel order and range) of a small data set's raw pixels, "decoded"
    for ImageNet-style shards, which tf.data decodes, or "synthetic" if the graph generates them.
    """
    if isinstance(images, Split):
        return images.layout
    return "synthetic" if isinstance(images, Synthetic) else "decoded"


def read(images: Images, batch_size: int, classes: Bound, **decoding: Any) -> Input:
    """Returns the `Input` that reads `images` in batches.

    Args:
        images: The data source.
        batch_size: The number of images per batch on one rank.
        classes: The number of classes, which the labels are checked against.
        **decoding: Keyword arguments for `preprocessing.decode_record`. Only `Shards` use them.
    """
    if isinstance(images, Shards):
        return images.input(batch_size, classes, **decoding)
    if isinstance(images, Synthetic):
        return images.input(batch_size)
    return images.input(batch_size, classes)


def find_images(flags: Flags, training: bool) -> Images:
    """Returns the source of the training images, or of the evaluation images if not `training`.

    The source is ImageNet-style `Shards` or a small data set's `Split`, in --data_dir. Evaluation
    uses --eval_data_dir instead if that is set. With no directory, a benchmark gets `Synthetic`
    data, and any other job raises `InputError`.
    """
    flag = "--data_dir" if training or not flags.eval_data_dir else "--eval_data_dir"
    directory = flags[flag.removeprefix("--")].value
    if not directory:
        if not flags.benchmark:
            raise InputError(
                f"--mode={flags.mode} needs --data_dir, the directory of the images. Only the "
                "benchmark modes can run on synthetic data."
            )
        return Synthetic(1 if training else flags.max_eval_steps or flags.num_iter)
    if channels.pipe_of(piped := FilePatterns(flag, directory)):
        return Shards(piped)
    folder = Path(directory).expanduser()
    if not folder.is_dir():
        raise InputError(f"{flag}: {directory} is not a local directory. Correct the path.")
    images = images_at(flag, directory, training, flags.image_layout)
    only_train = any(folder.glob("train-*")) and not any(folder.glob("validation-*"))
    if not training and isinstance(images, Shards) and only_train:
        raise InputError(
            f"{flag}: {directory} has train-* shards, but no validation-* shards to evaluate on. "
            "Create them with 'python -m harness.records images FOLDER --split=validation "
            f"--output_dir={directory}', or skip evaluation with --mode=train."
        )
    return images


def images_at(flag: str, place: str, training: bool, order: str) -> Shards | Split:
    """Returns the training or validation images in a directory, or those that a pattern matches.

    The result is a `Split` if the directory holds a small data set of raw pixels, and otherwise
    ImageNet-style `Shards`. No image is decoded yet.

    Args:
        flag: The flag that named `place`, for error messages.
        place: A directory, or a file pattern of shards.
        training: Whether to find the training split, or else the validation split.
        order: The channel order of flattened colour images: "chw", "hwc" or "auto".
    """
    folder, shards = Path(place).expanduser(), "train-*" if training else "validation-*"
    first = min(filter(placeholders.is_file, folder.glob(shards)), default=None)
    if not (first and IMAGE.encode() in b"".join(records.first(str(first), 1))):
        roles: tuple[Role, ...] = ("train",) if training else ("validation", "eval")
        for role in roles:
            if split := find_split(flag, place, role, order):
                return split
    return Shards(FilePatterns(flag, str(folder), shards))
