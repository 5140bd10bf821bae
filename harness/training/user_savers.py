"""Lets a user's own `tf.train.Saver` work without disturbing the checkpoints the harness saves.

It redirects the Saver's files to a subdirectory, and reads its variable names and `max_to_keep`.
"""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

from harness.compat import saver_names, saver_of_hook, tf
from harness.patching import Patch, When
from harness.storage import files

# The subdirectory of the output directory for what the model's own code writes.
MODELS_FOLDER = "model"
_SAVERS_DEFAULT = 5
_RUNS_PREFIX = re.compile(r"model\.ckpt(-\d+)?")

_SAVE = Patch(
    When.TRAINING,
    "tensorflow.compat.v1.train.Saver.save",
    "Until training ends, sends a user's own checkpoints from `OUTPUT_DIR/model.ckpt` to a "
    "subdirectory, where they cannot replace or delete those of the run.",
)


def names_chosen_by(spec: Any, output_dir: Path) -> dict[str, str] | None:
    """Maps each variable's op name to the checkpoint name that the model's own Saver gives it.

    That Saver is the one in the Scaffold of `spec`, the model's `EstimatorSpec`. Failing that, it
    is that of a `CheckpointSaverHook` which writes `model.ckpt` in `output_dir`, or the first in
    the `SAVERS` collection. It returns None if the model has no Saver of its own that lists
    variables.
    """
    hooks = (*spec.training_hooks, *spec.training_chief_hooks)
    of_hooks = [saver_of_hook(hook) for hook in hooks if is_saver_hook(hook)]
    savers = [
        spec.scaffold.saver,
        *(saver for saver, prefix in of_hooks if _is_runs_prefix(prefix, output_dir)),
        *tf.get_collection(tf.GraphKeys.SAVERS),
    ]
    return saver_names(next(filter(None, savers), None))


def number_to_keep(spec: Any, by_flag: int) -> int:
    """Returns how many checkpoints to keep, or 0 to keep all.

    That is `by_flag`, the value of --keep_checkpoint_max, unless the Saver in the Scaffold of the
    `EstimatorSpec` `spec` asks for more. A Saver's default `max_to_keep` of 5 is ignored.
    """
    saver_def = getattr(spec.scaffold.saver, "saver_def", None)
    if saver_def is None or saver_def.max_to_keep == _SAVERS_DEFAULT:
        return by_flag
    return max(by_flag, int(saver_def.max_to_keep)) if by_flag and saver_def.max_to_keep else 0


def is_saver_hook(hook: Any) -> bool:
    """Returns whether a hook is a `CheckpointSaverHook`."""
    return isinstance(hook, tf.train.CheckpointSaverHook)


def redirected(output_dir: Path, is_chief: bool) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which a user's saves to `OUTPUT_DIR/model.ckpt` go to a subdirectory.

    That is `OUTPUT_DIR/model/`. The Saver's files would otherwise replace the checkpoints that the
    harness saves, and its `max_to_keep` delete them. This patches `tf.train.Saver.save`, because a
    hook or a listener of any class may call that. Unless `is_chief`, such a save does nothing.
    """

    def save(
        original: Any, self: Any, sess: Any, save_path: Any, *arguments: Any, **keywords: Any
    ) -> Any:
        if _is_runs_prefix(save_path, output_dir):
            if not is_chief:
                return None
            files.make_directory(output_dir / MODELS_FOLDER, "--output_dir")
            save_path = str(output_dir / MODELS_FOLDER / os.path.basename(os.fsdecode(save_path)))
        return original(self, sess, save_path, *arguments, **keywords)

    return _SAVE.wrapping(save)


def _is_runs_prefix(prefix: Any, output_dir: Path) -> bool:
    path = Path(os.fsdecode(prefix))
    return bool(_RUNS_PREFIX.fullmatch(path.name)) and path.parent.resolve() == output_dir.resolve()
