"""Writes SavedModels into numbered subdirectories, as Estimator's `export_saved_model` does."""

import dataclasses
import logging
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from harness.checkpoints import assets, loading
from harness.checkpoints.loading import Checkpoint
from harness.compat import tf
from harness.errors import HarnessError, first_line
from harness.export import comparison, inference
from harness.export.formats import saved_model
from harness.export.formats.base import Signature
from harness.export.graph.editable import Arrays
from harness.export.sources.noise import SHORTER_SIZES, first_accepted
from harness.spec import Export, NoInferenceGraph, Serving
from harness.storage import atomic, files

log = logging.getLogger(__name__)


def export(
    wanted: Export, checkpoint: Checkpoint, write: Callable[[Path, Path], None] | None = None
) -> Path:
    """Exports a checkpoint as a SavedModel, and returns the new numbered directory.

    Args:
        wanted: Where to export, and the model's inference graph. The directory's number is the
            current time, unless `wanted.version` fixes it; an earlier export of that version is
            replaced.
        checkpoint: The weights to export.
        write: The job's own `write_saved_model(checkpoint_prefix, directory)`, if it has one.
            Without it, the SavedModel is built here, and appears only if its outputs match the
            checkpoint's.
    """
    loading.refuse_unusable_path(wanted.directory, wanted.flag)
    files.make_directory(wanted.directory, wanted.flag)
    last = max(_versions(wanted.directory), default=0)
    target = wanted.directory / str(wanted.version or max(int(time.time()), last + 1))
    try:
        with atomic.replacing(target) as scratch:
            if write:
                write(checkpoint.prefix, scratch)
            else:
                _write(wanted.serving(), checkpoint, scratch, wanted.flag)
                _add_extras(checkpoint, scratch / "assets.extra")
    except tf.errors.OpError as error:
        raise HarnessError(
            f"{wanted.flag}: cannot export {checkpoint.prefix} as a SavedModel: "
            f"{first_line(error)}. The checkpoint is unharmed. Fix the cause of this TensorFlow "
            "error, and run the same command again."
        ) from None
    log.info("Exported a SavedModel to %s", target)
    return target


def rehearse(serving: Serving) -> None:
    """Runs the inference graph with random weights, to find export problems before training.

    `serving` describes the graph and its sample input. Nothing is written.

    Raises:
        NoInferenceGraph: The graph fails on its sample input.
    """
    try:
        with inference.restored(serving, None, "") as model:
            _accepted_sample(serving, model, 2)
    except tf.errors.OpError as error:
        raise NoInferenceGraph(
            f"the model's inference graph fails on its sample input ({first_line(error)})"
        ) from None


def holding(wanted: Export, checkpoint: Checkpoint) -> Path | None:
    """Returns the latest SavedModel's path if it has this checkpoint's weights, or else None.

    It lets a finished run skip exporting the same checkpoint again. `wanted` gives the directory of
    numbered SavedModels, and may name the version to check in place of the latest.
    """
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
    """Copies the run's labels, vocabulary and manifest into the SavedModel's `assets.extra`.

    `folder` is that directory, which this creates. The files are those stored with `checkpoint`,
    and the manifest is copied without its flags. A server receives only the SavedModel directory,
    so these files must be inside it.
    """
    folder.mkdir()
    for name, content in assets.read_all(checkpoint.prefix.parent).items():
        (folder / name).write_bytes(content)
    if manifest := checkpoint.manifest():
        # Exports are shared with other people, and flags can reveal paths, hosts and accounts.
        dataclasses.replace(manifest.masked(), flags={}, evaluated={}).write(folder)


def _versions(directory: Path) -> list[int]:
    return [int(path.name) for path in directory.glob("*") if path.name.isdecimal()]


def _write(serving: Serving, checkpoint: Checkpoint, directory: Path, flag: str) -> None:
    # This graph is saved exactly as it runs here, so it has no oneDNN workarounds. Without them a
    # batch of 1 could be slow, so the samples have 2 and 3 examples.
    with inference.restored(serving, checkpoint, flag, for_saving=True) as model:
        signature = inference.signature(serving, model.inputs, model.outputs)
        signatures = dict.fromkeys(("serving_default", "predict"), signature)
        saved_model.save(model.session, signatures, directory, model.init_op)
        model.session.run(model.init_op or [])
        samples = [_accepted_sample(serving, model, batch) for batch in (2, 3)]
        outputs = [output.op.name for output in model.outputs]
        with saved_model.opened(directory, Signature((), outputs, {})) as run:
            difference = comparison.compare(model.run, run, samples, align=serving.align)
    original = f"the model restored from the checkpoint {checkpoint.prefix}"
    difference.require_within(comparison.TOLERANCE, "the SavedModel", original)


def _accepted_sample(serving: Serving, model: inference.Restored, batch: int) -> Arrays:
    """Returns a sample batch that the model runs on, shortening its variable axes if necessary.

    `serving` makes the sample of `batch` examples, and `model` is its graph in a session. If the
    model fails at every length, the error for the full-length sample is raised.
    """
    whole = serving.sample(batch, np.random.default_rng(batch))

    def shortened(size: int) -> Arrays:
        sample = dict(whole)
        for name, axes in serving.free_axes.items():
            kept = [slice(size if n and n in axes else None) for n in range(whole[name].ndim)]
            sample[name] = whole[name][tuple(kept)]
        return sample

    return first_accepted(model.run, [whole], map(shortened, SHORTER_SIZES))
