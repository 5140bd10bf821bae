"""Decides which of a model's variable writes run with each micro-batch, and which once an update.

Under gradient accumulation, a `model_fn`'s own train op runs once for each weight update, and its
gradients once for each micro-batch. Where a write stands in the graph says nothing about how often
it should run, so this goes by what it writes. Statistics, a carried state or a count of tokens are
computed from the batch, and must see every micro-batch. The weights' moving averages or a step of
spectral normalization are not, and must happen once an update, as they would with one large batch.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from harness.compat import Tensor, Variable, successors, tf
from harness.errors import InputError
from harness.nn.copying import copy_ops
from harness.nn.dependencies import (
    CALLS,
    ancestors,
    consumers,
    descendants,
    may_write,
    reachable,
    variables_written_by,
)


class MicroBatchWrites:
    """Finds the ops to run for each micro-batch of an update but the last, under accumulation.

    `op` adds to the gradient sums and makes the writes that depend on the batch. It may also change
    variables that should change only once an update. Those are listed in `undone`, and the caller
    restores them.

    Args:
        train_op: The model's finished train op.
        batch: The tensors of a micro-batch.
        gradients: The ops that output the accumulated gradients, which the model's optimizer reads.
        sums: The op that adds a micro-batch's gradients to the running sums.
        running_sums: The variables that hold those sums.
        untrained: The model's variables that no optimizer trains.
        shapes: Maps each constant that `tf.shape` or `tf.size` returned to the op that it measured.
    """

    def __init__(
        self,
        train_op: Any,
        batch: Sequence[Tensor],
        gradients: Sequence[Any],
        sums: Any,
        running_sums: Sequence[Variable],
        untrained: Sequence[Variable],
        shapes: Mapping[Any, Any],
    ) -> None:
        self._used, self._untrained = set(ancestors([train_op, sums])), untrained
        self._running_sums = running_sums
        self._waiting = set(descendants(gradients))
        self._from_gradients = self._computed_from(gradients)
        sources = [tensor.op for tensor in batch]
        # A count of examples comes from the batch, even if its size is known beforehand.
        measured = set(reachable(sources, consumers)).difference(reachable(gradients, consumers))
        writes = self._writes_from([*sources, *(x for x, op in shapes.items() if op in measured)])
        self._refuse_writes_of_weights(writes.difference(ancestors([sums])))
        self.op = tf.group(sums, self._without_waiting(writes, sums), name="accumulate")
        self.undone = self._written_too_often(writes)

    def _computed_from(self, ops: Iterable[Any]) -> set[Any]:
        return set(reachable(ops, lambda op: [x for x in consumers(op) if x in self._used]))

    def _writes_from(self, batch: Iterable[Any]) -> set[Any]:
        """Returns the ops that write state with values from the batch, and not from the gradients.

        These writes, such as of batch norm's statistics, must run with every micro-batch. `batch`
        holds the ops that output a micro-batch's tensors.
        """
        sources, writes = set(batch), set[Any]()
        while found := set(filter(may_write, self._computed_from(sources) - self._from_gradients)):
            if found == writes:
                break
            # A variable that is read after such a write has a value from the batch too.
            for write in found - writes:
                written = variables_written_by([write], self._untrained)
                readers = {op for variable in written for op in consumers(variable.op)}
                after = set(descendants([write])) if readers else set()
                sources |= (readers & after & self._used) - self._waiting
            writes = found
        return writes

    def _refuse_writes_of_weights(self, writes: set[Any]) -> None:
        direct = [op for op in writes if op.type not in CALLS]
        if weights := variables_written_by(direct, tf.trainable_variables()):
            raise not_accumulable(f"it sets {weights[0].op.name} from the batch, with no gradient")

    def _without_waiting(self, writes: set[Any], sums: Any) -> list[Any]:
        """Returns ops that make the variable `writes` without running the weight update.

        A write that has a control dependency on the update is copied without it. The copy waits for
        `sums`, the op that accumulates the gradients, instead. It raises `InputError` if such a
        write is inside control flow, and so cannot be copied.
        """
        is_outside = tf.get_default_graph().is_fetchable

        def onward(op: Any) -> list[Any]:
            """Returns the next ops towards the exit of the TF1 branch or loop around `op`."""
            return [] if is_outside(op) else [x for x in successors(op) if x in self._used]

        ends = sorted(filter(is_outside, reachable(writes, onward)), key=lambda op: op.name)
        late = reachable(
            filter(self._waiting.__contains__, ends),
            lambda op: [x.op for x in op.inputs if x.op in self._waiting],
        )
        for op in late:
            if op in self._from_gradients or not is_outside(op):
                raise not_accumulable(
                    f"{op.name} stores values from the batch inside a tf.cond or loop that waits "
                    "for the gradients"
                )
        with tf.control_dependencies([sums, *(op for op in ends if op not in self._waiting)]):
            copies = copy_ops(set(late), {})
        return [copies.get(op, op) for op in ends]

    def _written_too_often(self, writes: set[Any]) -> list[Variable]:
        """Returns the variables that each micro-batch would change, but only a whole update should.

        `writes` are the write ops whose values come from the batch. `self.op` runs them, and with
        them any other writes that they or the gradients depend on. The caller must undo those
        others.
        """
        variables = [*self._untrained, *tf.trainable_variables(), tf.train.get_global_step()]
        # A loop or a call may have been handed the weights only to read them.
        direct = [op for op in writes if op.type not in CALLS]
        kept = variables_written_by(writes, self._untrained) + variables_written_by(
            direct, variables
        )
        # The running sums are ours. A variable that only enters the loss is no counter of theirs.
        own = {op for op in writes if not variables_written_by([op], self._running_sums)}
        others = [op for op in ancestors([self.op]) if op in self._used and op not in writes]
        return [
            variable
            for variable in variables_written_by(others, variables)
            if not any(variable is x for x in kept) and not self._only_serves(variable, own)
        ]

    def _only_serves(self, variable: Variable, writes: set[Any]) -> bool:
        """Returns whether `variable` is an input to some of `writes`, but not to the weight update.

        `writes` are the write ops that run with each micro-batch. Such a variable, like the counter
        of a debiased moving average, must advance with each micro-batch too.
        """
        reached = self._computed_from([variable.op])
        return not reached.isdisjoint(writes) and reached.isdisjoint(self._from_gradients)


def not_accumulable(reason: str) -> InputError:
    """Returns the error for a `model_fn` whose gradients cannot be accumulated, for `reason`."""
    return InputError(
        "--num_accumulation_steps cannot split this model_fn's update into micro-batches, "
        f"because {reason}. Remove --num_accumulation_steps."
    )
