"""Writes a checkpoint's weights without optimizer state, as a checkpoint or for Hugging Face."""

import logging
import shutil
from pathlib import Path

import numpy as np

from harness import registry
from harness.checkpoints import assets, hub, loading
from harness.checkpoints.directory import CheckpointDir
from harness.checkpoints.info import ConvertedWeights
from harness.cli.flagset import Flags
from harness.compat import tf
from harness.errors import InputError
from harness.export import inference
from harness.storage import atomic, files, lock
from harness.storage.run_files import meta_graph_of
from harness.weights import importing, inspecting

log = logging.getLogger(__name__)


def strip(name: str, store: CheckpointDir) -> None:
    """Copies a checkpoint without its optimizer slots and counters, except for the global step.

    The vocabulary and other files that describe the model are copied too.

    Args:
        name: The checkpoint to read: a prefix, a directory, or a Hugging Face model.
        store: The directory to write the smaller checkpoint to.
    """
    checkpoint = inspecting.open_named(name)
    kept = inspecting.weight_names(checkpoint)
    tensors, step = dict(loading.read_tensors(checkpoint, kept)), checkpoint.step or 0
    with (
        lock.exclusive(store.path, "--output_dir"),
        importing.staged(store, step, tensors, checkpoint.manifest()) as prefix,
    ):
        # Without a manifest, only the graph says what the weights compute.
        if not checkpoint.manifest() and (graph := meta_graph_of(checkpoint.prefix)).is_file():
            shutil.copyfile(graph, meta_graph_of(prefix))
        assets.write(store.path, assets.read_all(checkpoint.prefix.parent))
        for path in () if checkpoint.manifest() else assets.companions(checkpoint.prefix.parent):
            if not (store.path / path.name).exists():
                shutil.copyfile(path, store.path / path.name)
    dropped = len(checkpoint.shapes.keys() - {*kept, "global_step"})
    log.info(
        "Wrote %s with %d weights. Left out %d optimizer slots and counters.",
        store.prefix(step),
        len(kept),
        dropped,
    )


def export(name: str, flags: Flags, folder: Path) -> None:
    """Writes a checkpoint as a Hugging Face model, or raises `InputError` if it is not supported.

    Args:
        name: The checkpoint's prefix or directory.
        flags: The parsed command line, which may supply the config, vocabulary or class names.
        folder: The new or empty directory to write the weights, config and tokenizer files to.
    """
    checkpoint = inspecting.open_named(name)
    found = checkpoint.describe()
    for model in registry.models(found.model):
        if model.publish and (described := model.recognise(found, flags)):
            break
    else:
        raise InputError(
            f"{checkpoint.prefix} is not a checkpoint of a model that can be exported to Hugging "
            "Face's format. To export it as a graph, use 'python -m harness.freeze'."
        )
    serving = model.serving(*described)
    # Restoring the weights into the model checks that the config matches the checkpoint.
    with inference.restored(serving, checkpoint, "the checkpoint") as restored:
        weights = restored.session.run({x.op.name: x for x in tf.global_variables()})
    carried = assets.read(checkpoint.prefix.parent, serving.assets)
    tensors, others = model.publish(ConvertedWeights(*described, weights, carried))
    files.make_directory(folder.parent, "--output_dir")
    with atomic.replacing(folder.resolve()) as scratch:
        hub.write(scratch, tensors, others)
    size = sum(map(np.size, tensors.values()))
    log.info("Exported %s (%s values) to %s.", checkpoint.prefix, f"{size:,}", folder)
