"""Gives every rank the chief's mutable tables, which Horovod's broadcast hook leaves out."""

import base64
from typing import Any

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


def broadcast_hooks(cluster: Cluster) -> list[Any]:
    """For all that a checkpoint holds."""
    return [*cluster.broadcast_hooks(), TableBroadcastHook(cluster)]
