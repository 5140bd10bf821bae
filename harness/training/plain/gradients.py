"""Adds loss scaling, accumulation and the all-reduce to the gradients of a "plain" `model_fn`.

That is an ordinary Estimator `model_fn`, which computes gradients and builds its train op itself.
"""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from harness.cluster.base import Cluster
from harness.compat import Tensor, Variable, loops_around, tf, wait_for
from harness.errors import InputError
from harness.nn.dependencies import ancestors, may_write, unfoldable
from harness.optim import sparse
from harness.optim.loss_scale import all_finite
from harness.optim.sparse import Gradient, RunningSum
from harness.training.callbacks import Callback, Callbacks, run_callbacks
from harness.training.compute_options import LossScaling
from harness.training.options import GradientOptions
from harness.training.plain.inner_gradients import GradientCalls, InnerGradientsFound
from harness.training.plain.micro_batch_writes import MicroBatchWrites, not_accumulable
from harness.training.train_op import make_loss_scale


class PlainGradients:
    """Replaces a `model_fn`'s gradients with their mean over all micro-batches and ranks.

    While a `model_fn` with its own train op is being built, each of its calls of `tf.gradients` or
    `GradientTape.gradient` is redirected to `take`. Call `check` afterwards.

    Args:
        options: The flags for accumulation, the all-reduce and loss scaling.
        scaling: The kind of loss scaling, or None.
        cluster: The ranks.
        callbacks: The user's gradient callbacks.
        inner_calls: The indices, in call order, of the model's gradient calls whose results enter
            its loss, as in meta-learning. Those are neither averaged nor accumulated.
    """

    def __init__(
        self,
        options: GradientOptions,
        scaling: LossScaling,
        cluster: Cluster,
        callbacks: Callbacks,
        inner_calls: Collection[int],
    ) -> None:
        self.calls, self._inner_calls, self._is_misplaced = GradientCalls(), inner_calls, False
        self._options, self._scaling = options, scaling
        self._cluster, self._callbacks = cluster, callbacks
        self._parts, self._graph = options.num_accumulation_steps, tf.get_default_graph()
        self._scope = tf.get_variable_scope()
        self._stores: list[Any] = []
        self._handed_over: list[Any] = []
        self._checks: list[Tensor] = []
        self.exchanges = self.bytes = 0
        self.running_sums: list[Variable] = []

    @functools.cached_property
    def scale(self) -> Any:
        """The loss scale object, whose `value` multiplies the loss. It is created on first use."""
        with tf.init_scope(), tf.variable_scope(self._scope):
            return make_loss_scale(self._scaling, self._options)

    @functools.cached_property
    def is_first(self) -> Tensor:
        """A boolean placeholder that is fed True with the first micro-batch of each update."""
        with tf.init_scope():
            return tf.placeholder_with_default(False, [], "is_first_micro_batch")

    def take(
        self,
        differentiate: Callable[[Any], list[Any]],
        targets: list[Any],
        sources: list[Any],
        by_horovod: bool,
    ) -> list[Any]:
        """Computes gradients in place of one call of `tf.gradients` or `GradientTape.gradient`.

        The call comes from a "plain" `model_fn`: an Estimator `model_fn` that builds its own train
        op. Gradients with respect to variables are accumulated over micro-batches and averaged over
        ranks. Gradients with respect to other tensors, such as inputs, stay local to this rank.

        Args:
            differentiate: Makes the original call, given the loss scale or None.
            targets: The tensors being differentiated.
            sources: The tensors or variables to differentiate with respect to.
            by_horovod: Whether the caller is Horovod's optimizer, which does the all-reduce itself.
        """
        variables = list(map(_variable_of, sources))
        is_scaled = bool(self._scaling) and any(x is not None for x in variables)
        found = differentiate(self.scale.value if is_scaled else None)
        own = {n: x for n, x in enumerate(found) if x is not None and variables[n] is not None}
        if len(self.calls) in self._inner_calls:
            own = {}
        found = [None if n in own else x for n, x in enumerate(found)]
        if is_scaled:
            found = [x if x is None else sparse.times(x, 1 / self.scale.value) for x in found]
        if own:
            own = self._whole(_called(self._callbacks.pre, own, variables), variables, by_horovod)
            own = _called(self._callbacks.post, own, variables)
        results = [own.get(place, gradient) for place, gradient in enumerate(found)]
        self.calls.add(targets, results, is_of_variables=bool(own))
        return results

    def check(self) -> None:
        """Checks the gradient calls that the `model_fn` has made. Call it once the model is built.

        Raises:
            InnerGradientsFound: Some gradients enter the model's loss, as in meta-learning, and
                must not be averaged. The caller must build the graph again, with those calls as
                `inner_calls`.
            InputError: A call lies inside control flow, where it cannot be scaled or accumulated.
        """
        has_callbacks = self._callbacks.pre or self._callbacks.post
        is_changed = self.exchanges or self._parts > 1 or self._scaling or has_callbacks
        if is_changed and not self._inner_calls and (inner := self.calls.inner()):
            raise InnerGradientsFound(inner)
        if self._is_misplaced:
            raise InputError(
                "the model_fn computes gradients inside a tf.cond, a loop or a tf.function, "
                "where they cannot be accumulated or loss-scaled. Move that call outside, or "
                "train without --num_accumulation_steps and float16."
            )

    def summed(self, term: Gradient, shape: list[int]) -> Gradient:
        """Returns a tensor with the sum of `term` over the micro-batches of the current update.

        `term` is a tensor or an `IndexedSlices`, and `shape` is its dense shape. The sum is kept in
        new local variables. Without gradient accumulation, it returns `term` itself.
        """
        if self._parts == 1:
            return term
        known = len(tf.local_variables())
        running = RunningSum(term, shape, self.is_first)
        self.running_sums += tf.local_variables()[known:]
        self._stores.append(running.store)
        return running.total

    def accumulation(
        self,
        train_op: Any,
        batch: Sequence[Tensor],
        untrained: Sequence[Variable],
        shapes: Mapping[Any, Any],
    ) -> MicroBatchWrites:
        """Builds what runs for each micro-batch of an update but the last, which runs `train_op`.

        The result's `op` adds to the gradient sums, and makes the model's writes that depend on the
        batch. It raises `InputError` if the model's gradients cannot be accumulated.

        Args:
            train_op: The model's finished train op.
            batch: The input tensors of a micro-batch.
            untrained: The model's variables that no optimizer trains.
            shapes: Maps each constant that `tf.shape` or `tf.size` returned to the op that it
                measured.
        """
        if not self._handed_over:
            raise not_accumulable("it computes no gradient of a variable")
        if not self._early([sums := tf.group(self._stores)]):
            raise not_accumulable("its loss, or one gradient, waits for another gradient")
        return MicroBatchWrites(
            train_op, batch, self._handed_over, sums, self.running_sums, untrained, shapes
        )

    def skip_unless(self, condition: Tensor, train_op: Any, loss: Tensor) -> tuple[Any, Tensor]:
        """Edits the finished `train_op` to skip its variable updates unless `condition` is true.

        This is how an update with overflowed float16 gradients is skipped. Each write gets a
        control input from the true output of a `Switch`, as if it had been built in a `tf.cond`.
        The writes that cannot be made conditional are listed in `unconditional_writes`.

        Returns:
            An op to run in place of the train op, and a loss that has a value in either case.
        """
        untaken, taken = map(tf.identity, tf.raw_ops.Switch(data=condition, pred=condition))
        shown = [loss.op, *_collected(tf.GraphKeys.UPDATE_OPS), *_collected(tf.GraphKeys.SUMMARIES)]
        spared = set(ancestors([condition.op, *self._early(shown)]))
        self.unconditional_writes = []
        for op in filter(may_write, ancestors([train_op])):
            if op in spared or loops_around(op):
                self.unconditional_writes.append(op)
            else:
                wait_for(op, taken.op)

        def either_way(tensor: Tensor, otherwise: Any) -> Tensor:
            if tensor.op in spared:
                return tensor
            with tf.control_dependencies([untaken]):
                return tf.raw_ops.Merge(inputs=[tf.constant(otherwise), tensor])[0]

        summaries = tf.get_collection_ref(tf.GraphKeys.SUMMARIES)
        summaries[:] = [either_way(summary, "") for summary in summaries]
        with tf.control_dependencies([train_op]):
            done = tf.identity(taken)
        return either_way(done, False).op, either_way(loss, math.nan)

    def _early(self, ops: list[Any]) -> list[Any]:
        """Returns those of `ops` that do not depend on an accumulated or loss-scaled gradient."""
        late = set(self._handed_over)
        return [op for op in ops if late.isdisjoint(ancestors([op]))]

    def overflowed(self) -> Tensor:
        """Returns a boolean scalar that is true if any of this rank's gradients is not finite."""
        return ~tf.reduce_all([True, *self._checks])

    def _whole(
        self, own: dict[int, Gradient], variables: Sequence[Variable], by_horovod: bool
    ) -> dict[int, Gradient]:
        """Returns the gradients in `own` averaged over micro-batches and ranks, and unscaled.

        Args:
            own: This rank's loss-scaled gradients of one micro-batch, keyed by index in
                `variables`.
            variables: The variables that were differentiated against.
            by_horovod: Whether Horovod's optimizer will do the all-reduce, so that it is left out
                here.
        """
        gradients, halved = list(own.values()), self._options.fp16_allreduce
        is_changed = self._parts > 1 or self._scaling
        first = sparse.values_of(gradients[0]).op
        if is_changed and not (first.graph is self._graph and self._graph.is_fetchable(first)):
            self._is_misplaced = True  # That is no fault if they turn out to be inner gradients.
            return own
        gradients = [self.summed(x, variables[n].shape.as_list()) for n, x in own.items()]
        if self._cluster.size > 1 and not by_horovod:
            self.exchanges += 1
            self.bytes += sparse.dense_bytes(gradients, [variables[n] for n in own], halved)
            name = f"gradient{self.exchanges}"
            gradients = [sparse.with_values(x, unfoldable(sparse.values_of(x))) for x in gradients]
            gradients = self._cluster.combine_gradients(gradients, name, halved)
        if self._parts > 1 or self._cluster.size > 1:
            # One large batch would have each of these rows once, and a norm of the values depends
            # on that.
            pairs = zip(gradients, map(sparse.has_each_row_once, own.values()), strict=True)
            gradients = [sparse.merged(x) if is_merged else x for x, is_merged in pairs]
        if is_changed:
            factor = 1 / (self.scale.value * self._parts)
            gradients = [sparse.times(gradient, factor) for gradient in gradients]
            gradients = self._checked(gradients) if self._scaling else gradients
            self._handed_over += [sparse.values_of(gradient).op for gradient in gradients]
        return dict(zip(own, gradients, strict=True))

    def _checked(self, gradients: list[Gradient]) -> list[Gradient]:
        """Returns the gradients, all replaced with zeros if any of them is not finite.

        Otherwise the model's own summaries and numeric checks would fail on a float16 overflow. It
        also records the test's result for `overflowed`, so that the update can be skipped.
        """
        values = list(map(sparse.values_of, gradients))
        finite = all_finite(gradients)
        self._checks.append(finite)
        return [
            sparse.with_values(gradient, tf.where_v2(finite, x, tf.zeros([], x.dtype)))
            for gradient, x in zip(gradients, values, strict=True)
        ]


def _collected(key: str) -> list[Any]:
    return [getattr(x, "op", x) for x in tf.get_collection(key)]


def _variable_of(source: Any) -> Variable | None:
    """Returns the variable that `source` is, or is the tensor or handle of, or else None."""
    if isinstance(source, tf.Variable):
        return source
    if source.op.type not in ("VariableV2", "VarHandleOp"):
        return None
    known = (*tf.global_variables(), *tf.trainable_variables(), *tf.local_variables())
    return next((variable for variable in known if variable.op is source.op), None)


def _called(
    callbacks: Sequence[Callback], own: dict[int, Gradient], variables: Sequence[Variable]
) -> dict[int, Gradient]:
    if not callbacks:
        return own
    places = {id(variables[place]): place for place in own}
    gradients, kept = run_callbacks(callbacks, list(own.values()), [variables[n] for n in own])
    return {places[id(v)]: gradient for gradient, v in zip(gradients, kept, strict=True)}
