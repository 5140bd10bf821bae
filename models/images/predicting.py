"""Image files as the inputs of an export, and its class scores as lines of text."""

import glob
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from harness.bundle import Predictor
from harness.cli.flagset import Flags
from harness.compat import Tensor, tf
from harness.data import image_folders
from harness.errors import InputError
from harness.export import graph as graphs
from harness.export.graph import Arrays, Runner


def find_images(place: str) -> list[Path]:
    """Those of a folder, or those that a name or a pattern picks."""
    path = Path(place).expanduser()
    if path.is_dir():
        return image_folders.images_under(path)
    matches = [path] if path.exists() else map(Path, sorted(glob.glob(str(path))))
    return list(filter(image_folders.is_image_name, matches))


def image_loader(
    prepare: Callable[[Tensor], Tensor], input_name: str
) -> Callable[[Sequence[Path]], Iterator[Arrays]]:
    """`prepare` makes a batch of one from an encoded image."""

    def load(paths: Sequence[Path]) -> Iterator[Arrays]:
        with tf.Graph().as_default():
            encoded = tf.placeholder(tf.string, [])
            prepared, session = prepare(encoded), graphs.session()
        for path in paths:
            try:
                yield {input_name: session.run(prepared, {encoded: image_folders.read_image(path)})}
            except (image_folders.BrokenImage, tf.errors.InvalidArgumentError) as error:
                cause = "it cannot be decoded" if isinstance(error, tf.errors.OpError) else error
                raise InputError(f"{path}: {cause}. Give an intact image.") from None

    return load


def image_predictor(prepare: Callable[[Tensor], Tensor], input_name: str, scores: str) -> Predictor:
    load = image_loader(prepare, input_name)

    def answer(run: Runner, flags: Flags, operands: list[str]) -> Iterator[str]:
        listing = flags.labels_file
        labels = dict(
            enumerate(image_folders.read_labels(listing, "--labels_file") if listing else ())
        )
        paths = [path for name in operands for path in find_images(name) or [Path(name)]]
        for path, batch in zip(paths, load(paths), strict=True):
            found = run(batch)[scores].ravel()
            best = np.argsort(-found, kind="stable")[: flags.top].tolist()
            yield "\t".join([str(path), *(f"{labels.get(n, n)} {found[n]:.4f}" for n in best)])

    return Predictor(answer, find_images, load)
