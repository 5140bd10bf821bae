"""Ops that save and restore a user's tf.data iterator, with the seeds of its later shuffles."""

from typing import Any

from harness.compat import Session, Tensor, iterator_handle, reroute, tf
from harness.data.input_fn_feed import DatasetFeed
from harness.nn.dependencies import ancestors

# What SerializeIterator does about state in a pipeline's functions.
_IGNORE, _FAIL = 1, 2


class IteratorState:
    """Saves and restores the iterator of a `DatasetFeed`.

    A `shuffle` takes each epoch's order from a seed generator. Once the shuffle has yielded an
    epoch's last element, TensorFlow leaves that generator out of the saved state, even while later
    stages, such as `prefetch`, still hold elements of the epoch. A run that resumed from such a
    state would shuffle its later epochs differently from an uninterrupted run. So each such
    generator is shared with a helper iterator, which is never read, and is saved through it.

    Creating it adds ops to the default graph and rewires those shuffles. Initialize the iterator
    with this object's `initializer`.

    Args:
        feed: The Dataset of a user's `input_fn`, with its iterator.
        threads: The size of the pipeline's own thread pool, if it has parallel stages.
    """

    def __init__(self, feed: DatasetFeed, threads: int) -> None:
        with tf.device("/cpu:0"):
            start = feed.iterator.make_initializer(feed.graph.on_own_threads(feed.dataset, threads))
            shuffles = sorted(filter(_may_run_out, ancestors([start])), key=lambda op: op.name)
            keepers = [_share_generator(op, start) for op in shuffles]
            self.initializer = tf.group(start, [ready for _, ready in keepers])
            own, others = iterator_handle(feed.iterator), [handle for handle, _ in keepers]
            self._own = {x: _serialized(own, _FAIL if x else _IGNORE) for x in (True, False)}
            self._others = [_serialized(handle, _FAIL) for handle in others]
            self._parts = tf.placeholder(tf.string, [None])
            self._joined = tf.io.serialize_tensor(self._parts)
            self._given = tf.placeholder(tf.string, [])
            parts = tf.io.parse_tensor(self._given, tf.string)
            self._restore = _deserialize(own, parts[0])
            # The helpers come second, since restoring an iterator advances its seed generators.
            with tf.control_dependencies([self._restore]):
                rest = [_deserialize(handle, parts[n]) for n, handle in enumerate(others, 1)]
            self._restore = tf.group(self._restore, rest)
            self.has_more = feed.iterator.get_next_as_optional().has_value()

    def save(self, session: Session, only_if_whole: bool) -> bytes:
        """Returns the iterator's serialized state, for `restore`.

        TensorFlow cannot save the state of stateful ops in the pipeline's functions, such as a
        random op in a `map`. If there are any, it raises `tf.errors.OpError` when `only_if_whole`
        is true, and otherwise saves the iterator without their state.
        """
        while True:
            before, own = session.run(self._others), session.run(self._own[only_if_whole])
            if before == session.run(self._others):  # Prefetching may have begun another pass.
                return bytes(session.run(self._joined, {self._parts: [own, *before]}))

    def restore(self, session: Session, content: bytes) -> None:
        """Restores the iterator from bytes that `save` returned."""
        session.run(self._restore, {self._given: content})


def _may_run_out(op: Any) -> bool:
    """Returns whether `op` is a `shuffle` that reshuffles each epoch, with no `repeat` after it.

    Only a `repeat` that reads the shuffle directly counts. Once such a shuffle's elements run out,
    TensorFlow leaves its seed generator out of the iterator's saved state, so it must be saved
    separately.
    """
    if op.type != "ShuffleDataset" or not op.get_attr("reshuffle_each_iteration"):
        return False
    return any(reader.type != "RepeatDataset" for reader in op.outputs[0].consumers())


def _share_generator(shuffle: Any, start: Any) -> tuple[Tensor, Any]:
    """Replaces a `ShuffleDataset` op with one whose seed generator a helper iterator shares.

    TensorFlow leaves the generator out of the saved state once the shuffle's elements run out.
    Saving the helper, which is never read, keeps it.

    Args:
        shuffle: The op to replace in the default graph.
        start: The op that initializes the user's iterator.

    Returns:
        The helper's resource handle, and an op that initializes the helper after `start`.
    """
    source, size, seed, seed2 = shuffle.inputs
    spec = {name: shuffle.get_attr(name) for name in ("output_types", "output_shapes")}

    def generator() -> Tensor:
        return tf.raw_ops.AnonymousSeedGenerator(seed=seed, seed2=seed2, reshuffle=True)[0]

    def shuffled(dataset: Tensor, seeds: Tensor, **spec: Any) -> Tensor:
        return tf.raw_ops.ShuffleDatasetV3(
            input_dataset=dataset,
            buffer_size=size,
            seed=seed,
            seed2=seed2,
            seed_generator=seeds,
            **spec,
        )

    def keeper(seeds: Tensor) -> tuple[Tensor, Any]:
        empty = {"output_types": [tf.int64], "output_shapes": [[]]}
        nothing = tf.raw_ops.RangeDataset(start=0, stop=0, step=1, **empty)
        name = tf.get_default_graph().unique_name("seed_keeper")
        with tf.control_dependencies(None):
            handle = tf.raw_ops.IteratorV2(shared_name=name, container="", **empty)
        return handle, tf.raw_ops.MakeIterator(
            dataset=shuffled(nothing, seeds, **empty), iterator=handle
        )

    shared = generator()
    reroute(shuffle.outputs[0], shuffled(source, shared, **spec))
    with tf.control_dependencies([start]):
        (handle, made), (fresh, made_fresh) = keeper(shared), keeper(generator())
    # Creating the helper advanced the shared seed generator. Resetting it from a fresh copy leaves
    # it advanced once, as it would be without the helper. A shuffle that feeds another one starts
    # later, and so skips its first order.
    with tf.control_dependencies([made, made_fresh]):
        return handle, _deserialize(handle, _serialized(fresh, _FAIL))


def _serialized(handle: Tensor, policy: int) -> Tensor:
    state = tf.raw_ops.SerializeIterator(resource_handle=handle, external_state_policy=policy)
    return tf.io.serialize_tensor(state)


def _deserialize(handle: Tensor, content: Tensor) -> Any:
    state = tf.io.parse_tensor(content, tf.variant)
    return tf.raw_ops.DeserializeIterator(resource_handle=handle, serialized=state)
