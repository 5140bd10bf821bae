"""Reads what a user's `tf.train.Saver` was given, which TensorFlow keeps private."""

from typing import Any


def saver_names(saver: Any) -> dict[str, str] | None:
    """Maps the op name of each variable that a Saver lists to its name in a checkpoint.

    Returns None for a Saver that lists nothing yet, and for anything that is not a Saver.
    """
    import tensorflow as tf
    from tensorflow.python.training.saving import saveable_object_util

    if not isinstance(saver, tf.compat.v1.train.Saver) or not saver._var_list:
        return None
    listed, names = saver._var_list, {}
    if not isinstance(listed, dict):
        listed = saveable_object_util.op_list_to_dict(listed)
    for saveable in saveable_object_util.validate_and_slice_inputs(listed):
        holder = getattr(saveable, "handle_op", saveable.op)
        if isinstance(holder, tf.Tensor):  # Tables have no such tensor.
            names[holder.op.name] = saveable.name
    return names


def saver_of_hook(hook: Any) -> tuple[Any, str]:
    """Returns a `CheckpointSaverHook`'s Saver, or None, and the path prefix of its checkpoints."""
    return hook._saver, str(hook._save_path)
