"""Training: wires a model's `model_fn`, its input and the hooks into `Estimator.train`."""

import contextlib
import functools
import logging
from collections.abc import Sequence
from typing import Any, cast

from harness.checkpoints import assets
from harness.checkpoints.directory import CheckpointDir
from harness.checkpoints.saving import BackgroundSaver
from harness.compat import Session, Tensor, estimator, tf
from harness.data.input_fn import InputFn
from harness.errors import InputError
from harness.logs.clock import Clock
from harness.logs.progress import Progress
from harness.nn.compute import Compute
from harness.training import exporter, peak, run_config, user_savers, validation
from harness.training.context import StepContext, call_model_fn
from harness.training.hooks.checkpointer import Checkpointer
from harness.training.hooks.exact_resume import ExactResumeHook
from harness.training.hooks.graph_dump import GraphDumpHook
from harness.training.hooks.profiler import ProfilerHook
from harness.training.hooks.save_eval_stop import MAX_STEPS_BETWEEN_VOTES, SaveEvalStopHook
from harness.training.hooks.stop_requests import StopRequests, UserHook
from harness.training.hooks.table_broadcast import BroadcastHook
from harness.training.hooks.throughput import LogSettings, ThroughputHook
from harness.training.hooks.time_breakdown import TimeBreakdown
from harness.training.hooks.whole_updates import WholeUpdatesHook
from harness.training.inner_gradients import InnerGradientsFound
from harness.training.inputs import RankInput
from harness.training.resume import describe_changes
from harness.training.run_plan import OpenInput
from harness.training.run_state import RunState
from harness.training.train_op import BaseTrainOp, Recipe, TrainOp
from harness.training.user_train_op import UserTrainOp
from harness.training.workers import Worker

log = logging.getLogger(__name__)


def train(state: RunState, worker: Worker, user_hooks: Sequence[Any]) -> int:
    """Trains, if there is anything left to train. Returns the step reached, which is saved."""
    plan, options, start = state.plan, state.plan.options, state.start
    if plan.train is None:
        return start.step
    if start.step >= state.stop_step:
        _explain_no_steps(state)
        return start.step
    log.info("Seed %d%s.", start.seed, " (drawn)" if options.seed is None else "")
    if earlier := state.finder.earlier:
        before, after = (
            {**m.flags, **m.settings, **m.versions, "seed": m.seed}
            for m in (earlier, state.manifest)
        )
        if changed := describe_changes(before, after):
            log.warning("changed since the checkpoint: %s.", changed)
    if (profiled := options.debug.profile_steps) and profiled[0] > state.job_end_step:
        raise InputError(
            f"--profile_steps begins at step {profiled[0]}, but training ends at step "
            f"{state.job_end_step}. Name earlier steps."
        )
    step = Trainer(state, worker, plan.train, user_hooks).train()
    if plan.owns_output_dir and (options.infers or exporter.exports(plan)):
        worker.cluster.from_chief(state.finder.follow_training)
    return step


class Trainer:
    """One call of `Estimator.train`, with the `model_fn` and the hooks that it needs."""

    def __init__(
        self, state: RunState, worker: Worker, records: OpenInput, user_hooks: Sequence[Any]
    ) -> None:
        self._state, self._worker, self._options = state, worker, state.plan.options
        self._requests, self._may_be_stopped = StopRequests(), bool(user_hooks)
        self._user_hooks, self._inner_calls = user_hooks, frozenset[int]()
        self._cleanup = contextlib.ExitStack()
        # On a GPU, a vote is counted one micro-batch after it is cast.
        lookahead = MAX_STEPS_BETWEEN_VOTES + 1 + (worker.compute_options.device == "gpu")
        self._data = RankInput(state, worker, records, "train", lookahead)
        self._exact_resume = None
        if isinstance(records.source, InputFn):
            self._exact_resume = ExactResumeHook(state, records.source, worker.cluster)
            self._data.beginning = self._exact_resume.beginning

    def train(self) -> int:
        # With saving off, `train` never creates its directory.
        scratch = self._options.output_dir / ".estimator"
        train_estimator = self._worker.estimator(self._model_fn, self._state.start.seed, scratch)
        savers = user_savers.redirected(self._options.output_dir, self._worker.cluster.is_chief)
        with self._requests.listening(), savers, self._cleanup:
            try:
                train_estimator.train(self._data.input_fn)
            except InnerGradientsFound as found:
                log.info("The model has inner gradients, which stay those of each micro-batch.")
                self._inner_calls = found.calls
                train_estimator.train(self._data.input_fn)
            if self._exact_resume and self._exact_resume.was_replayed_to_its_end:
                log.info("The input had ended, so it begins again.")
                train_estimator.train(self._data.input_fn)
        control = self._control
        if control.error:
            raise control.error
        if control.step < self._state.stop_step and not control.requested_stop:
            log.warning("the input ended at step %d, and so did training.", control.step)
        return control.step

    def _model_fn(self, features: dict[str, Tensor], mode: str) -> Any:
        """The model's own `model_fn`, with our train op, scaffold and hooks."""
        state, cluster = self._state, self._worker.cluster
        compute = run_config.make_compute(self._worker.compute_options, training=True)
        train_op = self._train_op(compute)
        stream = tf.constant(state.start.seed + (cluster.rank << 32), tf.int64)
        compute.seed = tf.stack([stream, train_op.micro_step])
        context = StepContext(compute, "train", cast(TrainOp, train_op))
        spec = call_model_fn(state.plan.job, features, mode, context)
        if not hasattr(train_op, "outcome"):
            raise InputError(
                "the Model's model_fn made a train op of its own, whose gradients would skip the "
                'all-reduce. Return the one of params["context"].train_op.minimize.'
            )
        if isinstance(train_op, TrainOp) and not self._options.benchmark:
            _warn_of_long_warm_up(train_op.recipe, self._options.num_train_steps)
        if self._options.eval_every_steps:
            self._build_validation()

        scaffold = cluster.together(lambda: state.finder.scaffold(spec.scaffold))
        # Only now is the checkpoint known to fit, and so only now is anything written.
        cluster.from_chief(self._write_first_files)
        own_hooks = [*spec.training_hooks, *spec.training_chief_hooks]
        if not cluster.is_chief:
            own_hooks = [x for x in spec.training_hooks if not user_savers.is_saver_hook(x)]
        self._may_be_stopped |= bool(own_hooks)
        saver, hooks = (
            None,
            [UserHook(hook, self._requests) for hook in (*self._user_hooks, *own_hooks)],
        )
        if cluster.is_chief:
            keep = self._options.checkpoints.keep_checkpoint_max
            store = CheckpointDir(self._options.output_dir, user_savers.number_to_keep(spec, keep))
            saver = BackgroundSaver(store, scaffold, train_op.saved_constants)
            self._cleanup.callback(saver.close)
        if self._options.debug.dump_graph:
            hooks.append(GraphDumpHook(self._options.output_dir, scaffold, cluster))
        if self._exact_resume and isinstance(train_op, UserTrainOp):
            threads = self._worker.compute_options.threads
            self._exact_resume.attach(self._data.feed, train_op, threads)
            around = [self._exact_resume, *hooks, self._exact_resume.variables]
            hooks = WholeUpdatesHook(train_op, around).hooks
        return estimator.EstimatorSpec(
            mode,
            # Estimator would abort one rank on a NaN. `SaveEvalStopHook` stops all, and saves.
            loss=tf.where_v2(tf.is_nan(spec.loss), float("inf"), spec.loss),
            train_op=spec.train_op,
            scaffold=scaffold,
            training_hooks=[
                *hooks,
                *self._hooks(train_op, saver),
                BroadcastHook(cluster, scaffold),
            ],
        )

    def _train_op(self, compute: Compute) -> BaseTrainOp:
        plan, start, feed = self._state.plan, self._state.start, self._data.feed
        cluster, scaling = self._worker.cluster, self._worker.compute_options.loss_scaling
        options = self._options.gradients
        if plan.job.graph.has_own_train_op:
            return UserTrainOp(
                options, scaling, cluster, plan.callbacks, feed, start.step, self._inner_calls
            )
        return TrainOp(
            options, scaling, cluster, compute, plan.callbacks, feed.usable, start.offset
        )

    def _write_first_files(self) -> None:
        if self._state.plan.owns_output_dir:
            assets.write(self._options.output_dir, self._state.plan.job.assets)
            self._state.manifest.write(self._options.output_dir)
        self._worker.reporter.open(self._state.log_parameters)
        self._worker.reporter.training_started(self._state.start.step)

    def _hooks(self, train_op: BaseTrainOp, saver: BackgroundSaver | None) -> list[Any]:
        state, worker, options = self._state, self._worker, self._options
        cluster, clock = worker.cluster, Clock(state.plan.job.log_style.warm_up_updates)
        # The chief may have hooks that the others lack, and all must vote at the same moments.
        may_be_stopped = any(cluster.gather(self._may_be_stopped))
        self._control = SaveEvalStopHook(
            train_op.outcome,
            self._data,
            Checkpointer(saver, cluster, state, self._exact_resume),
            self._validate,
            state=state,
            worker=worker,
            requests=self._requests,
            clock=clock,
            vote_every_step=cluster.size == 1 or may_be_stopped,
        )
        hooks = [self._throughput_hook(train_op, clock), self._control]
        if (steps := options.debug.profile_steps) and cluster.is_chief:
            counter = (train_op.outcome.step, state.start.step)
            hooks.insert(0, ProfilerHook(steps, options.output_dir, clock, *counter))
        return hooks

    def _throughput_hook(self, train_op: BaseTrainOp, clock: Clock) -> ThroughputHook:
        state, worker, options = self._state, self._worker, self._options
        compute, reporter = worker.compute_options, worker.reporter
        progress = Progress("Training", "steps", state.stop_step, state.start.step)
        if worker.cluster.is_chief:
            self._cleanup.enter_context(progress)
        batch = state.manifest.settings.get("global_batch", 0)
        every, is_scaled = options.debug.display_loss_steps, bool(compute.loss_scaling)
        settings = LogSettings(every, batch, is_scaled, compute.device)
        measure = functools.partial(peak.flops_per_second, worker.session_config, compute.precision)
        breakdown = TimeBreakdown(
            clock, worker.cluster, reporter, measure, options.benchmark, train_op.gradient_bytes
        )
        feed = self._data.feed
        return ThroughputHook(train_op, feed, settings, clock, reporter, progress, breakdown)

    def _build_validation(self) -> None:
        plan, worker, best = self._state.plan, self._worker, self._options.checkpoints.keep_best
        assert plan.validation is not None
        data = RankInput(self._state, worker, plan.validation, "validation")
        kind = validation.InOwnGraph if plan.has_users_model else validation.InTrainingGraph
        self._validation = kind(self._state, worker, data)
        self._cleanup.callback(self._validation.close)
        if best and best not in self._validation.metrics.names:
            names = ", ".join(self._validation.metrics.names)
            raise InputError(f"--keep_best={best} is not a metric. Give one of {names}.")

    def _validate(self, session: Session, step: int, is_last: bool) -> dict[str, float]:
        is_repeat = is_last and self._options.do_eval and not self._options.checkpoints.keep_best
        if is_repeat and not self._state.plan.job.evaluation.validates_last_step:
            return {}
        results = self._validation.run(session, lambda: self._requests.signal is not None)
        if results:
            self._worker.reporter.validated(step, results)
            self._worker.reporter.pictured(step, self._validation.metrics.pictures)
        return results


def _warn_of_long_warm_up(recipe: Recipe, steps: int) -> None:
    schedule: Any = recipe.learning_rate
    reached = getattr(schedule, "highest_if_unfinished", lambda steps: None)(steps)
    if reached is not None:
        log.warning(
            "the warm-up takes %d steps and the run only %d, so the learning rate reaches %.3g, "
            "and never %.3g. %s.",
            *(schedule.warmup_steps, steps, reached, schedule.peak, recipe.warm_up_remedy),
        )


def _explain_no_steps(state: RunState) -> None:
    if state.start.step >= state.job_end_step:
        log.info("Training is complete: it ends at step %d.", state.job_end_step)
    elif state.start.step or not state.plan.options.infers:
        log.info("This start is limited to no steps, so it trains nothing.")
    else:
        raise InputError(
            "this start is limited to no steps, and has nothing to evaluate. Lift that."
        )
