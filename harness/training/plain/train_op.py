"""Adds gradient accumulation, loss scaling and the all-reduce to a `model_fn`'s own train op.

This serves "plain" `model_fn`s: ordinary Estimator code that knows nothing of the harness.
"""

import contextlib
import logging
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from harness.cluster.base import Cluster
from harness.compat import (
    Session,
    Tensor,
    Variable,
    after_tracing,
    changing_gradients,
    noting_static_shapes,
    set_attribute,
    tf,
)
from harness.data.pipeline import Feed
from harness.errors import InputError
from harness.graph_edits import rules
from harness.graph_edits.global_step import GlobalStepOrder
from harness.graph_edits.random_ops import SavedRandomOps, is_random
from harness.nn.dependencies import EXCHANGES, ancestors, consumers, reachable, variables_written_by
from harness.training.callbacks import Callbacks
from harness.training.compute_options import LossScaling
from harness.training.flops import flops_behind
from harness.training.options import GradientOptions
from harness.training.plain import shared_tables
from harness.training.plain.gradients import PlainGradients
from harness.training.train_op import BaseTrainOp, Cost, Outcome

log = logging.getLogger(__name__)


class PlainTrainOp(BaseTrainOp):
    """Adds accumulation, loss scaling and the all-reduce to a user's `model_fn`'s own train op.

    Build the model through `adopt`. One run of the resulting train op is one weight update.
    `WholeUpdatesHook` runs that update's earlier micro-batches beforehand.

    Args:
        options: The flags for accumulation, the all-reduce and loss scaling.
        loss_scaling: The kind of loss scaling, or None.
        cluster: The ranks.
        callbacks: The user's gradient callbacks.
        feed: The tensors of the training input.
        step: The global step at which this process starts to train.
        inner_calls: The indices, in call order, of the model's gradient calls whose results enter
            its loss, as in meta-learning. Those are neither averaged nor accumulated.
    """

    may_drift = repeats_skipped_updates = True

    def __init__(
        self,
        options: GradientOptions,
        loss_scaling: LossScaling,
        cluster: Cluster,
        callbacks: Callbacks,
        feed: Feed,
        step: int,
        inner_calls: Collection[int],
    ) -> None:
        self._cluster, self._examples = cluster, feed.examples
        self.parts, self._scaling = options.num_accumulation_steps, loss_scaling
        self._gradients = PlainGradients(options, loss_scaling, cluster, callbacks, inner_calls)
        # A run that is fed all of these takes nothing from the input.
        self.batch = tf.nest.flatten(
            [feed.features, feed.examples, feed.wait_seconds], expand_composites=True
        )
        # Whether an update that overflows can be made again at a lower loss scale.
        self.may_repeat = loss_scaling in ("amp", "manual")
        # The model's variables that no optimizer trains, and those that even a skipped update sets.
        self.untrained: list[Variable] = []
        self.written_early: list[Variable] = []
        # Those that `accumulation` cannot help writing, and that only the train op should.
        self.written_once_an_update: list[Variable] = []
        # The model's op may count the step twice, or never, or in a run that finds no batch.
        self._steps = tf.get_local_variable(
            "steps_made", initializer=tf.constant(step, tf.int64), use_resource=True
        )
        self.micro_step = self._steps.read_value()
        self.saved_constants, self.random_ops = {}, SavedRandomOps()

    def adopt(self, build: Callable[[], Any]) -> Any:
        """Builds the user's model, and returns its `EstimatorSpec` with the train op wrapped.

        `build` takes no arguments, calls the user's `model_fn`, and returns its `EstimatorSpec`.
        Meanwhile the model's gradient calls are intercepted, to add loss scaling, accumulation and
        the all-reduce.
        """
        gradients, global_step = self._gradients, tf.train.get_global_step()
        known = [*tf.global_variables(), *tf.local_variables()]
        noting: Any = noting_static_shapes if self.parts > 1 else contextlib.nullcontext
        with (
            changing_gradients(gradients.take),
            after_tracing(self._adopt_function),
            noting() as shapes,
        ):
            spec = build()
        gradients.check()
        others = {x.op for x in (*known, *gradients.running_sums, *tf.trainable_variables())}
        variables = {x.op: x for x in (*tf.global_variables(), *tf.local_variables())}
        self.untrained = [variable for op, variable in variables.items() if op not in others]
        if gradients.exchanges:
            log.info("The gradients that the model_fn computes are averaged over the ranks.")
        train_op, loss = tf.group(spec.train_op), tf.cast(tf.reshape(spec.loss, []), tf.float32)
        ops = ancestors([train_op, loss.op])
        if self._cluster.size > 1:
            _seed_updates_alike(ops, loss, self._cluster)
        rules.apply(loss.graph, [GlobalStepOrder(spec), self.random_ops], set(ops).__contains__)
        self.random_ops.finish()
        if self._cluster.size > 1 and any(op.type in shared_tables.WRITES for op in ops):
            local = gradients.calls.of_other_tensors()
            shared_tables.TableExchange(self._cluster, ops, self.batch, local).edit()
        examples = gradients.summed(self._examples, [])
        loss = gradients.summed(loss, []) / self.parts
        if self.parts > 1:
            writes = gradients.accumulation(train_op, self.batch, self.untrained, shapes)
            self.accumulation, self.written_once_an_update = writes.op, writes.undone
            self.is_first = gradients.is_first
        applied, waits = tf.constant(True), [train_op, loss]
        if self._scaling:
            applied, loss, waits = self._skipping_overflows(train_op, loss)
        # In float16 the loss may overflow too. `SaveEvalStopHook` ends a run where it always does.
        examples, failures = self._sum_over_ranks([examples, applied & tf.is_nan(loss)], "counts")
        with tf.control_dependencies(waits):
            counted = tf.maximum(global_step.read_value(), self.micro_step + 1)
            step = self._steps.assign(tf.where_v2(applied, counted, self.micro_step))
        scale, unknown = gradients.scale.value, tf.constant(math.nan)
        totals = {"examples": examples}
        self.outcome = Outcome(step, applied, ~applied, loss, unknown, scale, totals, {})
        flops, self.gradient_bytes = flops_behind([step.op]), gradients.bytes
        self.cost = Cost(
            tf.constant(0.0), tf.constant(0.0) if flops is None else flops * self.parts
        )
        guard = _Guard(step, failures, global_step.assign(self._steps))
        return spec._replace(
            loss=loss,
            train_op=tf.group(global_step.assign(step), name="train_op"),
            training_hooks=(guard, *spec.training_hooks),
        )

    def _adopt_function(self, graph: Any, is_control_flow: bool) -> None:
        self.random_ops.edit_function(graph, is_control_flow)
        if self._cluster.size > 1:
            shared_tables.refuse_writes_in(graph)

    def _sum_over_ranks(self, values: list[Tensor], name: str) -> list[Tensor]:
        counts = tf.stack([tf.cast(x, tf.float64) for x in values])
        return list(tf.unstack(tf.round(self._cluster.average(counts, name) * self._cluster.size)))

    def _skipping_overflows(self, train_op: Any, loss: Tensor) -> tuple[Tensor, Tensor, list[Any]]:
        """Edits `train_op` to skip the update if a float16 gradient has overflowed on any rank.

        It also builds the update of the loss scale.

        Returns:
            A boolean scalar that says whether the update is applied, a version of `loss` that has a
            value in either case, and the ops that the step must wait for.
        """
        finite = tf.equal(self._sum_over_ranks([self._gradients.overflowed()], "overflows")[0], 0)
        done, loss = self._gradients.skip_unless(finite, train_op, loss)
        writes = self._gradients.unconditional_writes
        self.written_early = variables_written_by(writes, self.untrained)
        with tf.control_dependencies([done]):
            return finite, loss, [self._gradients.scale.update(finite), done, loss]


def _seed_updates_alike(ops: Sequence[Any], loss: Tensor, cluster: Cluster) -> None:
    """Gives all ranks the chief's seeds for the random ops that go straight into the weights.

    Each rank has its own dropout. But with its own noise on the averaged gradient, as in Langevin
    dynamics, each would come to have its own weights. Every rank must call it.

    Args:
        ops: The ops of a training step. The seed attributes of some are changed in place.
        loss: The loss. Random ops that it or an all-reduce depends on keep their seeds.
        cluster: The ranks.
    """
    exchanges, seeds = [op for op in ops if op.type in EXCHANGES], ("seed", "seed2")
    own, weights = set(ancestors([loss.op, *exchanges])), tf.trainable_variables()
    noise = [op for op in sorted(ops, key=lambda op: op.name) if is_random(op) and op not in own]
    shared = [op for op in noise if variables_written_by(reachable([op], consumers), weights)]
    chiefs = cluster.gather({op.name: [op.get_attr(x) for x in seeds] for op in shared})[0]
    for op in shared:
        for name, seed in zip(seeds, chiefs.get(op.name, ()), strict=False):
            set_attribute(op, name, seed)


class _Guard(tf.train.SessionRunHook):
    """Raises `InputError` on every rank if the training loss is NaN on any.

    The bad update has been applied by then, so no checkpoint is saved. When training ends normally,
    it sets the global step to the number of updates that were made.

    Args:
        step: The global step after the update, for the message.
        failures: The number of ranks whose loss is NaN.
        store_step: The op that sets the global step at the end.
    """

    def __init__(self, step: Tensor, failures: Tensor, store_step: Tensor) -> None:
        self._fetches, self._store_step = tf.train.SessionRunArgs((step, failures)), store_step

    def before_run(self, run_context: Any) -> Any:
        return self._fetches

    def after_run(self, run_context: Any, run_values: Any) -> None:
        step, failures = run_values.results
        if failures:
            raise InputError(
                f"the loss of step {step} is NaN, so training stopped. Earlier checkpoints are "
                "unharmed. Lower the learning rate."
            )

    def end(self, session: Session) -> None:
        session.run(self._store_step)
