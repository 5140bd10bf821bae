"""The train op of a `Model`: loss scaling, accumulation, all-reduce, clipping and the update."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from harness.cluster.base import Cluster
from harness.compat import Tensor, Variable, tf, timestamp
from harness.errors import InputError
from harness.nn.compute import Compute
from harness.optim import loss_scale, sparse
from harness.optim.optimizers import Optimizer, after_assigning, zeros_like_variable
from harness.training import buckets
from harness.training.callbacks import Callbacks, run_callbacks
from harness.training.compute_options import LossScaling
from harness.training.flops import flops_behind
from harness.training.options import GradientOptions


@dataclass(frozen=True)
class Recipe:
    """How a model is optimized: its optimizer, learning-rate schedule and gradient clipping.

    Attributes:
        optimizer: An optimizer from `harness.modeling`, such as `Adam()`.
        learning_rate: Maps the global step to the learning rate, both as scalar tensors. The
            `WarmUpThen...` schedules are such functions.
        clip_norm: The global norm to which gradients are clipped, or None for no clipping.
        gradient_factor: Maps a variable's name to a factor on its gradient. 0 freezes the variable.
        warm_up_remedy: The advice that ends the warning when the warm-up is longer than the run.
    """

    optimizer: Optimizer
    learning_rate: Callable[[Tensor], Tensor]
    clip_norm: float | None
    gradient_factor: Callable[[str], float] = lambda name: 1.0
    warm_up_remedy: str = "Shorten the warm-up"


class Outcome(NamedTuple):
    """The tensors that tell the hooks what one `session.run` of the train op did.

    `step` is the global step after the run. On the last micro-batch of a weight update, either
    `applied` is true, or `skipped` is, as after an overflow. On the others both are false. These
    three are the same on every rank. `totals` and `logged` are the model's scalars for the log.
    """

    step: Tensor
    applied: Tensor
    skipped: Tensor
    loss: Tensor
    learning_rate: Tensor
    loss_scale: Tensor
    # Sums over the whole update and all ranks, once it has ended.
    totals: dict[str, Tensor]
    logged: dict[str, Tensor]


class Cost(NamedTuple):
    """The all-reduce time and the FLOPs of one run of the train op on this rank, for the log."""

    # From the last gradient until the last all-reduce result, so without what overlaps backprop.
    all_reduce_seconds: Tensor
    # 0 if the graph's matmuls and convolutions cannot be counted.
    flops: Tensor


class BaseTrainOp:
    """The attributes that the trainer and the hooks read from the object that builds a train op.

    `TrainOp` builds the op for a model, and `PlainTrainOp` wraps one that a user's `model_fn`
    built.
    """

    # Micro-batches so far. It seeds the model's randomness, so it exists before the model does.
    micro_step: Tensor
    # Values to save in place of local variables, since the originals need those names to resume.
    saved_constants: dict[str, Tensor]
    # These are set once the `model_fn` has built its update.
    outcome: Outcome
    cost: Cost
    gradient_bytes = 0
    # Whether it may change a weight by more than the averaged gradient, so that ranks drift apart.
    may_drift = False
    # Whether an update that overflows is made again from the same batches, or gives them up.
    repeats_skipped_updates = False


class TrainOp(BaseTrainOp):
    """Builds the train op of a `Model`, whose `model_fn` calls `minimize`.

    Args:
        options: The flags for accumulation, the all-reduce, clipping and loss scaling.
        loss_scaling: The kind of loss scaling, or None.
        cluster: The ranks over which gradients are averaged.
        compute: The precision, device and XLA settings that the model is built with.
        callbacks: The user's gradient callbacks.
        usable: A boolean scalar that is false for a damaged batch. If it is false on any rank, all
            ranks skip the update.
        step_offset: Added to the global step before the learning rate is computed.
    """

    def __init__(
        self,
        options: GradientOptions,
        loss_scaling: LossScaling,
        cluster: Cluster,
        compute: Compute,
        callbacks: Callbacks,
        usable: Tensor,
        step_offset: int,
    ) -> None:
        self._options, self._cluster, self._compute = options, cluster, compute
        self._fuser, self._callbacks, self._usable = compute.fuser, callbacks, usable
        self._parts, self._offset = options.num_accumulation_steps, step_offset
        self._step = tf.train.get_global_step().read_value()
        # A checkpoint holds no half-made update, so this and the sums are local variables.
        self._part_counter = tf.get_local_variable(
            "local_step", initializer=tf.constant(0, tf.int64)
        )
        self._part = self._part_counter.read_value()
        self.micro_step = self._step * self._parts + self._part
        self._scale = make_loss_scale(loss_scaling, options)
        self.saved_constants = {}
        self._waits: list[Tensor] = []

    def minimize(
        self,
        loss: Tensor,
        recipe: Recipe,
        logged: Mapping[str, Tensor] | None = None,
        totals: Mapping[str, Tensor] | None = None,
    ) -> Tensor:
        """Builds the gradients and the weight update.

        Args:
            loss: The scalar loss of this rank's micro-batch.
            recipe: The optimizer, learning-rate schedule and clipping.
            logged: Further scalars to log, by name.
            totals: Scalars to log by name, each summed over the update's micro-batches and ranks.

        Returns:
            The op to use as `EstimatorSpec.train_op`.
        """
        totals = totals or {}
        self.recipe = recipe
        self._rate = recipe.learning_rate(self._step + self._offset)
        scale = self._scale.value
        gradients = self._differentiate(loss * scale)
        recipe.optimizer.create_slots(self._variables)
        factor = 1 / (scale * self._parts)
        # One all-reduce carries the totals and, last, the number of unusable batches.
        counts = tf.stack([tf.cast(x, tf.float64) for x in (*totals.values(), ~self._usable)])

        if self._parts == 1:
            ended = tf.constant(True)
            ready = self._time_after(gradients)
            applied, counts, arrived = self._update(gradients, factor, counts, True, clip=True)
            self._waits.append(arrived - ready)
        else:
            ended = tf.equal(self._part, self._parts - 1)
            applied, counts = self._accumulate(gradients, factor, counts, ended)
        step = self._step + tf.cast(applied, tf.int64)
        skipped = ended & ~applied
        summed = {name: counts[place] for place, name in enumerate(totals)}
        self.outcome = Outcome(
            step, applied, skipped, loss, self._rate, scale, summed, dict(logged or {})
        )
        flops = flops_behind(x.op for x in (loss, *gradients))
        waited = tf.reduce_sum(tf.maximum(tf.stack(self._waits), 0))
        self.cost = Cost(waited, tf.constant(0.0) if flops is None else flops)
        halved = self._options.fp16_allreduce
        self.gradient_bytes = sparse.dense_bytes(gradients, self._variables, halved)
        return tf.group(tf.train.get_global_step().assign(step), counts, name="train_op")

    @property
    def _clips_each_part(self) -> bool:
        return self.recipe.clip_norm is not None and not self._options.clip_after_accumulation

    @property
    def _reduces_each_part(self) -> bool:
        """Whether each micro-batch's gradients are all-reduced, and not only their sum.

        Without clipping of each micro-batch, one all-reduce of the sum gives the same result.
        """
        return self._clips_each_part and not self._options.allreduce_post_accumulation

    def _differentiate(self, loss: Tensor) -> list[Tensor]:
        """Returns the gradients of `loss` on this rank's micro-batch, before any all-reduce.

        It applies the recipe's gradient factors and the user's pre-all-reduce callbacks. It leaves
        out frozen variables and those without a gradient, and sets `_variables` to the others.
        """
        factors = {
            v.op.name: self.recipe.gradient_factor(v.op.name) for v in tf.trainable_variables()
        }
        variables = [variable for variable in tf.trainable_variables() if factors[variable.op.name]]
        if not variables:
            raise InputError(
                "every variable of the model is frozen, so there is nothing to train. Change the "
                "flag or the Recipe's gradient_factor that freezes them."
            )
        # Add in pairs, because the order in which AddN sums more terms depends on timing.
        pairwise = tf.AggregationMethod.EXPERIMENTAL_TREE
        before = len(loss.graph.get_operations())
        found = tf.gradients(loss, variables, aggregation_method=pairwise)
        backward, weighted = loss.graph.get_operations()[before:], list(found)
        by_rows = getattr(self.recipe.optimizer, "takes_sparse_gradients", False)
        for place, variable in enumerate(variables):
            if (gradient := found[place]) is not None and factors[variable.op.name] != 1:
                gradient = gradient if by_rows else tf.convert_to_tensor(gradient)
                weighted[place] = sparse.times(gradient, factors[variable.op.name])
        gradients, self._variables = run_callbacks(
            self._callbacks.pre, weighted, variables, by_rows
        )
        if self._cluster.size > 1 and (self._parts == 1 or self._reduces_each_part):
            buckets.overlap_exchange(backward, found, variables, self._compute.on_gpu)
        return gradients

    def _average(self, gradients: list[Tensor], name: str) -> list[Tensor]:
        return self._cluster.combine_gradients(gradients, name, self._options.fp16_allreduce)

    def _time_after(self, tensors: Sequence[Tensor]) -> Tensor:
        """Returns a scalar tensor with the time, in seconds, at which all `tensors` are ready.

        It serves to time the all-reduce, so with one rank it is a constant 0.
        """
        if self._cluster.size == 1:
            return tf.constant(0, tf.float64)
        with tf.control_dependencies(tensors):
            return tf.reshape(timestamp(), [])

    def _accumulate(
        self, gradients: list[Tensor], factor: Tensor, counts: Tensor, ended: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Builds ops that add up each micro-batch's gradients, and apply the sums after the last.

        Args:
            gradients: This rank's loss-scaled gradients of the micro-batch.
            factor: The scalar that undoes the loss scale and divides by the number of
                micro-batches.
            counts: A vector of the model's totals to log, followed by 1 for a damaged batch, or
                else 0.
            ended: A boolean scalar that is true for the last micro-batch of an update.

        Returns:
            Whether an update was applied, and `counts` summed over its micro-batches and the ranks.
            Before the last micro-batch, those are false and zeros.
        """
        clip_each, reduce_each = self._clips_each_part, self._reduces_each_part
        if reduce_each:
            ready = self._time_after(gradients)
            gradients = self._average(gradients, "micro_gradient")
            self._waits.append(self._time_after(gradients) - ready)
        if clip_each:
            gradients = list(map(sparse.merged, gradients))
            factor = self._checked_factor(gradients, factor, clip=True)

        self.saved_constants = {"local_step": tf.constant(0), "batch_finite": tf.constant(True)}
        first = tf.equal(self._part, 0)
        sums, stores = [], []
        for variable, gradient in zip(self._variables, gradients, strict=True):
            if sparse.is_sparse(gradient):
                shape = variable.shape.as_list()
                rows = sparse.RunningSum(sparse.times(gradient, factor), shape, first)
                sums.append(rows.total)
                stores.append(rows.store)
                continue
            total = zeros_like_variable(variable, "accum", tf.GraphKeys.LOCAL_VARIABLES)
            self.saved_constants[total.op.name] = total.initial_value
            with tf.control_dependencies([self._fuser.call(_add, total, gradient, factor, first)]):
                sums.append(total.read_value())
        zeros = tf.zeros(counts.shape, tf.float64)
        count_sums = tf.get_local_variable("count_sums", initializer=zeros)
        counts = count_sums.assign(tf.where_v2(first, counts, count_sums + counts))

        one, ready = tf.constant(1.0), self._time_after(sums)
        result = tf.cond(
            ended,
            lambda: self._update(sums, one, counts, reduce=not reduce_each, clip=not clip_each),
            lambda: (tf.constant(False), zeros, ready),
        )
        self._waits.append(result[2] - ready)
        advance = self._part_counter.assign((self._part + 1) % self._parts)
        with tf.control_dependencies([advance, counts, *sums, *stores]):
            return tf.identity(result[0]), tf.identity(result[1])

    def _update(
        self, gradients: list[Tensor], factor: Tensor, counts: Tensor, reduce: bool, clip: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Builds the weight update, and the update of the loss scale.

        The weights stay as they are if a gradient is not finite, or if any rank's batch was
        damaged.

        Args:
            gradients: A gradient for each of `_variables`.
            factor: The scalar by which the gradients must still be multiplied, to unscale them.
            counts: A vector of the model's totals to log, followed by the number of damaged
                batches.
            reduce: Whether to all-reduce the gradients first.
            clip: Whether to clip them to the recipe's global norm, if it has one.

        Returns:
            Whether the update was applied, `counts` summed over the ranks, and the time at which
            the all-reduce ended.
        """
        if reduce:
            gradients = self._average(gradients, "gradient")
        counts = self._cluster.average(counts, "counts") * self._cluster.size
        arrived = self._time_after([counts, *gradients] if reduce else [counts])
        gradients = list(map(sparse.merged, gradients))
        variables, state = self._variables, self._next_state()
        if self._callbacks.post:
            # A callback that clips must not hide an overflow.
            factor = self._checked_factor(gradients, factor, clip=False)
            unscaled = [sparse.times(gradient, factor) for gradient in gradients]
            gradients, variables = run_callbacks(self._callbacks.post, unscaled, variables)
            factor = tf.where_v2(tf.is_finite(factor), 1.0, math.nan)
        # An overflow on one rank is in everyone's average by now, so all decide alike.
        factor = self._checked_factor(gradients, factor, clip)
        finite = tf.is_finite(factor)
        scalars = tf.stack([factor, self._rate, tf.cast(self._step + 1, tf.float32)])

        def apply() -> Tensor:
            updates = [
                self.recipe.optimizer.apply(self._fuser, variable, gradient, scalars)
                for variable, gradient in zip(variables, gradients, strict=True)
            ]
            updates += [variable.assign(value, read_value=False) for variable, value in state]
            with tf.control_dependencies(updates):
                return tf.constant(True)

        applied = tf.cond(finite & tf.equal(counts[-1], 0), apply, lambda: tf.constant(False))
        with tf.control_dependencies([self._scale.update(finite)]):
            return tf.identity(applied), counts, arrived

    def _next_state(self) -> list[tuple[Variable, Tensor]]:
        """Returns (variable, new value) pairs to assign together with the weight update.

        The model lists them in `Compute.with_update`, for state such as batch norm's statistics. If
        it has set `Compute.ranks_share_state`, the floating-point values are averaged over the
        ranks.
        """
        state = self._compute.with_update
        if not self._compute.ranks_share_state or self._cluster.size == 1:
            return state
        floats = [pair for pair in state if pair[1].dtype.is_floating]
        joined = tf.concat([tf.reshape(value, [-1]) for _, value in floats], 0)
        sizes = [variable.shape.num_elements() for variable, _ in floats]
        means = tf.split(self._cluster.average(joined, "state"), sizes)
        shared = [(v, tf.reshape(x, v.shape)) for (v, _), x in zip(floats, means, strict=True)]
        return shared + [pair for pair in state if not pair[1].dtype.is_floating]

    def _checked_factor(self, gradients: Sequence[Tensor], factor: Tensor, clip: bool) -> Tensor:
        """Returns the scalar by which to multiply `gradients`, or NaN if their norm is not finite.

        That is `factor`, which unscales them. If `clip` is true, it is lowered so that their global
        norm is at most the recipe's `clip_norm`. The optimizer multiplies by the result, which
        saves a separate pass over the gradients.
        """
        halves = [tf.nn.l2_loss(sparse.values_of(gradient)) for gradient in gradients]
        norm = tf.sqrt(2 * tf.reduce_sum(halves)) * factor
        if clip and self.recipe.clip_norm is not None:
            factor /= tf.maximum(1.0, norm / self.recipe.clip_norm)
        return tf.where_v2(tf.is_finite(norm), factor, math.nan)


def make_loss_scale(
    kind: LossScaling, options: GradientOptions
) -> loss_scale.LossScale | loss_scale.StaticLossScale:
    """Returns the loss scale object for float16 training, set up from the flags in `options`.

    It is dynamic if `kind` is "amp" or "manual", fixed for "static", and a constant 1 for None.
    """
    if kind == "amp" or kind == "manual":
        return loss_scale.LossScale(kind, options.init_loss_scale, options.loss_scale_window)
    return loss_scale.StaticLossScale(options.static_loss_scale if kind else 1.0)


def _add(total: Variable, gradient: Tensor, factor: Tensor, first: Tensor) -> Tensor:
    return after_assigning(factor, (total, tf.where_v2(first, 0.0, total) + gradient * factor))
