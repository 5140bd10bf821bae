"""Gives every rank the chief's variables, and the mutable tables that Horovod leaves out."""

import base64
from typing import Any

from harness.checkpoints.restoring import LoadingScaffold
from harness.cluster.base import Cluster
from harness.compat import Session, tf


class TableBroadcastHook(tf.train.SessionRunHook):
    """They travel as messages, since Horovod takes neither strings nor shapes that differ."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def begin(self) -> None:
        self._tables = []
        for table in tf.get_collection(tf.GraphKeys.SAVEABLE_OBJECTS):
            if self._cluster.size == 1 or table.specs[0].dtype == tf.variant:  # An iterator.
                continue
            with tf.device("/cpu:0"):
                given = tf.placeholder(tf.string, [len(table.specs)])
                values = [tf.io.parse_tensor(given[n], x.dtype) for n, x in enumerate(table.specs)]
                contents = [tf.io.serialize_tensor(part.tensor) for part in table.specs]
                self._tables.append((contents, given, table.restore(values, None)))

    def after_create_session(self, session: Session, coord: Any) -> None:
        for contents, given, restore in self._tables:
            own = session.run(contents) if self._cluster.is_chief else []
            sent = self._cluster.gather([base64.b64encode(x).decode() for x in own])[0]
            if not self._cluster.is_chief:
                session.run(restore, {given: list(map(base64.b64decode, sent))})


class BroadcastHook(tf.train.SessionRunHook):
    """Gives every rank all that the chief has loaded, as soon as the Scaffold has loaded it.

    `after_create_session` would be too late, since `local_init_op` may read those variables.
    """

    def __init__(self, cluster: Cluster, scaffold: LoadingScaffold) -> None:
        self._hooks = [*cluster.broadcast_hooks(), TableBroadcastHook(cluster)]
        scaffold.after_loading = self._broadcast

    def begin(self) -> None:
        for hook in self._hooks:
            hook.begin()

    def _broadcast(self, session: Session) -> None:
        for hook in self._hooks:
            hook.after_create_session(session, None)
