"""Finds a checkpoint, and proves that all of it can be read before anything relies on it."""

import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from harness.bundle import Found
from harness.checkpoints import hub_cache
from harness.checkpoints.manifest import Manifest, State, Unreadable
from harness.checkpoints.store import Store, prefix_of
from harness.compat import tf
from harness.errors import InputError
from harness.storage import aliases

log = logging.getLogger(__name__)

READ_ERRORS = (tf.errors.OpError, RuntimeError, IndexError, ValueError)


@dataclass(frozen=True)
class Checkpoint:
    prefix: Path
    step: int | None
    shapes: dict[str, list[int]]
    dtypes: dict[str, Any]
    scalars: dict[str, float]
    # None if another program wrote the checkpoint.
    state: State | None

    def manifest(self) -> Manifest | None:
        return self.state.manifest if self.state else read_manifest(self.prefix.parent)

    def describe(self) -> Found:
        manifest = self.manifest()
        stated = (manifest.model, manifest.config, manifest.serving) if manifest else ("", {}, {})
        return Found(str(self.prefix), self.shapes, self.scalars, *stated)


def read_manifest(directory: Path) -> Manifest | None:
    try:
        return Manifest.read(directory)
    except Unreadable as error:
        log.warning("%s, so it is ignored.", error)
        return None


def refuse_unusable_path(path: Path, flag: str) -> None:
    if re.search(r"[\[\\]", str(path)):
        raise InputError(
            f"{flag}: TensorFlow cannot read checkpoints under {path}, because it takes '[' and "
            "'\\' for a pattern. Rename it, or give a symbolic link to it."
        )


def verify(prefix: Path) -> Checkpoint:
    """Reads every tensor, which tests its checksum. Raises `Unreadable`."""
    if not _exists(prefix):
        raise Unreadable("its .index file is missing")
    try:
        reader = tf.train.NewCheckpointReader(str(prefix))
        shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
        scalars = {}
        for name, dtype in dtypes.items():
            value = reader.get_tensor(name)
            if dtype.is_floating and not shapes[name]:
                scalars[name] = float(value)
            # The originals' accumulators rightly hold infinities after a float16 overflow.
            if dtype.is_floating and not name.endswith("/accum") and not np.isfinite(value).all():
                raise Unreadable(f"{name} is not finite")
    except READ_ERRORS as error:
        if "Permission denied" in str(error):
            raise InputError(f"cannot read {prefix}: permission denied. Grant access.") from None
        raise Unreadable(str(error).splitlines()[0][:200].rstrip(". ")) from None
    step = int(reader.get_tensor("global_step")) if shapes.get("global_step") == [] else None
    return Checkpoint(prefix, step, shapes, dtypes, scalars, State.read(prefix))


def newest_intact(
    store: Store, flag: str, is_synced: bool = False
) -> tuple[Checkpoint | None, list[int]]:
    """The newest good checkpoint, if there are any files, and the damaged steps after it.

    In a directory that `is_synced`, any of a checkpoint's files may simply not have arrived.
    """
    refuse_unusable_path(store.directory, flag)
    damaged: list[int] = []
    for step in reversed(store.steps()):
        try:
            checkpoint = verify(store.prefix(step))
            if is_synced and checkpoint.state is None and read_manifest(store.directory):
                raise Unreadable("its .json file is missing")
            return checkpoint, damaged
        except Unreadable as error:
            log.warning("%s is damaged and is passed over: %s.", store.prefix(step), error)
            damaged.append(step)
    if damaged and not (is_synced and len(damaged) == 1):
        if aliases.stands_for_url(place := str(store.directory)):
            raise InputError(
                f"{flag}: the newest checkpoints in {place} are damaged, and no others were "
                "fetched. Move those out of the store, and the ones before them are tried."
            )
        raise InputError(
            f"{flag}: every checkpoint in {store.directory} is damaged. Restore one from a copy, "
            "or move them away to start again."
        )
    return None, damaged


def locate(name: str, flag: str) -> Checkpoint:
    """Opens a prefix, one of its files, or the newest good checkpoint of a directory."""
    path = Path(name).expanduser()
    refuse_unusable_path(path, flag)
    if path.is_dir():
        if checkpoint := newest_intact(Store(path), flag)[0]:
            return checkpoint
        indexes = sorted(path.glob("*.index"))
        if len(indexes) != 1:
            found = f"{len(indexes)} checkpoints" if indexes else "no checkpoint"
            raise InputError(
                f"{flag}: {path} holds {found}. Give a prefix, such as model.ckpt-100."
            )
        path = indexes[0]
    prefix = prefix_of(path)
    if not _exists(prefix):
        raise InputError(
            f"{flag}: there is no checkpoint at {name} ({prefix}.index is missing). "
            "Give a checkpoint's prefix or its directory."
        )
    try:
        return verify(prefix)
    except Unreadable as error:
        raise InputError(
            f"{flag}: {prefix} is damaged: {error}. Give another checkpoint, or give its "
            "directory to use the newest good one."
        ) from None


def describe_step(name: str) -> str:
    """The step of a checkpoint that will not be used, and so need not be verified or exist."""
    if hub_cache.is_published(name):
        return "weights only, step 0"
    store = Store(Path(name).expanduser())
    try:
        if steps := store.steps():
            return f"step {steps[-1]}"
        indexes = sorted(store.directory.glob("*.index"))
        reader = tf.train.NewCheckpointReader(str(prefix_of((indexes or [store.directory])[0])))
        has_step = reader.has_tensor("global_step")
        return f"step {reader.get_tensor('global_step')}" if has_step else "weights only, step 0"
    except (OSError, *READ_ERRORS):
        return "step unknown: it cannot be read"


def _exists(prefix: Path) -> bool:
    """Before TensorFlow 0.12, a checkpoint was one file."""
    return Path(f"{prefix}.index").exists() or prefix.is_file()


def read_tensors(checkpoint: Checkpoint, names: Iterable[str]) -> Iterator[tuple[str, Any]]:
    reader = tf.train.NewCheckpointReader(str(checkpoint.prefix))
    return ((name, reader.get_tensor(name)) for name in names)
