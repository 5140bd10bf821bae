"""Keeps a model's mutable lookup tables equal on all ranks, by giving each the writes of all.

The tables then hold what one rank would have written, given all the ranks' batches as one. A write
for which that cannot be arranged raises `InputError` while the graph is built.
"""

import itertools
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from harness.cluster.base import Cluster
from harness.compat import Tensor, reroute, tf, wait_for
from harness.errors import InputError
from harness.nn.dependencies import consumers, producers, reachable, unfoldable, within_rank

WRITES = frozenset({"LookupTableInsertV2", "LookupTableRemoveV2"})
_UNIQUES = frozenset({"Unique", "UniqueWithCounts"})
_REDUCTIONS = frozenset({"All", "Any", "Cumsum", "Max", "Mean", "Min", "Prod", "Sum"})
_MIXES_ROWS = re.compile("Bincount|^Size$|^Unique|UnsortedSegment")


def refuse_writes_in(graph: Any) -> None:
    """Raises `InputError` if `graph`, a traced function, branch or loop, writes to a lookup table.

    To keep their tables equal, the ranks exchange each write. They cannot do so here, since they
    may not all run the function equally often.
    """
    for op in graph.get_operations():
        if op.type in WRITES:
            raise _refusal(op, "it lies in a tf.cond, a loop or a tf.function")


class TableExchange:
    """Edits a training step so that every rank applies the lookup-table writes of all ranks.

    Otherwise each rank's mutable tables would hold only what its own batches wrote. Call `edit`
    once the graph is built.

    Args:
        cluster: The ranks.
        step: The ops that one training step runs.
        batch: The tensors of this rank's batch.
        local_gradients: The ops that compute gradients which are not averaged over the ranks.
    """

    def __init__(
        self,
        cluster: Cluster,
        step: Collection[Any],
        batch: Sequence[Tensor],
        local_gradients: Sequence[Any],
    ) -> None:
        self._cluster, self._step = cluster, set(step)
        self._from_batch = within_rank([x.op for x in batch], consumers)
        self._from_gradients = within_rank(local_gradients, consumers)
        self._numbers, self._gathered_uniques = itertools.count(), set[Any]()

    def edit(self) -> None:
        """Edits the graph so that each lookup-table write applies the keys and values of all ranks.

        It raises `InputError` for a write that the ranks cannot share, such as one inside a loop.
        """
        for write in sorted((x for x in self._step if x.type in WRITES), key=lambda x: x.name):
            if not write.graph.is_fetchable(write):
                raise _refusal(write, "it lies in a tf.cond, a loop or a tf.function")
            if write in self._from_gradients:
                raise _refusal(write, "it applies the gradients of one rank's batch")
            sources = self._sources(write)
            own = [op for op in sources if op in self._from_batch]
            uniques = sorted((op for op in own if op.type in _UNIQUES), key=lambda op: op.name)
            with tf.device("/cpu:0"):
                if uniques:
                    self._gather_before(uniques[0], write)
                else:
                    _require_rows_apart(write, sources, own)
                    self._repeat_for_each_rank(write)

    def _gather_before(self, unique: Any, write: Any) -> None:
        """Edits the op `unique` to take the keys of all ranks, and not only those of this rank.

        `unique` is a `tf.unique` op that the lookup-table write `write` depends on. Every rank then
        writes the same counts and new ids. It raises `InputError` if the op's results are used for
        anything but table writes, or are combined with other tensors of this rank's batch.
        """
        after = reachable([unique], lambda op: [x for x in consumers(op) if x in self._step])
        feeding = {x for op in after if op.type in WRITES for x in (op, *self._sources(op))}
        entering = {x.op for op in after if op is not unique for x in op.inputs}.difference(after)
        if not feeding.issuperset(after) or not entering.isdisjoint(self._from_batch):
            raise _refusal(write, f"the results of {unique.name} are tied to one rank's batch")
        if unique not in self._gathered_uniques:
            self._gathered_uniques.add(unique)
            reroute(unique.inputs[0], tf.concat(self._gathered(unique.inputs[0]), 0), [unique])

    def _repeat_for_each_rank(self, write: Any) -> None:
        """Edits the graph so that the lookup-table op `write` gets each rank's keys and values.

        The ranks go in order, so that the last write of a key wins, as in one large batch.
        """
        table, *contents = write.inputs
        *earlier, last = zip(*map(self._gathered, contents), strict=True)
        waits = write.control_inputs
        for tensors in earlier:
            with tf.control_dependencies(waits):
                waits = [write.graph.create_op(write.type, [table, *tensors], [])]
        wait_for(write, waits[0])
        for own, gathered in zip(contents, last, strict=True):
            reroute(own, gathered, [write])

    def _gathered(self, tensor: Tensor) -> list[Tensor]:
        """Builds an all-gather of `tensor`, and returns a list with every rank's value of it.

        The values are serialized and sent as byte codes, since Horovod cannot send strings.
        """
        cluster, name = self._cluster, f"table_write{next(self._numbers)}"

        def summed(values: Tensor, part: str) -> Tensor:
            return tf.cast(tf.round(cluster.average(values, name + part) * cluster.size), tf.int32)

        own = tf.cast(tf.io.decode_raw(tf.io.serialize_tensor(tensor), tf.uint8), tf.float32)
        length = unfoldable(tf.cast(tf.size(own), tf.float64))
        lengths = summed(tf.one_hot(cluster.rank, cluster.size, dtype=tf.float64) * length, "_size")
        around = [tf.reduce_sum(x) for x in (lengths[: cluster.rank], lengths[cluster.rank + 1 :])]
        codes = summed(tf.pad(own, [around]), "_bytes")
        characters = tf.gather(np.array([bytes([code]) for code in range(256)], object), codes)
        texts = map(tf.strings.reduce_join, tf.split(characters, lengths, num=cluster.size))
        return [tf.io.parse_tensor(text, tensor.dtype) for text in texts]

    @staticmethod
    def _sources(write: Any) -> list[Any]:
        """Returns the ops that the keys and values of a table write are computed from."""
        return reachable([x.op for x in write.inputs[1:]], producers)


def _require_rows_apart(write: Any, sources: list[Any], own: list[Any]) -> None:
    """Raises `InputError` if repeating a lookup-table write for each rank would give wrong entries.

    That is so if it takes new ids from the table's size, or if it reads the table and also reduces
    over one rank's batch. The ranks' writes would then collide or overwrite each other.

    Args:
        write: The op that inserts into the table, or removes from it.
        sources: The ops that its keys and values are computed from.
        own: Those of `sources` that depend on this rank's batch.
    """
    reads = {op.type for op in sources if op in consumers(write.inputs[0].op)}
    if own and "LookupTableSizeV2" in reads:
        raise _refusal(write, "it assigns ids to new keys without passing them through tf.unique")
    if reads and (mixing := next(filter(_mixes_rows, own), None)):
        raise _refusal(
            write,
            f"it updates an entry with {mixing.name}, which reduces over only one rank's batch",
        )


def _mixes_rows(op: Any) -> bool:
    if op.type not in _REDUCTIONS:
        return bool(_MIXES_ROWS.search(op.type))
    axes = tf.get_static_value(op.inputs[1])
    return axes is None or 0 in np.ravel(axes)


def _refusal(write: Any, reason: str) -> InputError:
    return InputError(
        f"the ranks cannot share the table write {write.name}, because {reason}. Each rank would "
        "end up with a different lookup table. Change that write in the model_fn, or train on "
        "one rank."
    )
