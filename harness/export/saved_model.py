"""Writes a SavedModel that appears only once it has been loaded and checked."""

import logging
import time
from pathlib import Path

import numpy as np

from harness import files
from harness.bundle import Export, Serving
from harness.checkpoints import assets, loading
from harness.checkpoints.loading import Checkpoint
from harness.compat import tf
from harness.errors import HarnessError
from harness.export import checking, inference
from harness.export import graph as graphs

log = logging.getLogger(__name__)


def export(wanted: Export, checkpoint: Checkpoint) -> Path:
    """Returns the numbered directory. One of a fixed number replaces an earlier one."""
    loading.refuse_unusable_path(wanted.directory, wanted.flag)
    files.make_directory(wanted.directory, wanted.flag)
    newest = max(_versions(wanted.directory), default=0)
    target = wanted.directory / str(wanted.version or max(int(time.time()), newest + 1))
    try:
        with files.replacing(target) as scratch:
            _write(wanted.serving(), checkpoint, scratch, wanted.flag)
            _add_extras(checkpoint, scratch / "assets.extra")
    except tf.errors.OpError as error:
        raise HarnessError(
            f"{wanted.flag}: cannot write {target}: {error.message.splitlines()[0]}. "
            "Free some space and run again."
        ) from None
    log.info("Exported a SavedModel to %s", target)
    return target


def holding(wanted: Export, checkpoint: Checkpoint) -> Path | None:
    """The latest export, if it has the weights of this checkpoint."""
    path = wanted.directory / str(wanted.version or max(_versions(wanted.directory), default=0))
    try:
        ours = tf.train.NewCheckpointReader(str(checkpoint.prefix))
        theirs = tf.train.NewCheckpointReader(str(path / "variables/variables"))
        for name in theirs.get_variable_to_shape_map():
            if not np.array_equal(ours.get_tensor(name).ravel(), theirs.get_tensor(name).ravel()):
                return None
    except loading.READ_ERRORS:
        return None
    return path


def _add_extras(checkpoint: Checkpoint, folder: Path) -> None:
    """A server gets nothing but this directory, and needs the labels and the vocabulary too."""
    folder.mkdir()
    for name, content in assets.read_all(checkpoint.prefix.parent).items():
        (folder / name).write_bytes(content)
    if manifest := checkpoint.manifest():
        manifest.write(folder)


def _versions(directory: Path) -> list[int]:
    return [int(path.name) for path in directory.glob("*") if path.name.isdecimal()]


def _write(serving: Serving, checkpoint: Checkpoint, directory: Path, flag: str) -> None:
    samples = inference.samples(serving)
    with inference.restored(serving, checkpoint, flag) as model:
        signature = inference.signature(serving, model.inputs, model.outputs)
        signatures = dict.fromkeys(("serving_default", "predict"), signature)
        builder = tf.saved_model.Builder(str(directory))
        builder.add_meta_graph_and_variables(
            model.session, ["serve"], signatures, clear_devices=True, strip_default_attrs=True
        )
        builder.save()
        with tf.Graph().as_default(), graphs.session() as session:
            tf.saved_model.load(session, ["serve"], str(directory))
            names = [output.op.name for output in model.outputs]
            difference = checking.compare(
                model.run, lambda x: graphs.run(session, x, names), samples, align=serving.align
            )
    difference.require_within(checking.TOLERANCE, "the SavedModel")
