"""Finds a checkpoint, and verifies that all of it can be read before a job relies on it."""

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
    """A checkpoint on disk that `verify` has read in full, and what was found in it.

    Attributes:
        prefix: The path prefix of its files.
        step: The value of its `global_step`, or None if it has none.
        shapes: The shape of each tensor, by name.
        dtypes: The dtype of each tensor, by name.
        scalars: The value of each float scalar, by name.
        state: The content of PREFIX.json, or None if another program wrote the checkpoint.
    """

    prefix: Path
    step: int | None
    shapes: dict[str, list[int]]
    dtypes: dict[str, Any]
    scalars: dict[str, float]
    state: CheckpointState | None

    def manifest(self) -> Manifest | None:
        """Returns the `Manifest` (model, config and flags) of the run that wrote the checkpoint.

        It comes from the checkpoint's own .json file, or else from the directory's manifest.json.
        If there is neither, it returns None.
        """
        return self.state.manifest if self.state else read_manifest(self.prefix.parent)

    def describe(self) -> CheckpointInfo:
        """Returns a summary of the checkpoint that a model can read without TensorFlow."""
        manifest = self.manifest()
        stated = (manifest.model, manifest.config, manifest.serving) if manifest else ("", {}, {})
        return CheckpointInfo(str(self.prefix), self.shapes, self.scalars, *stated)


def read_manifest(directory: Path) -> Manifest | None:
    """Returns the run description in `directory`/manifest.json, or None if it is absent or damaged.

    For a damaged file it logs a warning.
    """
    try:
        return Manifest.read(directory)
    except Unreadable as error:
        log.warning("%s, so it is ignored.", error)
        return None


def refuse_unusable_path(path: Path, flag: str) -> None:
    """Raises `InputError` if a checkpoint path has "[" or a backslash in it.

    TensorFlow takes those for glob syntax, and could not read the checkpoint. `flag` is the flag
    that gave the path, for the error message.
    """
    if re.search(r"[\[\\]", str(path)):
        raise InputError(
            f"{flag}: TensorFlow cannot read checkpoints under {path}, because it treats '[' and "
            "'\\' as part of a glob pattern. Rename the directory, or pass a symbolic link whose "
            "path has neither character."
        )


def verify(prefix: Path) -> Checkpoint:
    """Reads every tensor of a checkpoint, which tests its checksum, and returns the `Checkpoint`.

    Raises:
        Unreadable: If a file is missing or damaged, or a variable holds NaN.
        InputError: If permission is denied, or a newer release wrote the checkpoint.
    """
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
            raise InputError(
                f"cannot read {prefix}: permission denied. Give this user read access to the "
                "checkpoint's files."
            ) from None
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
    """Finds the newest checkpoint in a directory that passes verification.

    Args:
        store: The directory.
        flag: The flag that named the directory, for error messages.
        is_synced: Whether a platform copies the directory file by file, so that one incomplete
            checkpoint is not an error.
        before: If set, only checkpoints of earlier steps are considered.

    Returns:
        The checkpoint, or None if there is none, and the steps of newer ones that are damaged.

    Raises:
        InputError: If the directory has checkpoints and all of them are damaged.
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
            log.warning("%s is damaged and is skipped: %s.", store.prefix(step), error)
            damaged.append(step)
    if damaged and not (is_synced and len(damaged) == 1):
        if url_map.stands_for_url(place := str(store.path)):
            raise InputError(
                f"{flag}: the newest checkpoints in {place} are damaged, and older ones were not "
                "downloaded. Move the damaged checkpoints out of that directory and run again, "
                "so that the older ones are tried."
            )
        raise InputError(
            f"{flag}: every checkpoint in {store.path} is damaged. Restore one from a backup, or "
            "move them out of that directory to train from the beginning."
        )
    return None, damaged


def way_back(store: CheckpointDir) -> str:
    """Returns a sentence that tells the user where a diverged run would restart from.

    That is the newest checkpoint in the directory `store` that is not marked as diverged, or else
    the start of training. The caller adds the sentence to a warning.
    """
    sound = store.newest_sound(store.steps())
    place = "the start" if sound is None else f"{store.prefix(sound)}, which is kept"
    return (
        "If you run again with a corrected flag, such as a lower learning rate, training goes "
        f"back to {place}."
    )


def warn_if_diverged(checkpoint: Checkpoint) -> None:
    """Logs a warning if the checkpoint was saved after training had diverged."""
    if checkpoint.state and checkpoint.state.diverged:
        remedy = way_back(CheckpointDir(checkpoint.prefix.parent))
        log.warning("%s was saved after its run diverged. %s", checkpoint.prefix, remedy)


def locate(name: str, flag: str) -> Checkpoint:
    """Finds and verifies the checkpoint that a flag names.

    Args:
        name: A checkpoint's prefix, one of its files, or a directory, of which the newest undamaged
            checkpoint is used.
        flag: The flag that gave the name, for error messages.
    """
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
            f"{flag}: there is no checkpoint at {name} ({prefix}.index is missing). Pass a "
            "checkpoint's prefix, such as DIR/model.ckpt-100, or its directory."
        )
    try:
        return verify(prefix)
    except Unreadable as error:
        raise InputError(
            f"{flag}: {prefix} is damaged: {error}. Pass another checkpoint, or pass the "
            "directory to use its newest undamaged checkpoint."
        ) from None


def describe_step(name: str) -> str:
    """Returns a phrase such as "step 100" for the checkpoint `name`, to use in a log message.

    `name` is a prefix, a directory or a Hugging Face model. The checkpoint is not verified, and if
    it is missing or unreadable the phrase says that the step is unknown.
    """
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
    """Returns a directory's only checkpoint, or else the one that its `checkpoint` file names.

    The result is a prefix or the path of an .index file. If there is no checkpoint, or no way to
    choose among several, it raises an `InputError` that names the command-line flag `flag`.
    """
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
            f"{flag}: {directory} holds {count}. Pass the prefix of the checkpoint to use, such "
            "as DIR/model.ckpt-100."
        )
    return found[0]


def _with_a_stem(directory: Path) -> Path:
    """Returns a usable prefix for a checkpoint whose files are named just .index and .data-*.

    Saving to a prefix that ends in a slash gives such files. A `Path` cannot end in a slash, so the
    files are linked into a temporary directory under another name.
    """
    atexit.register(shutil.rmtree, links := Path(tempfile.mkdtemp()), ignore_errors=True)
    for path in directory.absolute().glob(".*"):
        (links / f"model{path.name}").symlink_to(path)
    return links / "model"


def _v1_pattern(prefix: Path) -> Path:
    """Returns the glob pattern by which TensorFlow reads a sharded V1 checkpoint.

    The prefix of any other checkpoint is returned unchanged.
    """
    stem = Path(V1_SHARD.sub("", str(prefix)))
    shard = min(stem.parent.glob(f"{glob.escape(stem.name)}-?????-of-?????"), default=None)
    if Path(f"{prefix}.index").exists() or not (match := V1_SHARD.search(str(shard))):
        return prefix
    return Path(f"{stem}-?????-of-{match[1]}")


def _exists(prefix: Path) -> bool:
    """Returns whether there is a checkpoint at `prefix`, in the V2 format or the older V1."""
    has_shards = V1_SHARD.search(prefix.name) and any(prefix.parent.glob(prefix.name))
    return Path(f"{prefix}.index").exists() or prefix.is_file() or bool(has_shards)


def read_tensors(checkpoint: Checkpoint, names: Iterable[str]) -> Iterator[tuple[str, Any]]:
    """Yields the name and the value of each of the named tensors in a checkpoint."""
    reader = tf.train.NewCheckpointReader(str(checkpoint.prefix))
    return ((name, reader.get_tensor(name)) for name in names)
