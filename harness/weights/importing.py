"""Imports a Hugging Face model as a TensorFlow checkpoint at step 0.

A manifest is written beside it: a JSON file that names the model and holds its config.
"""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from harness import registry
from harness.checkpoints import assets, loading
from harness.checkpoints.directory import CheckpointDir
from harness.checkpoints.info import ConvertedWeights, HfCheckpoint
from harness.checkpoints.manifest import CheckpointState, Manifest, Unreadable
from harness.compat import tf
from harness.errors import InputError, raising_os_errors
from harness.export import inference
from harness.spec import Model
from harness.version import __version__

log = logging.getLogger(__name__)


def convert(hf: HfCheckpoint) -> tuple[Model, ConvertedWeights]:
    """Converts the weights of the Hugging Face model `hf` to harness's variable names, in memory.

    Returns the first built-in `Model` that supports the architecture, and the converted weights.
    Raises `InputError` if none does.
    """
    for model in registry.models():
        if model.convert and (converted := model.convert(hf)):
            return model, converted
    kind = hf.config.get("model_type") or hf.config.get("architecture")
    raise InputError(
        f"{hf.name} is a {kind!r} model, which cannot be imported. Run 'python -m harness.weights "
        "--help' to see the supported architectures."
    )


def write(model: Model, converted: ConvertedWeights, source: str, store: CheckpointDir) -> None:
    """Writes weights that were converted from Hugging Face's format as a checkpoint at step 0.

    The checkpoint gets its final name only after it has been restored into the model's inference
    graph successfully.

    Args:
        model: The built-in model that the weights belong to.
        converted: The weights, with the config and vocabulary to save beside them.
        source: The Hugging Face model's name, to record with the checkpoint and for messages.
        store: The directory to write to.
    """
    manifest = Manifest(
        model=model.name,
        config=dict(converted.config),
        serving=dict(converted.serving),
        seed=0,
        attempt=0,
        settings={"imported_from": source},
        flags={},
        versions={"harness": __version__, "tensorflow": tf.__version__},
    )
    serving = model.serving(manifest.config, manifest.serving)
    try:
        with (
            staged(store, 0, converted.tensors, manifest) as prefix,
            inference.restored(serving, loading.verify(prefix), source),
        ):
            assets.write(store.path, converted.assets)
    except Unreadable as error:
        raise InputError(
            f"the weights of {source} cannot be imported: {error}. Download the model again, or "
            "import another one."
        ) from None
    size = sum(np.size(tensor) for tensor in converted.tensors.values())
    log.info("Imported %s (%s values) as %s.", source, f"{size:,}", store.prefix(0))


@contextlib.contextmanager
def staged(
    store: CheckpointDir, step: int, weights: Mapping[str, Any], manifest: Manifest | None
) -> Iterator[Path]:
    """Writes a temporary checkpoint, and yields its prefix for the caller to check or add to.

    If the `with` block succeeds, the checkpoint gets its final name. Otherwise it is deleted.

    Args:
        store: The checkpoint directory.
        step: The checkpoint's number, which is also saved as `global_step`.
        weights: The arrays to save, by variable name.
        manifest: The model's name and config, to write as JSON beside the checkpoint, or None.
    """
    loading.refuse_unusable_path(store.path, "--output_dir")
    tensors = {**weights, "global_step": np.int64(step)}
    store.recover()
    prefix = store.stage(step)
    try:
        with tf.device("/cpu:0"), raising_os_errors():
            tf.raw_ops.SaveV2(
                prefix=str(prefix),
                tensor_names=list(tensors),
                shape_and_slices=[""] * len(tensors),
                tensors=list(map(tf.constant, tensors.values())),
            )
        if manifest:
            CheckpointState(manifest, positions={}, best={}).write(prefix)
        yield prefix
        store.commit(step)
    except OSError as error:
        error.filename = error.filename or str(store.path)
        raise
    finally:
        store.discard_staged()
    if manifest:
        manifest.write(store.path)
