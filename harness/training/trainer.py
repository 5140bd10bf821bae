"""Training: wires a model's `model_fn`, its input and the hooks into `Estimator.train`."""

import contextlib
import logging
from collections.abc import Sequence
from typing import Any

from harness.checkpoints import assets
from harness.checkpoints.directory import CheckpointDir
from harness.checkpoints.saving import BackgroundSaver
from harness.compat import Session, Tensor, estimator, tf
from harness.errors import InputError
from harness.logs.clock import Clock
from harness.logs.progress import Progress
from harness.training import exporter, user_savers
from harness.training.driver import Driver
from harness.training.hooks.checkpointer import Checkpointer
from harness.training.hooks.graph_dump import GraphDumpHook
from harness.training.hooks.metrics import MetricsHook
from harness.training.hooks.profiler import ProfilerHook
from harness.training.hooks.save_eval_stop import MAX_STEPS_BETWEEN_SYNCS, SaveEvalStopHook
from harness.training.hooks.stop_requests import StopRequests, UserHook
from harness.training.hooks.table_broadcast import BroadcastHook
from harness.training.hooks.throughput import ThroughputHook
from harness.training.resume import describe_changes
from harness.training.run_plan import OpenInput
from harness.training.run_state import RunState
from harness.training.train_op import BaseTrainOp

log = logging.getLogger(__name__)


def train(driver: Driver, user_hooks: Sequence[Any]) -> int:
    """Trains the run's model, if any steps remain, and returns the global step that it reached.

    All ranks must call it.

    Args:
        driver: Builds the model and its input, and holds the run's flags and starting checkpoint.
        user_hooks: Further `SessionRunHook`s to train with.
    """
    state = driver.state
    plan, options, start = state.plan, state.plan.options, state.start
    if plan.train is None:
        return start.step
    if start.step >= state.stop_step:
        _explain_no_steps(state)
        return start.step
    is_given = start.seed in (options.seed, plan.job.seed)
    log.info("Seed %d%s.", start.seed, "" if is_given else " (chosen at random)")
    if earlier := state.finder.earlier:
        before, after = (
            {**m.flags, **m.settings, **m.versions, "seed": m.seed}
            for m in (earlier, state.manifest)
        )
        if changed := describe_changes(before, after):
            log.warning("these settings have changed since the checkpoint was saved: %s.", changed)
    if (profiled := options.debug.profile_steps) and profiled[0] > state.job_end_step:
        raise InputError(
            f"--profile_steps begins at step {profiled[0]}, but training ends at step "
            f"{state.job_end_step}. Set --profile_steps to earlier steps."
        )
    step = Trainer(driver, plan.train, user_hooks).train()
    if plan.owns_output_dir and (options.infers or exporter.exports(plan)):
        driver.worker.cluster.from_chief(state.finder.follow_training)
    return step


class Trainer:
    """Runs `Estimator.train` on one rank, with hooks that restore, log, evaluate, save and stop.

    Args:
        driver: Builds the model and its input, and holds the run's flags and starting checkpoint.
        records: The training data.
        user_hooks: Further `SessionRunHook`s to train with.
    """

    def __init__(self, driver: Driver, records: OpenInput, user_hooks: Sequence[Any]) -> None:
        self._driver, self._state, self._worker = driver, driver.state, driver.worker
        self._options, self._user_hooks = driver.state.plan.options, user_hooks
        self._requests, self._may_be_stopped = StopRequests(), bool(user_hooks)
        self._cleanup = contextlib.ExitStack()
        # On a GPU, the all-gather of stop and save requests finishes one micro-batch later.
        lookahead = MAX_STEPS_BETWEEN_SYNCS + 1 + (self._worker.compute_options.device == "gpu")
        self._data = driver.open_training_input(records, lookahead)

    def train(self) -> int:
        """Trains until the last step, the input's end or a stop, and returns the step reached.

        If a signal or a failure on any rank stopped training, it raises that error after saving.
        """
        # With saving off, `train` never creates its directory.
        scratch = self._options.output_dir / ".estimator"
        train_estimator = self._driver.estimator(self._model_fn, scratch)
        savers = user_savers.redirected(self._options.output_dir, self._worker.cluster.is_chief)
        with self._requests.listening(), savers, self._cleanup:
            self._driver.train(lambda: train_estimator.train(self._data.input_fn))
        control = self._control
        if control.error:
            raise control.error
        if control.step < self._state.stop_step and not control.requested_stop:
            log.warning(
                "the input ended at step %d, so training stopped before its last step. To train "
                "for longer, make the input repeat.",
                control.step,
            )
        return control.step

    def _model_fn(self, features: dict[str, Tensor], mode: str) -> Any:
        """Builds the training graph, as the `model_fn` that Estimator calls.

        It returns the model's `EstimatorSpec`, with a Scaffold that loads the checkpoint and with
        the harness's hooks. On the chief, it also writes the run's manifest and opens the logs.
        """
        cluster = self._worker.cluster
        spec, train_op = self._driver.build_training(self._data)
        if self._options.eval_every_steps:
            self._build_validation()
        scaffold = cluster.together(lambda: self._state.finder.scaffold(spec.scaffold))
        # Only now is the checkpoint known to fit, and so only now is anything written.
        cluster.from_chief(self._write_first_files)
        saver = self._start_saver(spec, scaffold, train_op) if cluster.is_chief else None
        return estimator.EstimatorSpec(
            mode,
            # Estimator would abort one rank on a NaN. `SaveEvalStopHook` stops all, and saves.
            loss=tf.where_v2(tf.is_nan(spec.loss), float("inf"), spec.loss),
            train_op=spec.train_op,
            scaffold=scaffold,
            training_hooks=[
                *self._driver.training_hooks(self._users_hooks(spec, scaffold)),
                *self._hooks(train_op, saver),
                BroadcastHook(cluster, scaffold),
            ],
        )

    def _start_saver(self, spec: Any, scaffold: Any, train_op: BaseTrainOp) -> BackgroundSaver:
        keep = user_savers.number_to_keep(spec, self._options.checkpoints.keep_checkpoint_max)
        store = CheckpointDir(self._options.output_dir, keep)
        saver = BackgroundSaver(store, scaffold, train_op.saved_constants)
        self._cleanup.callback(saver.close)
        return saver

    def _users_hooks(self, spec: Any, scaffold: Any) -> list[Any]:
        """Returns the training hooks that the harness's caller, the model and --dump_graph ask for.

        The first two kinds are wrapped, so that a request to stop applies to all ranks. `spec` is
        the model's `EstimatorSpec`, and `scaffold` supplies the Saver for --dump_graph.
        """
        cluster, of_model = self._worker.cluster, [*spec.training_hooks, *spec.training_chief_hooks]
        if not cluster.is_chief:
            of_model = [x for x in spec.training_hooks if not user_savers.is_saver_hook(x)]
        self._may_be_stopped |= bool(of_model)
        hooks: list[Any] = [UserHook(x, self._requests) for x in (*self._user_hooks, *of_model)]
        if self._options.debug.dump_graph:
            hooks.append(GraphDumpHook(self._options.output_dir, scaffold, cluster))
        return hooks

    def _write_first_files(self) -> None:
        if self._state.plan.owns_output_dir:
            assets.write(self._options.output_dir, self._state.plan.job.assets)
            self._state.manifest.write(self._options.output_dir)
        self._worker.reporter.open(self._state.log_parameters)
        self._worker.reporter.training_started(self._state.start.step)

    def _hooks(self, train_op: BaseTrainOp, saver: BackgroundSaver | None) -> list[Any]:
        driver, state, worker, options = self._driver, self._state, self._worker, self._options
        cluster, clock = worker.cluster, Clock(state.plan.job.log_style.warm_up_updates)
        # The chief may have hooks that the others lack, and all must sync at the same steps.
        may_be_stopped = any(cluster.gather(self._may_be_stopped))
        self._control = SaveEvalStopHook(
            train_op,
            self._data,
            Checkpointer(saver, cluster, state, driver.rank_states, driver.loss_may_rise),
            self._validate,
            state=state,
            worker=worker,
            requests=self._requests,
            clock=clock,
            sync_every_step=cluster.size == 1 or may_be_stopped,
        )
        progress = Progress("Training", "steps", state.stop_step, state.start.step)
        if cluster.is_chief:
            self._cleanup.enter_context(progress)
        hooks = [
            ThroughputHook(train_op, self._data.feed, state, worker, clock, progress),
            self._control,
        ]
        if (steps := options.debug.profile_steps) and cluster.is_chief:
            counter = (train_op.outcome.step, state.start.step)
            hooks.insert(0, ProfilerHook(steps, options.output_dir, clock, *counter))
        return hooks

    def _build_validation(self) -> None:
        driver, records = self._driver, self._state.plan.validation
        assert records is not None
        data = driver.open_evaluation_input(records, "validation")

        def build() -> tuple[Any, MetricsHook]:
            data.input_fn()
            return driver.build_evaluation(data)

        self._validation = driver.validation_class(self._worker, build)
        best = self._options.checkpoints.keep_best
        self._cleanup.callback(self._validation.close)
        if best and best not in self._validation.metrics.names:
            names = ", ".join(self._validation.metrics.names)
            raise InputError(
                f"--keep_best={best} is not a metric of this model. Use one of {names}."
            )

    def _validate(self, session: Session, step: int, is_last: bool) -> dict[str, float]:
        is_repeat = is_last and self._options.do_eval and not self._options.checkpoints.keep_best
        if is_repeat and not self._state.plan.job.evaluation.validates_last_step:
            return {}
        results = self._validation.run(session, lambda: self._requests.signal is not None)
        if results:
            self._worker.reporter.validated(step, results)
            self._worker.reporter.pictured(step, self._validation.metrics.pictures)
        return results


def _explain_no_steps(state: RunState) -> None:
    if state.start.step >= state.job_end_step:
        log.info("Training is complete: it ends at step %d.", state.job_end_step)
    elif state.start.step or not state.plan.options.infers:
        log.info("The step limit of this launch (--run_steps) is 0, so it trains nothing.")
    else:
        raise InputError(
            "the step limit of this launch is 0 and no checkpoint has been saved, so there is "
            "nothing to evaluate. Raise --run_steps (or --run_iter, if you passed that)."
        )
