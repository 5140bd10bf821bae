"""`Driver`: the parts of training and evaluation that depend on the kind of model.

The runner chooses one driver class, and the trainer, the evaluator and the hooks only call it.
`Driver` runs the built-in models, and `UserModelDriver` a user's `harness.modeling.Model`.
`plain.driver.PlainDriver` runs an ordinary Estimator `model_fn`, which builds its own train op.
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
    """Opens a model's inputs, builds its training and evaluation graphs, and supplies its hooks.

    Each rank has one, which the trainer and the evaluator call. This class serves the built-in
    models, which read records and call `TrainOp.minimize`. Its subclasses serve users' models.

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
        """Returns an Estimator for `model_fn`, with this rank's `RunConfig`.

        After `model_fn` has built a graph, the Estimator applies the graph edits that this rank
        needs, such as the workarounds for oneDNN.

        Args:
            model_fn: Takes only (features, mode), and returns an `EstimatorSpec`.
            scratch_dir: The Estimator's `model_dir`, in which no checkpoints are saved.
        """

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
        """Returns this rank's training input, which starts at the checkpoint's data position.

        Args:
            records: The job's training data.
            lookahead: How many batches to read ahead of training.
        """
        return RecordInput(self.state, self.worker, records, "train", lookahead)

    def open_evaluation_input(self, records: OpenInput, role: Role) -> RankInput:
        """Returns this rank's input that reads the data `records` once, for evaluation.

        `role` is "validation" (evaluation during training), "eval" or "predict".
        """
        return RecordInput(self.state, self.worker, records, role)

    def build_training(self, data: RankInput) -> tuple[Any, BaseTrainOp]:
        """Builds the model's training graph on `data`, this rank's input, in the default graph.

        Call `data.input_fn` first. It returns the `EstimatorSpec`, and the `BaseTrainOp` object
        from which the hooks fetch each step's results.
        """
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
        """Builds the model on the evaluation input `data`, whose `input_fn` has been called.

        It returns the `EstimatorSpec`, and the `MetricsHook` that computes the metrics over all
        ranks. `options` are further arguments for that hook.
        """
        compute = run_config.make_compute(self.worker.compute_options, training=False)
        spec = call_model_fn(
            self.state.plan.job, data.feed.features, StepContext(compute, data.role)
        )
        return spec, MetricsHook(
            spec, data, self.worker.cluster, may_be_nan=self.metrics_may_be_nan, **options
        )

    def training_hooks(self, users_hooks: list[Any]) -> list[Any]:
        """Returns the training hooks that run before the harness's own, given the user's hooks.

        Here that is `users_hooks` unchanged. A subclass may wrap them, or add to them.
        """
        return users_hooks

    def train(self, run_estimator: Callable[[], object]) -> None:
        """Trains by calling `run_estimator`, a function that makes one call of `Estimator.train`.

        Here it is called once. A subclass may call it again, such as to rebuild the graph.
        """
        run_estimator()

    def rank_states(self, session: Session) -> list[RankState]:
        """Returns what a checkpoint must hold of each rank, besides variables and data positions.

        Every rank calls it at each save. Here the list is empty, since a model with stateless
        random ops and record files has no other state. `PlainDriver` returns iterator and random
        states.
        """
        return []

    def _training_rules(self, batch: Sequence[Tensor]) -> list[Rule]:
        """Returns the graph edits that only training needs, given the model's input tensors.

        Here there are none. A subclass may return some.
        """
        return []

    def _seed(self, compute: Compute, train_op: BaseTrainOp) -> None:
        """Sets `compute.seed`, from which the model's stateless random ops take their seeds.

        It combines the run's seed, the rank and `train_op.micro_step`, so a resumed run gets the
        same random values as an uninterrupted one.
        """
        stream = tf.constant(self.state.start.seed + (self.worker.cluster.rank << 32), tf.int64)
        compute.seed = tf.stack([stream, train_op.micro_step])


class UserModelDriver(Driver):
    """Builds the training and evaluation graphs of a user's `harness.modeling.Model`.

    It adds safeguards that the built-in models do not need. It evaluates during training in a
    separate graph, runs `UPDATE_OPS` with each step, and warns of stateful random ops.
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
