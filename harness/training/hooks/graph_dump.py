"""Writes the training graph to files, for analysis with other tools."""

import logging
from pathlib import Path
from typing import Any

from harness.cluster.base import Cluster
from harness.compat import Session, tf
from harness.graph_edits import onednn
from harness.storage import atomic, files

log = logging.getLogger(__name__)


class GraphDumpHook(tf.train.SessionRunHook):
    """Writes graph.pbtxt and checkpoint_model.meta when the session starts, for --dump_graph."""

    def __init__(self, directory: Path, scaffold: tf.train.Scaffold, cluster: Cluster) -> None:
        self._directory, self._scaffold, self._cluster = directory, scaffold, cluster

    def after_create_session(self, session: Session, coord: Any) -> None:
        self._cluster.from_chief(self._write)

    def _write(self) -> None:
        meta_graph = self._scaffold.saver.export_meta_graph()
        onednn.remove_workarounds(meta_graph.graph_def)
        files.make_directory(self._directory, "--dump_graph")
        atomic.write_text(self._directory / "graph.pbtxt", str(meta_graph.graph_def))
        with atomic.replacing(self._directory / "checkpoint_model.meta") as scratch:
            scratch.write_bytes(meta_graph.SerializeToString())
        log.info("Wrote graph.pbtxt and checkpoint_model.meta in %s.", self._directory)
