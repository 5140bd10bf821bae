"""Builds the `Feed` of a user's `input_fn`: the tensors that give the model each batch."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from harness.cluster.base import Cluster
from harness.compat import Tensor, side_graph, tf, timestamp
from harness.data import generators, input_fn_shares
from harness.data.input_fn import InputFn
from harness.data.input_fn_graph import InputGraph
from harness.data.pipeline import Feed
from harness.data.streams import Position
from harness.errors import InputError

log = logging.getLogger(__name__)

FEATURES, LABELS = "features", "labels"


def first_batch(returned: Any, flag: str) -> dict[str, Any]:
    """Returns the tensors of one batch under the keys "features" and, if there are any, "labels".

    Args:
        returned: The result of an `input_fn`: features, (features, labels), or a Dataset of either.
            A Dataset gets an iterator that is never initialized, so its tensors serve only to build
            a graph.
        flag: The flag that named the `input_fn`, for the error if the result has another structure.
    """
    if _is_dataset(returned):
        returned = tf.data.make_initializable_iterator(returned).get_next()
    return _named(returned, flag)


@dataclass(frozen=True)
class DatasetFeed(Feed):
    """The batch tensors (`Feed`) of an `input_fn` that returns a Dataset, with their iterator.

    `graph` describes the ops that the `input_fn` built, and `dataset` is the part of its Dataset
    that this rank reads. They are kept so that the iterator can be saved, restored or started
    again.
    """

    graph: InputGraph
    dataset: Any
    iterator: Any
    # In evaluation, the initializer may be fed [ranks, rank], to take only this rank's batches.
    share: Tensor | None = None


class Beginning(NamedTuple):
    """The settings with which a run first built its `input_fn`, which a resumed run must reuse.

    Attributes:
        seed: The base seed of the training input, which is the same on all ranks.
        keeps_own_stream: Whether each rank reads all of its own stream, even if the ranks have the
            same data and would otherwise split one stream among them.
    """

    seed: int
    keeps_own_stream: bool = False


def training_feed(source: InputFn, cluster: Cluster, beginning: Beginning) -> Feed:
    """Calls the user's `input_fn` in the default graph, and returns this rank's batch tensors.

    By default, ranks that would read the same data build the same stream, and take its batches in
    turn. With a Dataset, the input ends on all ranks as soon as it ends on one. It is a collective
    call, so every rank must make it.

    Args:
        source: The `input_fn` and its options.
        cluster: The ranks of the job.
        beginning: The input's seed, and whether each rank must keep a stream of its own.
    """
    context = tf.distribute.InputContext(cluster.size, cluster.rank, cluster.size)
    common = beginning.seed
    takes_turns = False if beginning.keeps_own_stream or cluster.size == 1 else source.takes_turns
    python_seed = common + cluster.rank * (takes_turns is False)

    def build() -> InputGraph:
        with source.python_random.restored_afterwards() as restoring:
            source.python_random.start_training_input(python_seed)
            graph = InputGraph(lambda: source.call(context))
            if graph.has_generator:  # A generator uses the seeded random state later, as it runs.
                restoring.pop_all()
        return graph

    everyone = list(range(cluster.size))
    seed, alike = (
        _rehearse(build, cluster, common) if takes_turns is None else (python_seed, everyone)
    )
    with _seeded(seed), tf.device("/cpu:0"):
        if takes_turns is False:
            graph, peers = build(), [cluster.rank]
        else:
            with generators.captured() as found:
                graph = build()
            peers = [x for x in input_fn_shares.join_peers(graph, cluster) if x in alike]
            peers = input_fn_shares.compare_generators(found, peers, cluster, common)
            peers = everyone if takes_turns else peers
        returned, asked = graph.returned, timestamp()
        if not _is_dataset(returned):
            if source.replays or (len(peers) > 1 and not _is_random(graph)):
                raise InputError(
                    f"{source.flag} returns tensors, whose batches can be neither split among the "
                    "ranks nor replayed on resume. Return the tf.data.Dataset itself. If the "
                    "function already gives each rank its own data, add --nosplit_input instead."
                )
            return _feed(returned, source.flag, asked, tf.no_op())
        if len(peers) > 1:
            log.info(
                "The ranks take turns at one stream: each runs the whole input pipeline and "
                "keeps its share of the batches. If input is slow, shard it in the input_fn with "
                "input_context."
            )
            returned = _in_fixed_order(graph).shard(len(peers), peers.index(cluster.rank))
        elif cluster.size > 1:
            log.info("Each rank reads all of its own stream from %s.", source.flag)
        iterator = tf.data.make_initializable_iterator(returned)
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
        return DatasetFeed(**vars(feed), graph=graph, dataset=returned, iterator=iterator)


def evaluation_feed(
    source: InputFn, max_batches: int, may_repeat: bool, seed: int, threads: int
) -> Feed:
    """Builds the evaluation batches from the user's `input_fn`.

    All ranks build the same stream, and each reads all of it unless `DatasetFeed.share` is fed.

    Args:
        source: The `input_fn`.
        max_batches: The most batches to read, or 0 for all.
        may_repeat: Whether the input will be read more than once, which needs a Dataset.
        seed: The seed of the pipeline, the same on all ranks.
        threads: The number of threads for a parallel pipeline.
    """
    with _seeded(seed), tf.device("/cpu:0"):
        with source.python_random.restored_afterwards():
            source.python_random.start_evaluation_input(seed)
            graph, asked = InputGraph(lambda: source.call(None)), timestamp()
        if not _is_dataset(returned := graph.returned):
            if may_repeat:
                raise InputError(
                    f"--eval_every_steps: {source.flag} returns tensors, which cannot be "
                    "restarted for each evaluation. Return the tf.data.Dataset itself, or remove "
                    "--eval_every_steps."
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


def _rehearse(
    build: Callable[[], InputGraph], cluster: Cluster, common: int
) -> tuple[int, list[int]]:
    """Builds the user's input pipeline in a scratch graph, to find the ranks with the same data.

    Those ranks need the same graph seed, and it must be known before the real pipeline is built,
    because an op's seed is fixed when the op is created. Every rank must call it.

    Args:
        build: Calls the `input_fn` in the default graph.
        cluster: The ranks of the job.
        common: The base seed, which is the same on all ranks.

    Returns:
        This rank's graph seed, and the ranks that seem to read the same data, this one included.
        Ranks with different data get different seeds, unless the pipeline selects elements after a
        shuffle. If the `input_fn` returns tensors, every rank gets its own seed.
    """
    with side_graph().as_default(), _seeded(common):
        tf.train.create_global_step()
        graph = build()
        peers = input_fn_shares.join_peers(graph, cluster)
        # Only running a `py_func` shows whether it picks rows by the rank.
        is_opaque = graph.calls_python and not graph.has_generator and len(peers) > 1
        is_sampled = is_opaque and _is_dataset(graph.returned)
        peers = input_fn_shares.compare_batches(
            lambda: _sample(graph.returned) if is_sampled else [], peers, cluster
        )
    if not _is_dataset(graph.returned):
        return common + cluster.rank, peers
    return common + (0 if input_fn_shares.divides_after_shuffling(graph) else peers[0]), peers


def _sample(dataset: Any) -> list[Any]:
    """Returns the arrays of the Dataset's first batch, so that the ranks can compare their data.

    It reads the batch in a temporary CPU session, after initializing variables and tables. If that
    raises a `tf.errors.OpError`, as an unfed placeholder or an empty Dataset does, it returns an
    empty list.
    """
    iterator = tf.data.make_initializable_iterator(dataset)
    batch = tf.nest.flatten(iterator.get_next(), expand_composites=True)
    with tf.Session(config=tf.ConfigProto(device_count={"GPU": 0})) as session:
        try:
            session.run([tf.global_variables_initializer(), tf.tables_initializer()])
            session.run(iterator.initializer)
            values = session.run(batch)
        except tf.errors.OpError:
            return []
    return [np.asarray(x, object if isinstance(x, bytes) else None) for x in values]


def _is_random(graph: InputGraph) -> bool:
    kinds = [*(op.type for op in graph.ops), *(node.op for node in graph.inner_nodes)]
    return any("Random" in kind or "Shuffle" in kind for kind in kinds)


def _in_fixed_order(graph: InputGraph) -> Any:
    if not graph.waives_order:
        return graph.returned
    options = tf.data.Options()
    options.deterministic = True
    return graph.returned.with_options(options)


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
        raise InputError(
            f"{flag} must give features, or (features, labels), or a Dataset of them, but "
            "returned another structure. Correct its return value."
        )
    named = {key: x for key, x in zip((FEATURES, LABELS), parts, strict=True) if x is not None}
    return dict(tf.nest.map_structure(lambda x: x if tf.is_tensor(x) else tf.constant(x), named))


def _is_dataset(returned: Any) -> bool:
    return hasattr(returned, "element_spec")


def _counter() -> Any:
    """Creates and returns a local int64 variable that starts at 0, to signal the end of the input.

    Its `count_up_to` op raises `OutOfRangeError` at a limit, which ends Estimator's loop.
    """
    local = [tf.GraphKeys.LOCAL_VARIABLES]
    zero = tf.constant(0, tf.int64)
    return tf.Variable(zero, trainable=False, collections=local, name="batches", use_resource=True)


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    graph = tf.get_default_graph()
    own, graph.seed = graph.seed, seed
    try:
        yield
    finally:
        graph.seed = own
