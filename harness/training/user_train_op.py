"""Wraps the train op of a plain `model_fn` for accumulation, loss scaling and several ranks."""

import logging
import math
from collections.abc import Callable
from typing import Any

from harness.cluster.base import Cluster
from harness.compat import Session, Tensor, after_tracing, changing_gradients, tf
from harness.errors import InputError
from harness.nn.dependencies import ancestors
from harness.training import step_race
from harness.training.callbacks import Callbacks
from harness.training.compute_options import LossScaling
from harness.training.flops import flops_behind
from harness.training.options import GradientOptions
from harness.training.random_ops import RandomOps
from harness.training.train_op import BaseTrainOp, Cost, Outcome
from harness.training.user_gradients import UserGradients

log = logging.getLogger(__name__)


class UserTrainOp(BaseTrainOp):
    """The train op that a plain `model_fn` made itself. One run of it is one update."""

    def __init__(
        self,
        options: GradientOptions,
        loss_scaling: LossScaling,
        cluster: Cluster,
        callbacks: Callbacks,
        examples: Tensor,
        step: int,
    ) -> None:
        self._cluster, self._examples = cluster, examples
        self._parts, self._scaling = options.num_accumulation_steps, loss_scaling
        self._gradients = UserGradients(options, loss_scaling, cluster, callbacks)
        # The model's op may count the step twice, or never, or in a run that finds no batch.
        self._steps = tf.get_local_variable(
            "steps_made", initializer=tf.constant(step, tf.int64), use_resource=True
        )
        self.micro_step = self._steps.read_value()
        self.saved_constants, self.random_ops = {}, RandomOps()

    def adopt(self, build: Callable[[], Any]) -> Any:
        """`build` returns the model's `EstimatorSpec`."""
        gradients, global_step = self._gradients, tf.train.get_global_step()
        with changing_gradients(gradients.take), after_tracing(self.random_ops.adopt_function):
            spec = build()
        step_race.mend_spec(spec)
        if gradients.exchanges:
            log.info("Its gradients are combined over the ranks as it takes them.")
        train_op, loss = tf.group(spec.train_op), tf.cast(tf.reshape(spec.loss, []), tf.float32)
        self.random_ops.adopt(ancestors([train_op, loss.op]))
        examples = gradients.summed(self._examples, [])
        loss, hooks = gradients.summed(loss, []) / self._parts, []
        if self._parts > 1:
            hooks.append(_Accumulate(gradients.accumulation(train_op), gradients, self._parts))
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
            tf.constant(0.0), tf.constant(0.0) if flops is None else flops * self._parts
        )
        guard = _Guard(step, failures, global_step.assign(self._steps))
        return spec._replace(
            loss=loss,
            train_op=tf.group(global_step.assign(step), name="train_op"),
            training_hooks=(guard, *hooks, *spec.training_hooks),
        )

    def _sum_over_ranks(self, values: list[Tensor], name: str) -> list[Tensor]:
        counts = tf.stack([tf.cast(x, tf.float64) for x in values])
        return list(tf.unstack(tf.round(self._cluster.average(counts, name) * self._cluster.size)))

    def _skipping_overflows(self, train_op: Any, loss: Tensor) -> tuple[Tensor, Tensor, list[Any]]:
        """Whether the update is applied, a loss that is there even if not, and what to await."""
        finite = tf.equal(self._sum_over_ranks([self._gradients.overflowed()], "overflows")[0], 0)
        done, loss = self._gradients.skip_unless(finite, train_op, loss)
        with tf.control_dependencies([done]):
            return finite, loss, [self._gradients.scale.update(finite), done, loss]


class _Accumulate(tf.train.SessionRunHook):
    """Runs all micro-batches but an update's last, so Estimator and hooks see whole updates."""

    def __init__(self, accumulation: Any, gradients: UserGradients, parts: int) -> None:
        self._accumulation, self._is_first, self._parts = accumulation, gradients.is_first, parts

    def before_run(self, run_context: Any) -> None:
        for part in range(self._parts - 1):
            run_context.session.run(self._accumulation, {self._is_first: part == 0})


class _Guard(tf.train.SessionRunHook):
    """What it raises, every rank raises. The update is made by then, so nothing is saved."""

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
