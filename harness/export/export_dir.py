"""Estimator's export directory: numbered SavedModels, each checked before it appears."""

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
from harness.export.sources.noise import SHORTER_SIZES
from harness.spec import Export, NoInferenceGraph, Serving
from harness.storage import atomic, files

log = logging.getLogger(__name__)


def export(
    wanted: Export, checkpoint: Checkpoint, write: Callable[[Path, Path], None] | None = None
) -> Path:
    """Returns the numbered directory. One of a fixed number replaces an earlier one.

    `write` is a job's `write_saved_model`.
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
            f"{wanted.flag}: cannot export {checkpoint.prefix}: {first_line(error)}. "
            "The checkpoint is unharmed. Correct that, and run again."
        ) from None
    log.info("Exported a SavedModel to %s", target)
    return target


def rehearse(serving: Serving) -> None:
    """Runs the graph with random weights, so that one that cannot be exported is found early."""
    try:
        with inference.restored(serving, None, "") as model:
            _accepted_sample(serving, model, 2)
    except tf.errors.OpError as error:
        raise NoInferenceGraph(f"its graph fails on its sample ({first_line(error)})") from None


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
        # An export goes to other people, and flags name paths, hosts and accounts.
        dataclasses.replace(manifest.masked(), flags={}, evaluated={}).write(folder)


def _versions(directory: Path) -> list[int]:
    return [int(path.name) for path in directory.glob("*") if path.name.isdecimal()]


def _write(serving: Serving, checkpoint: Checkpoint, directory: Path, flag: str) -> None:
    # The graph is stored as it runs here, so it takes no detours, and batch 1 could be slow.
    with inference.restored(serving, checkpoint, flag, for_saving=True) as model:
        signature = inference.signature(serving, model.inputs, model.outputs)
        keys = ("serving_default", "predict")
        saved_model.save(
            model.session, dict.fromkeys(keys, signature), directory, inference.init_op()
        )
        inference.initialize(model.session)
        samples = [_accepted_sample(serving, model, batch) for batch in (2, 3)]
        outputs = [output.op.name for output in model.outputs]
        with saved_model.opened(directory, Signature((), outputs, {})) as run:
            difference = comparison.compare(model.run, run, samples, align=serving.align)
    original = f"the model restored from the checkpoint {checkpoint.prefix}"
    difference.require_within(comparison.TOLERANCE, "the SavedModel", original)


def _accepted_sample(serving: Serving, model: inference.Restored, batch: int) -> Arrays:
    """A sample that the model runs on, with its free axes shortened if the model limits them."""
    whole, failures = serving.sample(batch, np.random.default_rng(batch)), []
    for size in (None, *SHORTER_SIZES):
        sample = dict(whole)
        for name, axes in serving.free_axes.items():
            kept = [slice(size if n and n in axes else None) for n in range(whole[name].ndim)]
            sample[name] = whole[name][tuple(kept)]
        try:
            model.run(sample)
        except tf.errors.OpError as error:
            failures.append(error)
        else:
            return sample
    raise failures[0]
