"""Wraps the train op of a plain `model_fn`, and keeps its ranks from drifting apart."""

import logging
import math
from collections.abc import Callable
from typing import Any

from harness.cluster.base import Cluster
from harness.compat import Session, Tensor, changing_gradients, tf
from harness.errors import InputError
from harness.training.flops import flops_behind
from harness.training.hooks.replica_check import ReplicaCheck
from harness.training.options import RunOptions
from harness.training.train_op import BaseTrainOp, Cost, Outcome

log = logging.getLogger(__name__)


class UserTrainOp(BaseTrainOp):
    """The train op that a plain `model_fn` made itself. One run of it is one update."""

    def __init__(self, options: RunOptions, cluster: Cluster, examples: Tensor, step: int) -> None:
        self._options, self._cluster, self._examples = options, cluster, examples
        # The model's op may count the step twice, or never, or in a run that finds no batch.
        self._steps = tf.get_local_variable(
            "steps_made", initializer=tf.constant(step, tf.int64), use_resource=True
        )
        self.micro_step = self._steps.read_value()
        self.saved_constants, self._exchanges = {}, 0

    def adopt(self, build: Callable[[], Any]) -> Any:
        """`build` returns the model's `EstimatorSpec`."""
        with changing_gradients(self._combine):
            spec = build()
        _require_plain_variables()
        if self._exchanges:
            log.info("Its gradients are combined over the ranks as it takes them.")
        global_step, loss = tf.train.get_global_step(), tf.reshape(spec.loss, [])
        with tf.control_dependencies([spec.train_op, loss]):
            step = self._steps.assign(tf.maximum(global_step.read_value(), self.micro_step + 1))
        counts = tf.stack([tf.cast(x, tf.float64) for x in (self._examples, tf.is_nan(loss))])
        examples, failures = tf.unstack(
            tf.round(self._cluster.average(counts, "counts") * self._cluster.size)
        )
        yes, no, unknown, one = map(tf.constant, (True, False, math.nan, 1.0))
        self.outcome = Outcome(step, yes, no, loss, unknown, one, {"examples": examples}, {})
        flops = flops_behind([step.op])
        self.cost = Cost(tf.constant(0.0), tf.constant(0.0) if flops is None else flops)
        guard = _Guard(step, failures, global_step.assign(self._steps), self._cluster)
        return spec._replace(
            loss=tf.cast(loss, tf.float32),
            train_op=tf.group(global_step.assign(step), name="train_op"),
            training_hooks=(guard, *spec.training_hooks),
        )

    def _combine(self, gradients: list[Any], sources: list[Any]) -> list[Any]:
        """Gradients with respect to anything but weights belong to this rank's examples."""
        places = [n for n, x in enumerate(sources) if gradients[n] is not None and _is_variable(x)]
        if self._cluster.size == 1 or not places:
            return gradients
        options = self._options
        own = [gradients[place] for place in places]
        if options.ranks.use_adasum or options.ranks.herring:  # Those take no sparse ones.
            own = list(map(tf.convert_to_tensor, own))
        self._exchanges += 1
        width = 2 if options.gradients.fp16_allreduce else 4
        self.gradient_bytes += width * sum(sources[n].shape.num_elements() or 0 for n in places)
        name = f"gradient{self._exchanges}"
        combined = self._cluster.combine_gradients(own, name, options.gradients.fp16_allreduce)
        by_place = dict(zip(places, combined, strict=True))
        return [by_place.get(place, gradient) for place, gradient in enumerate(gradients)]


class _Guard(tf.train.SessionRunHook):
    """What it raises, every rank raises. The update is made by then, so nothing is saved."""

    def __init__(
        self, step: Tensor, failures: Tensor, store_step: Tensor, cluster: Cluster
    ) -> None:
        self._fetches, self._store_step = tf.train.SessionRunArgs((step, failures)), store_step
        self._replicas, self._runs = ReplicaCheck(cluster), 0

    def before_run(self, run_context: Any) -> Any:
        return self._fetches

    def after_run(self, run_context: Any, run_values: Any) -> None:
        step, failures = run_values.results
        if failures:
            raise InputError(
                f"the loss of step {step} is NaN, so training stopped. Earlier checkpoints are "
                "unharmed. Lower the learning rate."
            )
        # At each doubling, since a warm-up may move nothing at first. Each save checks too.
        self._runs += 1
        if self._runs.bit_count() == 1 and (who := self._replicas.difference(run_context.session)):
            raise InputError(
                f"{who} after step {step}: the model_fn changes it by something other than "
                "gradients, so the ranks would drift apart. Pass that change through "
                "hvd.allreduce, or train on one rank."
            )

    def end(self, session: Session) -> None:
        session.run(self._store_step)


def _is_variable(source: Any) -> bool:
    return isinstance(source, tf.Variable) or source.op.type in ("VariableV2", "VarHandleOp")


def _require_plain_variables() -> None:
    parts = [v.op.name for v in tf.global_variables() if getattr(v, "_save_slice_info", None)]
    others = [x.name for x in tf.get_collection(tf.GraphKeys.SAVEABLE_OBJECTS)]
    if unsaved := parts + others:
        raise InputError(
            f"--model: {unsaved[0]} is a partitioned variable, table or iterator, which "
            "harness.train cannot save. Run the script itself with harness.legacy."
        )
