"""`Driver`: everything in a run that depends on the kind of model.

The runner chooses one driver class, and the trainer, the evaluator and the hooks only call it.
`Driver` runs our own models, `UserModelDriver` a user's `Model`, and `plain.driver.PlainDriver` a
plain `model_fn`.
"""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from harness.checkpoints.rank_states import RankState
from harness.compat import Session, Tensor, estimator, tf
from harness.errors import InputError
from harness.graph_edits import rules, strided_gradients
from harness.graph_edits.equal_updates import EqualUpdates
from harness.graph_edits.rule import Rule
from harness.nn.compute import Compute
from harness.training import run_config, validation
from harness.training.context import Role, StepContext, call_model_fn
from harness.training.hooks.metrics import MetricsHook
from harness.training.inputs import RankInput, RecordInput
from harness.training.run_plan import OpenInput
from harness.training.run_state import RunState
from harness.training.train_op import BaseTrainOp, Recipe, TrainOp
from harness.training.workers import ModelNeeds, Worker

log = logging.getLogger(__name__)


class Driver:
    """Opens a model's inputs, builds its graphs and gives its hooks, on one rank.

    This class serves a model that reads records and calls `TrainOp.minimize`.

    Args:
        state: The run, and the checkpoint that it starts from.
        worker: This rank.
    """

    needs = ModelNeeds(has_long_steps=True, uses_compute_dtype=True)
    # Whether a checkpoint is still healthy if the loss has risen a lot, as a GAN's may.
    loss_may_rise = False
    # Whether a metric other than the loss may be NaN, as the precision of no predictions is.
    metrics_may_be_nan = False
    # Whether evaluation must find every variable in the checkpoint, as `Estimator.evaluate` does.
    restores_every_variable = False
    validation_class: type[validation.Validation] = validation.InTrainingGraph

    def __init__(self, state: RunState, worker: Worker) -> None:
        self.state, self.worker = state, worker

    def estimator(self, model_fn: Callable[..., Any], scratch_dir: Path) -> Any:
        """Returns an Estimator with this rank's RunConfig, which edits each finished graph."""

        def edited_model_fn(features: Any, mode: str) -> Any:
            wanted = self.worker.graph_rules()
            if mode == estimator.ModeKeys.TRAIN:
                wanted += self._training_rules(tf.nest.flatten(features, expand_composites=True))
            spec = model_fn(features, mode)
            rules.apply(tf.get_default_graph(), wanted)
            return spec

        session_config, rank = self.worker.session_config, self.worker.cluster.rank
        config = run_config.run_config(session_config, self.state.start.seed, rank, scratch_dir)
        return estimator.Estimator(edited_model_fn, config=config)

    def open_training_input(self, records: OpenInput, lookahead: int) -> RankInput:
        """Opens the training input at its saved position, to read `lookahead` batches ahead."""
        return RecordInput(self.state, self.worker, records, "train", lookahead)

    def open_evaluation_input(self, records: OpenInput, role: Role) -> RankInput:
        """Opens an input for validation, evaluation or prediction."""
        return RecordInput(self.state, self.worker, records, role)

    def build_training(self, data: RankInput) -> tuple[Any, BaseTrainOp]:
        """Builds the model in the default graph. Returns its `EstimatorSpec` and its train op."""
        plan, worker = self.state.plan, self.worker
        compute = run_config.make_compute(worker.compute_options, training=True)
        train_op = TrainOp(
            plan.options.gradients,
            worker.compute_options.loss_scaling,
            worker.cluster,
            compute,
            plan.callbacks,
            data.feed.usable,
            self.state.start.offset,
        )
        self._seed(compute, train_op)
        spec = call_model_fn(plan.job, data.feed.features, StepContext(compute, "train", train_op))
        if not hasattr(train_op, "outcome"):
            raise InputError(
                "the Model's model_fn made a train op of its own, so its gradients would not be "
                'averaged over the ranks. Use params["context"].train_op.minimize(loss, recipe) '
                "as the EstimatorSpec's train_op."
            )
        if not plan.options.benchmark:
            _warn_of_long_warm_up(train_op.recipe, plan.options.num_train_steps)
        return spec, train_op

    def build_evaluation(self, data: RankInput, **options: Any) -> tuple[Any, MetricsHook]:
        """Builds the model for an evaluation input. `options` go to the `MetricsHook`."""
        compute = run_config.make_compute(self.worker.compute_options, training=False)
        spec = call_model_fn(
            self.state.plan.job, data.feed.features, StepContext(compute, data.role)
        )
        return spec, MetricsHook(
            spec, data, self.worker.cluster, may_be_nan=self.metrics_may_be_nan, **options
        )

    def training_hooks(self, users_hooks: list[Any]) -> list[Any]:
        """Returns the hooks that run before the harness's own, given those of the user's code."""
        return users_hooks

    def train(self, run_estimator: Callable[[], object]) -> None:
        """Trains to the end, by calling `run_estimator` as often as that takes."""
        run_estimator()

    def rank_states(self, session: Session) -> list[RankState]:
        """Returns what a checkpoint must hold of each rank, besides variables and data positions.

        Every rank calls it at each save. Stateless random ops and record files leave nothing.
        """
        return []

    def _training_rules(self, batch: Sequence[Tensor]) -> list[Rule]:
        """Returns the graph edits that only training needs, given the model's input tensors."""
        return []

    def _seed(self, compute: Compute, train_op: BaseTrainOp) -> None:
        """Makes the model's stateless random ops depend on the seed, the rank and the step."""
        stream = tf.constant(self.state.start.seed + (self.worker.cluster.rank << 32), tf.int64)
        compute.seed = tf.stack([stream, train_op.micro_step])


class UserModelDriver(Driver):
    """The driver for a user's `Model`.

    It adds safeguards that our own models do not need. It validates in a separate graph, runs
    `UPDATE_OPS` with each step, and warns of stateful random ops.
    """

    needs = ModelNeeds(has_long_steps=False, uses_compute_dtype=True)
    loss_may_rise = True
    validation_class = validation.InOwnGraph

    def __init__(self, state: RunState, worker: Worker) -> None:
        super().__init__(state, worker)
        if worker.compute_options.device == "cpu":
            strided_gradients.mend(also_in_plain_graphs=False)

    def build_training(self, data: RankInput) -> tuple[Any, BaseTrainOp]:
        spec, train_op = super().build_training(data)
        _warn_of_stateful_randomness()
        updates = tf.get_collection(tf.GraphKeys.UPDATE_OPS)
        return spec._replace(train_op=tf.group(spec.train_op, updates)), train_op

    def _training_rules(self, batch: Sequence[Tensor]) -> list[Rule]:
        on_gpus = self.worker.compute_options.device != "cpu" and self.worker.cluster.size > 1
        return [EqualUpdates(batch)] if on_gpus else []


def _warn_of_long_warm_up(recipe: Recipe, steps: int) -> None:
    schedule: Any = recipe.learning_rate
    reached = getattr(schedule, "highest_if_unfinished", lambda steps: None)(steps)
    if reached is not None:
        log.warning(
            "the learning-rate warm-up takes %d steps and the run only %d, so the learning rate "
            "rises to %.3g and never reaches its peak of %.3g. %s.",
            *(schedule.warmup_steps, steps, reached, schedule.peak, recipe.warm_up_remedy),
        )


def _warn_of_stateful_randomness() -> None:
    for op in tf.get_default_graph().get_operations():
        if op.type.startswith("Random") and "/Initializer/" not in op.name:
            log.warning(
                "%s is a stateful random op. Checkpoints do not store its state, so a resumed "
                "run will get other random values. Use a stateless op, with the seed from "
                'params["context"].compute.random_key().',
                op.name,
            )
            return
