"""The hook that broadcasts the chief's variables and lookup tables to all ranks at the start."""

import base64
from collections.abc import Iterator
from typing import Any

from harness.checkpoints.restoring import LoadingScaffold
from harness.cluster.base import Cluster
from harness.compat import Session, Tensor, Variable, tf

# The types of variables that Horovod's broadcast does not take.
_OTHER_TYPES = (tf.string, tf.bfloat16, tf.complex64, tf.complex128, tf.uint32, tf.uint64)


def can_broadcast(variable: Variable) -> bool:
    """Returns whether Horovod's broadcast supports the variable's dtype."""
    return variable.dtype.base_dtype not in _OTHER_TYPES


class BroadcastHook(tf.train.SessionRunHook):
    """Broadcasts the chief's variables and tables to all ranks as soon as `scaffold` loads them.

    It sets `scaffold.after_loading` for that, and must also be among the session's hooks.
    `after_create_session` would be too late, since `local_init_op` may read those variables.
    """

    def __init__(self, cluster: Cluster, scaffold: LoadingScaffold) -> None:
        self._cluster, self._hooks = cluster, cluster.broadcast_hooks()
        scaffold.after_loading = self._broadcast

    def begin(self) -> None:
        # Horovod's hook takes whatever is in this collection.
        listed = tf.get_collection_ref(tf.GraphKeys.GLOBAL_VARIABLES)
        every, listed[:] = list(listed), filter(can_broadcast, listed)
        for hook in self._hooks:
            hook.begin()
        listed[:] = every
        self._others = list(_serialized_state()) if self._cluster.size > 1 else []

    def _broadcast(self, session: Session) -> None:
        for hook in self._hooks:
            hook.after_create_session(session, None)
        for contents, given, restore in self._others:
            own = session.run(contents) if self._cluster.is_chief else []
            sent = self._cluster.gather([base64.b64encode(x).decode() for x in own])[0]
            if not self._cluster.is_chief:
                session.run(restore, {given: list(map(base64.b64decode, sent))})


def _serialized_state() -> Iterator[tuple[list[Tensor], Tensor, Any]]:
    """Builds ops that copy each mutable lookup table, and each variable that Horovod cannot send.

    For each, it yields the string tensors that serialize it, a placeholder for those strings, and
    the op that loads it from that placeholder. The strings are all-gathered, since Horovod's
    broadcast takes neither strings nor shapes that differ between ranks.
    """
    for table in tf.get_collection(tf.GraphKeys.SAVEABLE_OBJECTS):
        if table.specs[0].dtype != tf.variant:  # That would be an iterator.
            with tf.device("/cpu:0"):
                given = tf.placeholder(tf.string, [len(table.specs)])
                values = [tf.io.parse_tensor(given[n], x.dtype) for n, x in enumerate(table.specs)]
                contents = [tf.io.serialize_tensor(part.tensor) for part in table.specs]
                restore = table.restore(values, None)
            yield contents, given, restore
    for variable in tf.global_variables():
        if not can_broadcast(variable):
            with tf.device("/cpu:0"):
                given = tf.placeholder(tf.string, [1])
                value = tf.io.parse_tensor(given[0], variable.dtype.base_dtype)
                contents = [tf.io.serialize_tensor(variable)]
            yield contents, given, tf.group(variable.assign(value))
