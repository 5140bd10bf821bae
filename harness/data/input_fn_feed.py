"""Feeds the graph from a user's `input_fn`."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from harness.cluster.base import Cluster
from harness.compat import Tensor, tf, timestamp
from harness.data.input_fn import InputFn
from harness.data.input_fn_graph import InputGraph
from harness.data.pipeline import Feed
from harness.data.streams import Position
from harness.errors import InputError

log = logging.getLogger(__name__)

FEATURES, LABELS = "features", "labels"


def first_batch(returned: Any, flag: str) -> dict[str, Any]:
    if _is_dataset(returned):
        returned = tf.data.make_initializable_iterator(returned).get_next()
    return _named(returned, flag)


@dataclass(frozen=True)
class DatasetFeed(Feed):
    """The `Feed` of an `input_fn` that returns a Dataset."""

    graph: InputGraph
    dataset: Any
    iterator: Any
    # In evaluation, the initializer may be fed [ranks, rank], to take only this rank's batches.
    share: Tensor | None = None


def training_feed(source: InputFn, cluster: Cluster, common: int, skipped: int) -> Feed:
    """Unless the code asks for its rank, all ranks make one stream and take its batches in turn.

    That stream has the seed `common`, and begins after `skipped` of this rank's batches.
    """
    context = tf.distribute.InputContext(cluster.size, cluster.rank, cluster.size)
    with _seeded(common + cluster.rank * source.knows_rank), tf.device("/cpu:0"):
        graph, asked = InputGraph(lambda: source.call(context)), timestamp()
        returned = graph.returned
        is_dealt = cluster.size > 1 and not source.knows_rank
        if not _is_dataset(returned):
            if is_dealt or source.replays:
                raise InputError(
                    f"{source.flag} returns tensors, whose batches can be neither dealt out to the "
                    "ranks nor replayed. Return the tf.data.Dataset itself, or take input_context "
                    "and give each rank its own data."
                )
            return _feed(returned, source.flag, asked, tf.no_op())
        if is_dealt:
            log.info("The ranks take turns at one stream. If input is slow, use input_context.")
            returned = returned.shard(cluster.size, cluster.rank)
        iterator = tf.data.make_initializable_iterator(own := returned.skip(skipped))
        with tf.control_dependencies([asked]):
            offered = iterator.get_next_as_optional()
        # One rank that ended alone would leave the others waiting for its gradients.
        ended = cluster.average(tf.cast(~offered.has_value(), tf.float32), "input_ended") > 0
        counter = _counter()
        with tf.control_dependencies([counter.assign(tf.cast(ended, tf.int64))]):
            gate = counter.count_up_to(1)
        with tf.control_dependencies([gate]):
            batch = offered.get_value()
        feed = _feed(batch, source.flag, asked, iterator.initializer)
        return DatasetFeed(**vars(feed), graph=graph, dataset=own, iterator=iterator)


def evaluation_feed(
    source: InputFn, max_batches: int, may_repeat: bool, seed: int, threads: int
) -> Feed:
    """All ranks make one stream from `seed`. Each takes all of it, unless it is given a share."""
    with _seeded(seed), tf.device("/cpu:0"):
        graph, asked = InputGraph(lambda: source.call(None)), timestamp()
        if not _is_dataset(returned := graph.returned):
            if may_repeat:
                raise InputError(
                    f"--eval_every_steps: {source.flag} returns tensors, which cannot begin again. "
                    "Return the tf.data.Dataset itself, or drop the flag."
                )
            counter = _counter()
            gate = counter.count_up_to(max_batches or 2**62)
            return _feed(returned, source.flag, asked, counter.initializer, gate)
        share = tf.placeholder_with_default(tf.constant([1, 0], tf.int64), [2])
        own = returned.take(max_batches or -1).shard(share[0], share[1])
        iterator = tf.data.make_initializable_iterator(graph.on_own_threads(own, threads))
        ends = tf.not_equal(returned.cardinality(), tf.data.INFINITE_CARDINALITY)
        endless = f"{source.flag} repeats without end. Limit it with --max_eval_steps."
        start = tf.group(iterator.initializer, tf.Assert(ends | bool(max_batches), [endless]))
        with tf.control_dependencies([asked]):
            batch = iterator.get_next()
        feed = _feed(batch, source.flag, asked, start)
        return DatasetFeed(**vars(feed), graph=graph, dataset=own, iterator=iterator, share=share)


def _feed(batch: Any, flag: str, asked: Tensor, initializer: Tensor, *gates: Tensor) -> Feed:
    named = _named(batch, flag)
    first = tf.nest.flatten(named[FEATURES])[0]
    shape = first.bounding_shape() if isinstance(first, tf.RaggedTensor) else tf.shape(first)
    with tf.control_dependencies(gates):
        examples = tf.cast(tf.reduce_prod(shape[:1]), tf.int32)
    # With a fixed batch size, `examples` becomes a constant that waits for nothing.
    with tf.control_dependencies(
        [asked, examples, *tf.nest.flatten(first, expand_composites=True)]
    ):
        waited = timestamp() - asked
    with tf.control_dependencies([waited]):
        named = tf.nest.map_structure(tf.identity, named, expand_composites=True)
    position = tf.constant(Position(0), tf.int64)
    return Feed(named, examples, tf.constant(True), position, waited, initializer)


def _named(batch: Any, flag: str) -> dict[str, Any]:
    parts = list(batch) if isinstance(batch, list | tuple) else [batch, None]
    if len(parts) != 2 or parts[0] is None or not tf.nest.flatten(parts[0]):
        raise InputError(f"{flag} must give features, or (features, labels), or a Dataset of them.")
    named = {key: x for key, x in zip((FEATURES, LABELS), parts, strict=True) if x is not None}
    return dict(tf.nest.map_structure(lambda x: x if tf.is_tensor(x) else tf.constant(x), named))


def _is_dataset(returned: Any) -> bool:
    return hasattr(returned, "element_spec")


def _counter() -> Any:
    """Its `count_up_to` ends a loop the way an empty iterator does."""
    local = [tf.GraphKeys.LOCAL_VARIABLES]
    return tf.Variable(tf.constant(0, tf.int64), False, local, name="batches", use_resource=True)


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    graph = tf.get_default_graph()
    own, graph.seed = graph.seed, seed
    try:
        yield
    finally:
        graph.seed = own
