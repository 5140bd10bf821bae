"""Runs an exported image classifier on image files, for `harness.predict`."""

import glob
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from harness.cli.flagset import Flags
from harness.compat import Tensor, tf
from harness.errors import InputError
from harness.export import labels
from harness.export.graph import editable as graphs
from harness.export.graph.editable import Arrays, Runner
from harness.models.images import image_files
from harness.spec import Answer, Predictor


def find_images(place: str) -> list[Path]:
    """Returns the image files that `place` names. It may be a folder, a file or a glob pattern."""
    path = Path(place).expanduser()
    if path.is_dir():
        return image_files.images_under(path)
    matches = [path] if path.exists() else map(Path, sorted(glob.glob(str(path))))
    return list(filter(image_files.is_image_name, matches))


def image_loader(
    prepare: Callable[[Tensor], Tensor], input_name: str
) -> Callable[[Sequence[Path]], Iterator[Arrays]]:
    """Returns a function that loads image files as model inputs, one batch per file.

    The function takes a list of paths, and yields `{input_name: array}` for each. It raises
    `InputError` for a file that cannot be decoded.

    Args:
        prepare: Builds the ops that turn one encoded image into a batch of size 1.
        input_name: The name of the model's input.
    """

    def load(paths: Sequence[Path]) -> Iterator[Arrays]:
        with tf.Graph().as_default():
            encoded = tf.placeholder(tf.string, [])
            prepared, session = prepare(encoded), graphs.session()
        for path in paths:
            try:
                yield {input_name: session.run(prepared, {encoded: image_files.read_image(path)})}
            except (image_files.BrokenImage, tf.errors.InvalidArgumentError) as error:
                cause = "it cannot be decoded" if isinstance(error, tf.errors.OpError) else error
                raise InputError(
                    f"{path}: {cause}. Pass a valid JPEG or PNG file instead."
                ) from None

    return load


def image_predictor(prepare: Callable[[Tensor], Tensor], input_name: str, scores: str) -> Predictor:
    """Returns the `Predictor` with which `harness.predict` prints each image's top classes.

    Args:
        prepare: Builds the ops that turn one encoded image into a batch of size 1.
        input_name: The name of the model's input.
        scores: The name of the output that holds the class scores.
    """
    load = image_loader(prepare, input_name)

    def answer(run: Runner, flags: Flags, operands: list[str]) -> Iterator[Answer]:
        names = labels.read(flags.labels_file) if flags.labels_file else []
        paths = [path for name in operands for path in find_images(name) or [Path(name)]]
        for path, batch in zip(paths, load(paths), strict=True):
            best = labels.top(run(batch)[scores].ravel(), names, flags.top)
            said = (f"{name} {score:.4f}" for name, score in zip(*best.values(), strict=True))
            yield Answer("\t".join([str(path), *said]), {"file": str(path), **best})

    return Predictor(answer, find_images, load)
