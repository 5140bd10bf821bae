"""Decides whether an `input_fn`'s evaluation can be split over the ranks with the same results."""

import logging
from typing import Any

from harness.cluster.base import Cluster
from harness.compat import Session, tf
from harness.data.input_fn import InputFn
from harness.data.input_fn_feed import DatasetFeed
from harness.data.input_fn_shares import join_peers
from harness.data.pipeline import Feed
from harness.nn.dependencies import PYTHON_OPS, ancestors, may_write, producers, reachable

log = logging.getLogger(__name__)

_SUMS = ("AssignAdd", "AssignAddVariableOp", "AssignSub", "AssignSubVariableOp")


class Split:
    """Decides from the graph whether the ranks may each evaluate only a part of the batches.

    They may if adding up their metric variables gives the same metrics as one rank would get from
    all batches. `sums` lists those variables, and `feeds` selects this rank's batches.

    Args:
        source: The user's evaluation `input_fn`.
        feed: Its tensors in the evaluation graph.
        spec: The model's `EstimatorSpec`.
        update: The op that updates all metrics.
        cluster: The ranks.
    """

    def __init__(
        self, source: InputFn, feed: Feed, spec: Any, update: Any, cluster: Cluster
    ) -> None:
        self._source, self._feed, self._cluster = source, feed, cluster
        ops = ancestors([update])
        inputs = set(ancestors([feed.examples.op]))
        writes = [op for op in ops if may_write(op) and op not in inputs]
        written = {op.inputs[0].op for op in writes}
        self.sums = [x for x in tf.get_collection(tf.GraphKeys.METRIC_VARIABLES) if x.op in written]
        self._obstacle = self._obstacle_in_graph(spec, ops, writes)
        # The ranks that read the same data as this one. The sums are added up over all ranks.
        self._peers = list(range(cluster.size))
        if isinstance(feed, DatasetFeed) and cluster.size > 1 and source.is_split is not False:
            peers = join_peers(feed.graph, cluster)
            self._peers = self._peers if source.is_split else peers
        self._is_told = False

    def feeds(self, session: Session) -> dict[Any, Any]:
        """Returns the `feed_dict` for the iterator's initializer that selects this rank's batches.

        It is empty if the evaluation cannot be split, so that each rank must read all batches.
        Reset the metric variables in `session` first, since this checks that they start at 0.
        """
        cluster, feed, obstacle = self._cluster, self._feed, self._obstacle
        if cluster.size == 1 or self._source.is_split is False:
            return {}
        if not obstacle and any(x.any() for x in session.run(self.sums)):
            obstacle = "a metric does not start at 0"
        if obstacle and not self._is_told:
            log.info("Every rank evaluates all of %s, because %s.", self._source.flag, obstacle)
        self._is_told = True
        if obstacle or not isinstance(feed, DatasetFeed):
            return {}
        return {feed.share: [len(self._peers), self._peers.index(cluster.rank)]}

    def _obstacle_in_graph(self, spec: Any, ops: list[Any], writes: list[Any]) -> str | None:
        if not isinstance(self._feed, DatasetFeed):
            return "it returns tensors, and not a Dataset"
        sums = {variable.op for variable in self.sums}
        for op in writes:
            is_sum = op.type in _SUMS and op.inputs[0].op in sums
            if not (is_sum and sums.isdisjoint(reachable([op.inputs[1].op], producers))):
                return f"{op.name} does not merely add to a metric"
        if self._source.is_split:
            return None
        if spec.evaluation_hooks or any(op.type in PYTHON_OPS for op in ops):
            return "a hook or a Python op may need to see every batch (--split_eval overrides this)"
        if not self._feed.graph.is_repeatable:
            return "the order of its batches may differ between ranks (--split_eval overrides this)"
        return None
