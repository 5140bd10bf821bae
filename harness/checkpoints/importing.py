"""Writes converted weights as a checkpoint at step 0, with its manifest."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from harness import models
from harness.bundle import Imported, Model, Published, find_model
from harness.checkpoints import assets, loading
from harness.checkpoints.manifest import Manifest, State, Unreadable
from harness.checkpoints.store import Store
from harness.compat import tf
from harness.errors import HarnessError, InputError
from harness.export import inference
from harness.version import __version__

log = logging.getLogger(__name__)


def convert(published: Published) -> tuple[Model, Imported]:
    for model in map(find_model, models.NAMES):
        if model.convert and (imported := model.convert(published)):
            return model, imported
    kind = published.config.get("model_type") or published.config.get("architecture")
    raise InputError(
        f"{published.name} is a {kind!r} model, which cannot be imported. "
        "'python -m harness.weights --help' says which can."
    )


def write(model: Model, imported: Imported, source: str, store: Store) -> None:
    """The checkpoint appears only once the model has been built from it."""
    manifest = Manifest(
        model=model.name,
        config=dict(imported.config),
        serving=dict(imported.serving),
        seed=0,
        attempt=0,
        settings={"imported_from": source},
        flags={},
        versions={"harness": __version__, "tensorflow": tf.__version__},
    )
    serving = model.serving(manifest.config, manifest.serving)
    try:
        with (
            staged(store, 0, imported.tensors, manifest) as prefix,
            inference.restored(serving, loading.verify(prefix), source),
        ):
            assets.write(store.directory, imported.assets)
    except Unreadable as error:
        raise InputError(f"{source}: {error}. Give other weights.") from None
    size = sum(np.size(tensor) for tensor in imported.tensors.values())
    log.info("Imported %s (%s values) as %s.", source, f"{size:,}", store.prefix(0))


@contextlib.contextmanager
def staged(
    store: Store, step: int, weights: Mapping[str, Any], manifest: Manifest | None
) -> Iterator[Path]:
    """Yields the prefix of a new checkpoint, which takes its place if the block succeeds."""
    loading.refuse_unusable_path(store.directory, "--output_dir")
    tensors = {**weights, "global_step": np.int64(step)}
    store.recover()
    prefix = store.stage(step)
    try:
        with tf.device("/cpu:0"):
            tf.raw_ops.SaveV2(
                prefix=str(prefix),
                tensor_names=list(tensors),
                shape_and_slices=[""] * len(tensors),
                tensors=list(map(tf.constant, tensors.values())),
            )
        if manifest:
            State(manifest, positions={}, best={}).write(prefix)
        yield prefix
        store.commit(step)
    except tf.errors.OpError as error:
        raise HarnessError(
            f"cannot write in {store.directory}: {error.message}. Free some space and run again."
        ) from None
    finally:
        store.discard_staged()
    if manifest:
        manifest.write(store.directory)
