"""`PlainDriver`, which runs ordinary Estimator code: `input_fn`s, and a "plain" `model_fn`.

A plain `model_fn` builds its own train op, and does not call the harness's `TrainOp.minimize`.
"""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

from harness.checkpoints.rank_states import RankState
from harness.compat import Session
from harness.training import run_config
from harness.training.context import Role, StepContext, call_model_fn
from harness.training.driver import UserModelDriver
from harness.training.inputs import RankInput
from harness.training.plain.exact_resume import ExactResumeHook, find_resume_point
from harness.training.plain.inner_gradients import InnerGradientsFound
from harness.training.plain.inputs import EvaluationInput, TrainingInput, input_fn_of
from harness.training.plain.train_op import PlainTrainOp
from harness.training.plain.whole_updates import WholeUpdatesHook
from harness.training.run_plan import OpenInput
from harness.training.train_op import BaseTrainOp
from harness.training.workers import ModelNeeds

log = logging.getLogger(__name__)


class PlainDriver(UserModelDriver):
    """The driver for ordinary Estimator code: a `model_fn` with its own train op, and `input_fn`s.

    It also saves and restores the state that such code keeps outside its checkpointed variables. In
    training, the job's `model_fn` gets `PlainTrainOp.adopt` as `params["adopt"]`, and builds the
    user's model through it.
    """

    needs = ModelNeeds(has_long_steps=False, uses_compute_dtype=False)
    metrics_may_be_nan = restores_every_variable = True
    # The calls of `tf.gradients` that the last attempt to build the graph found to be inner ones.
    _inner_calls = frozenset[int]()

    def open_training_input(self, records: OpenInput, lookahead: int) -> RankInput:
        """Returns this rank's input from the user's training `input_fn`, which `records` holds.

        It first reads the rank's saved state from the checkpoint, so every rank must call it.
        `lookahead` is ignored.
        """
        self._source, cluster = input_fn_of(records), self.worker.cluster
        self._resume_point = find_resume_point(self.state, self._source, cluster)
        return TrainingInput(self.state, self.worker, records, self._resume_point.beginning)

    def open_evaluation_input(self, records: OpenInput, role: Role) -> RankInput:
        return EvaluationInput(self.state, self.worker, records, role)

    def build_training(self, data: RankInput) -> tuple[Any, BaseTrainOp]:
        """Builds the user's model on the input `data`, and wraps the model's own train op.

        It returns the `EstimatorSpec` and the `PlainTrainOp`. It also creates the hook that
        restores this rank's iterator and random state, which `training_hooks` later returns.
        """
        plan, cluster, chosen = self.state.plan, self.worker.cluster, self.worker.compute_options
        compute = run_config.make_compute(chosen, training=True)
        train_op = self._train_op = PlainTrainOp(
            plan.options.gradients,
            chosen.loss_scaling,
            cluster,
            plan.callbacks,
            data.feed,
            self.state.start.step,
            self._inner_calls,
        )
        self._seed(compute, train_op)
        context = StepContext(compute, "train")
        spec = call_model_fn(plan.job, data.feed.features, context, adopt=train_op.adopt)
        self._resume = ExactResumeHook(
            self._resume_point, self._source, cluster, data.feed, train_op, chosen.threads
        )
        return spec, train_op

    def training_hooks(self, users_hooks: list[Any]) -> list[Any]:
        """Returns the user's hooks, between the hooks that restore this rank's state on resuming.

        All are wrapped, so that they see one `session.run` for each weight update, even if an
        update takes several micro-batches or is repeated after an overflow.
        """
        hooks = [self._resume, *users_hooks, self._resume.variables]
        return WholeUpdatesHook(self._train_op, hooks).hooks

    def train(self, run_estimator: Callable[[], object]) -> None:
        """Trains by calling `run_estimator`, a function that makes one call of `Estimator.train`.

        It calls that again in two cases. If the model turns out to use gradients inside its loss,
        the graph is rebuilt without averaging those. If a resumed input turns out to have no
        batches left, it is restarted from its beginning.
        """
        try:
            run_estimator()
        except InnerGradientsFound as found:
            log.info(
                "The model uses some gradients to compute its loss, as in meta-learning. Those "
                "inner gradients are neither averaged over the ranks nor accumulated."
            )
            self._inner_calls = found.calls
            run_estimator()
        if self._resume.was_replayed_to_its_end:
            log.info("The training input had ended at the checkpoint, so it begins again.")
            self._resume_point = dataclasses.replace(self._resume_point, place=None)
            run_estimator()

    def rank_states(self, session: Session) -> list[RankState]:
        return self._resume.collect(session)
