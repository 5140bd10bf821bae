"""Imports a Hugging Face model as a TensorFlow checkpoint at step 0, with its manifest."""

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
    """Returns the `Model` that can import a Hugging Face model, and the converted weights."""
    for model in registry.models():
        if model.convert and (converted := model.convert(hf)):
            return model, converted
    kind = hf.config.get("model_type") or hf.config.get("architecture")
    raise InputError(
        f"{hf.name} is a {kind!r} model, which cannot be imported. Run 'python -m harness.weights "
        "--help' to see the supported architectures."
    )


def write(model: Model, converted: ConvertedWeights, source: str, store: CheckpointDir) -> None:
    """Writes converted weights into `store` as a checkpoint at step 0.

    The checkpoint gets its final name only after `model` has been restored from it successfully.
    `source` is the imported model's name, for the manifest and for messages.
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
    """Writes `weights` as a temporary checkpoint, and yields its prefix.

    If the `with` block succeeds, the checkpoint is committed to `store` at `step`. Otherwise it is
    deleted.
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
