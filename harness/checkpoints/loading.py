"""Finds a checkpoint, and proves that all of it can be read before anything relies on it."""

import atexit
import contextlib
import glob
import logging
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from harness.checkpoints import hub_cache
from harness.checkpoints.directory import CheckpointDir
from harness.checkpoints.info import CheckpointInfo
from harness.checkpoints.manifest import OWN_PREFIX, CheckpointState, Manifest, Unreadable
from harness.compat import tf
from harness.errors import InputError, first_line
from harness.storage import url_map
from harness.storage.run_files import V1_SHARD, prefix_of

log = logging.getLogger(__name__)

READ_ERRORS = (tf.errors.OpError, RuntimeError, IndexError, ValueError)


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose every tensor has been read and found sound."""

    prefix: Path
    step: int | None
    shapes: dict[str, list[int]]
    dtypes: dict[str, Any]
    scalars: dict[str, float]
    # None if another program wrote the checkpoint.
    state: CheckpointState | None

    def manifest(self) -> Manifest | None:
        return self.state.manifest if self.state else read_manifest(self.prefix.parent)

    def describe(self) -> CheckpointInfo:
        manifest = self.manifest()
        stated = (manifest.model, manifest.config, manifest.serving) if manifest else ("", {}, {})
        return CheckpointInfo(str(self.prefix), self.shapes, self.scalars, *stated)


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
    if not _exists(prefix) and not _exists(prefix := _v1_pattern(prefix)):
        raise Unreadable("its .index file is missing")
    try:
        reader = tf.train.NewCheckpointReader(str(prefix))
        shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
        scalars, with_nan = {}, []
        for name, dtype in dtypes.items():
            if dtype == tf.variant:  # A saved iterator, which Python cannot read.
                continue
            value = reader.get_tensor(name)
            if dtype.is_floating and not shapes[name]:
                scalars[name] = float(value)
            # Infinities may be deliberate, as in a mask. The originals' accumulators rightly hold
            # anything after a float16 overflow.
            if dtype.is_floating and not name.endswith("/accum") and np.isnan(value).any():
                with_nan.append(name)
    except READ_ERRORS as error:
        if "Permission denied" in str(error):
            raise InputError(f"cannot read {prefix}: permission denied. Grant access.") from None
        raise Unreadable(first_line(error)) from None
    step = int(reader.get_tensor("global_step")) if shapes.get("global_step") == [] else None
    state = CheckpointState.read(prefix)
    # A user's model may keep a NaN on purpose, and its weights were checked as they were saved.
    if with_nan and not (state and state.manifest.model.startswith(OWN_PREFIX)):
        raise Unreadable(f"{with_nan[0]} is not finite")
    return Checkpoint(prefix, step, shapes, dtypes, scalars, state)


def newest_intact(
    store: CheckpointDir, flag: str, is_synced: bool = False, before: int | None = None
) -> tuple[Checkpoint | None, list[int]]:
    """The newest good checkpoint, if there are any files, and the damaged steps after it.

    In a directory that `is_synced`, any of a checkpoint's files may simply not have arrived.
    """
    refuse_unusable_path(store.path, flag)
    damaged: list[int] = []
    for step in reversed([step for step in store.steps() if before is None or step < before]):
        try:
            checkpoint = verify(store.prefix(step))
            if is_synced and checkpoint.state is None and read_manifest(store.path):
                raise Unreadable("its .json file is missing")
            return checkpoint, damaged
        except Unreadable as error:
            log.warning("%s is damaged and is passed over: %s.", store.prefix(step), error)
            damaged.append(step)
    if damaged and not (is_synced and len(damaged) == 1):
        if url_map.stands_for_url(place := str(store.path)):
            raise InputError(
                f"{flag}: the newest checkpoints in {place} are damaged, and no others were "
                "fetched. Move those out of the store, and the ones before them are tried."
            )
        raise InputError(
            f"{flag}: every checkpoint in {store.path} is damaged. Restore one from a copy, "
            "or move them away to start again."
        )
    return None, damaged


def way_back(store: CheckpointDir) -> str:
    """A sentence on what a diverged run can go back to."""
    sound = store.newest_sound(store.steps())
    place = "the start" if sound is None else f"{store.prefix(sound)}, which is kept"
    return f"With a corrected flag, such as a lower learning rate, training goes back to {place}."


def warn_if_diverged(checkpoint: Checkpoint) -> None:
    if checkpoint.state and checkpoint.state.diverged:
        remedy = way_back(CheckpointDir(checkpoint.prefix.parent))
        log.warning("%s was saved after its run diverged. %s", checkpoint.prefix, remedy)


def locate(name: str, flag: str) -> Checkpoint:
    """Opens a prefix, one of its files, or the newest good checkpoint of a directory."""
    path = Path(name).expanduser()
    refuse_unusable_path(path, flag)
    if path.is_dir():
        if checkpoint := newest_intact(CheckpointDir(path), flag)[0]:
            warn_if_diverged(checkpoint)
            return checkpoint
        path = _only_one(path, flag)
    prefix = _v1_pattern(prefix_of(path))
    if path.suffix == ".meta" and path.is_file() and not _exists(prefix):
        prefix = _v1_pattern(prefix_of(_only_one(path.parent, flag)))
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
    if hub_cache.is_hf_model(name):
        return "weights only, step 0"
    store = CheckpointDir(Path(name).expanduser())
    try:
        if steps := store.steps():
            return f"step {steps[-1]}"
        indexes = sorted(store.path.glob("*.index"))
        reader = tf.train.NewCheckpointReader(str(prefix_of((indexes or [store.path])[0])))
        has_step = reader.has_tensor("global_step")
        return f"step {reader.get_tensor('global_step')}" if has_step else "weights only, step 0"
    except (OSError, *READ_ERRORS):
        return "step unknown: it cannot be read"


def _only_one(directory: Path, flag: str) -> Path:
    """A directory's only checkpoint, or the one that its `checkpoint` file names."""
    if (directory / ".index").is_file():
        return _with_a_stem(directory)
    found = sorted(directory.glob("*.index"))
    if len(found) != 1:
        with contextlib.suppress(*READ_ERRORS):
            stated = tf.train.get_checkpoint_state(str(directory))
            # The path in it may be that of another machine.
            if stated and _exists(named := directory / Path(stated.model_checkpoint_path).name):
                return named
    stems = (_v1_pattern(meta.with_suffix("")) for meta in sorted(directory.glob("*.meta")))
    found = (
        found
        or list(filter(_exists, stems))
        or list(filter(Path.is_file, directory.glob("*.ckpt")))
    )
    if len(found) != 1:
        count = f"{len(found)} checkpoints" if found else "no checkpoint"
        raise InputError(
            f"{flag}: {directory} holds {count}. Give a prefix, such as model.ckpt-100."
        )
    return found[0]


def _with_a_stem(directory: Path) -> Path:
    """A prefix that ends in a slash gives files with no stem, which a `Path` cannot name."""
    atexit.register(shutil.rmtree, links := Path(tempfile.mkdtemp()), ignore_errors=True)
    for path in directory.absolute().glob(".*"):
        (links / f"model{path.name}").symlink_to(path)
    return links / "model"


def _v1_pattern(prefix: Path) -> Path:
    """TensorFlow reads the shards of a V1 checkpoint through a pattern. Any other is as it was."""
    stem = Path(V1_SHARD.sub("", str(prefix)))
    shard = min(stem.parent.glob(f"{glob.escape(stem.name)}-?????-of-?????"), default=None)
    if Path(f"{prefix}.index").exists() or not (match := V1_SHARD.search(str(shard))):
        return prefix
    return Path(f"{stem}-?????-of-{match[1]}")


def _exists(prefix: Path) -> bool:
    """Before TensorFlow 0.12, a checkpoint was one file, or one for each shard."""
    has_shards = V1_SHARD.search(prefix.name) and any(prefix.parent.glob(prefix.name))
    return Path(f"{prefix}.index").exists() or prefix.is_file() or bool(has_shards)


def read_tensors(checkpoint: Checkpoint, names: Iterable[str]) -> Iterator[tuple[str, Any]]:
    reader = tf.train.NewCheckpointReader(str(checkpoint.prefix))
    return ((name, reader.get_tensor(name)) for name in names)
