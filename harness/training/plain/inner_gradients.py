"""Finds a model's inner gradients: those that enter its loss, and do not update its weights.

Meta-learning adapts the weights to a task by one gradient, and trains on the loss of the adapted
weights. That inner gradient belongs to one micro-batch of one rank, and must be neither averaged
nor accumulated. Only the finished graph shows which gradients are of that kind.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from harness.compat import tf
from harness.nn.dependencies import CALLS, consumers, may_write, reachable, variables_written_by
from harness.optim import sparse

_RUNS_FUNCTION = CALLS | {"PartitionedCall", "StatelessCase", "StatelessIf", "StatelessWhile"}


class InnerGradientsFound(Exception):
    """Raised when a model's loss turns out to depend on some of its gradients, as in meta-learning.

    Such inner gradients must be neither averaged over the ranks nor accumulated, so `PlainDriver`
    catches this and builds the graph again. `calls` holds the indices, in call order, of the
    gradient calls whose results must then be left as they are.
    """

    def __init__(self, calls: frozenset[int]) -> None:
        super().__init__()
        self.calls = calls


class _Call(NamedTuple):
    targets: list[Any]
    results: list[Any]
    is_of_variables: bool


class GradientCalls:
    """Records a model's calls of `tf.gradients` and `GradientTape.gradient`, in order.

    Once the model is built, `inner` tells which calls give gradients that enter a later loss, as in
    meta-learning, and so must not be averaged over the ranks.
    """

    def __init__(self) -> None:
        self._calls: list[_Call] = []
        # For the graph of a function, how many ops its outer graph had while it was traced.
        self._traced_at: dict[Any, int] = {}

    def __len__(self) -> int:
        return len(self._calls)

    def add(self, targets: list[Any], results: list[Any], is_of_variables: bool) -> None:
        """Records one call of `tf.gradients` or `GradientTape.gradient`.

        Args:
            targets: The tensors that were differentiated, such as the loss.
            results: The gradients that the call returned. Some may be None.
            is_of_variables: Whether any is with respect to a variable, and is to be averaged over
                ranks.
        """
        found = [sparse.values_of(gradient).op for gradient in results if gradient is not None]
        ends = [target.op for target in targets if isinstance(target, tf.Tensor)]
        self._calls.append(_Call(ends, found, is_of_variables))
        graph = tf.get_default_graph()
        while graph.building_function:
            self._traced_at.setdefault(graph, len(graph.outer_graph.get_operations()))
            graph = graph.outer_graph

    def of_other_tensors(self) -> list[Any]:
        """Returns the ops that output the gradients of the calls that are not `is_of_variables`.

        Those gradients, such as with respect to the inputs, are not averaged over the ranks.
        """
        return [op for call in self._calls if not call.is_of_variables for op in call.results]

    def inner(self) -> frozenset[int]:
        """Returns the indices of calls whose gradients enter a later loss, and update no weight.

        Those are inner gradients, as in meta-learning. Only calls for variables' gradients count.
        """
        numbers = range(len(self._calls) - 1)
        return frozenset(n for n in numbers if self._calls[n].is_of_variables and self._is_inner(n))

    def _is_inner(self, number: int) -> bool:
        own, later = self._calls[number].results, self._calls[number + 1 :]
        ends = {op for call in later for op in call.results}

        def onward(op: Any) -> list[Any]:
            if op in ends or (may_write(op) and op.type not in CALLS):
                return []
            is_returned = op.graph in self._traced_at and any(x.op is op for x in op.graph.outputs)
            return [*consumers(op), *(list(self._callers(op))[:1] if is_returned else ())]

        reached = set(reachable(own, onward))
        # A loss inside a function is reached through that function's inputs.
        around = {caller for op in own[:1] for caller in self._callers(op)}
        losses = {x for call in later for op in call.targets for x in (op, *self._callers(op))}
        if reached.isdisjoint(losses - around):
            return False
        writes = [op for op in reached if op.type not in CALLS and may_write(op)]
        is_applied = any("Apply" in op.type for op in writes)
        return not (is_applied or variables_written_by(writes, tf.trainable_variables()))

    def _callers(self, op: Any) -> Iterator[Any]:
        """Yields the loop, branch and function-call ops that contain `op`, innermost first."""
        graph = op.graph
        while graph in self._traced_at:
            made_since = graph.outer_graph.get_operations()[self._traced_at[graph] :]
            yield from [x for x in made_since if x.type in _RUNS_FUNCTION][:1]
            graph = graph.outer_graph
