"""Wires a model, its data and the hooks into `Estimator.train`."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from harness.checkpoints import assets
from harness.checkpoints.saving import BackgroundSaver
from harness.compat import Session, Tensor, estimator, tf
from harness.errors import InputError
from harness.reporting.clock import Clock
from harness.reporting.progress import Progress
from harness.training import peak, run_config
from harness.training.accounting import Accounts
from harness.training.checkpointing import Checkpointer
from harness.training.context import StepContext
from harness.training.control_hook import MAX_STEPS_BETWEEN_VOTES, ControlHook, Source
from harness.training.entry import Records
from harness.training.evaluation import Evaluation
from harness.training.graph_dump import GraphDump
from harness.training.logging_hook import LoggingHook, LogSettings
from harness.training.profiling import Profiler
from harness.training.rank import Rank
from harness.training.stopping import StopRequests, UserHook
from harness.training.train_op import Outcome, TrainOp


class Trainer:
    def __init__(self, rank: Rank, records: Records, user_hooks: Sequence[Any]) -> None:
        self._rank, self._records, self._user_hooks = rank, records, user_hooks
        self._options = rank.request.options
        self._requests = StopRequests()
        self._cleanup = contextlib.ExitStack()
        self._evaluation: Evaluation | None = None

    def train(self) -> int:
        """Returns the step reached, which is saved."""
        rank, profiled = self._rank, self._options.profile_steps
        if profiled and profiled[0] > rank.final_step:
            raise InputError(
                f"--profile_steps begins at step {profiled[0]}, but training ends at step "
                f"{rank.final_step}. Name earlier steps."
            )
        self._reader = rank.training_reader(self._records, lookahead=MAX_STEPS_BETWEEN_VOTES + 1)
        hooks = [UserHook(hook, self._requests) for hook in self._user_hooks]
        # With saving off, `train` never creates its directory.
        trainer = rank.estimator(self._model_fn, self._options.output_dir / ".estimator")
        with self._requests.listening(), self._cleanup:
            trainer.train(self._input_fn, hooks=[*rank.cluster.broadcast_hooks(), *hooks])
        if self._control.ending:
            raise self._control.ending
        return self._control.step

    def _input_fn(self) -> dict[str, Tensor]:
        self._feed = self._rank.feed(self._reader, self._records, training=True)
        return self._feed.features

    def _model_fn(self, features: dict[str, Tensor], mode: str) -> Any:
        rank = self._rank
        compute = run_config.compute(rank.tuning, training=True)
        train_op = TrainOp(
            self._options,
            rank.tuning,
            rank.cluster,
            compute,
            rank.request.callbacks,
            self._feed.usable,
            rank.start.offset,
        )
        stream = tf.constant(rank.start.seed + (rank.cluster.rank << 32), tf.int64)
        compute.seed = tf.stack([stream, train_op.micro_step])
        spec = rank.call_model(features, mode, StepContext(compute, "train", train_op))
        assert train_op.outcome is not None, "the model_fn must call train_op.minimize"
        if self._options.eval_every_steps:
            self._build_evaluation()

        scaffold = rank.cluster.together(rank.origin.scaffold)
        # Only now is the checkpoint known to fit, and so only now is anything written.
        rank.cluster.from_chief(self._announce)
        saver, hooks = None, list(spec.training_hooks)
        if rank.cluster.is_chief:
            saver = BackgroundSaver(rank.origin.store, scaffold, train_op.at_rest)
            self._cleanup.callback(saver.close)
        if self._options.dump_graph:
            hooks.append(GraphDump(self._options.output_dir, scaffold, rank.cluster))
        return estimator.EstimatorSpec(
            mode,
            # Estimator would abort one rank on a NaN. The control hook stops all, and saves.
            loss=tf.where_v2(tf.is_nan(spec.loss), float("inf"), spec.loss),
            train_op=spec.train_op,
            scaffold=scaffold,
            training_hooks=[*hooks, *self._hooks(train_op, train_op.outcome, saver)],
        )

    def _announce(self) -> None:
        if not self._options.benchmark:
            assets.write(self._options.output_dir, self._rank.request.job.assets)
            self._rank.manifest.write(self._options.output_dir)
        self._rank.open_log()
        self._rank.reporter.training_started(self._rank.start.step)

    def _hooks(
        self, train_op: TrainOp, outcome: Outcome, saver: BackgroundSaver | None
    ) -> list[Any]:
        rank, options = self._rank, self._options
        clock = Clock(rank.request.job.log_style.warm_up_updates)
        scaling = rank.tuning.loss_scaling is not None
        progress = Progress("Training", "steps", rank.last_step, rank.start.step)
        if rank.cluster.is_chief:
            self._cleanup.enter_context(progress)
        global_batch = rank.manifest.settings["global_batch"]
        settings = LogSettings(options.display_loss_steps, global_batch, scaling)
        self._control = ControlHook(
            outcome,
            Source(self._feed, self._reader, self._records.source.fingerprint),
            Checkpointer(saver, rank.cluster, options, rank.start, rank.manifest),
            self._evaluate,
            options=options,
            last_step=rank.last_step,
            step_offset=rank.start.offset,
            cluster=rank.cluster,
            requests=self._requests,
            clock=clock,
            loss_scaling=rank.tuning.loss_scaling,
            vote_every_step=rank.cluster.size == 1 or bool(self._user_hooks),
        )
        accounts = Accounts(
            clock,
            rank.cluster,
            rank.reporter,
            functools.partial(peak.flops_per_second, rank.session_config, rank.tuning.precision),
            options.benchmark,
            train_op.gradient_bytes,
        )
        logger = LoggingHook(
            outcome, train_op.cost, self._feed, settings, clock, rank.reporter, progress, accounts
        )
        if not (options.profile_steps and rank.cluster.is_chief):
            return [logger, self._control]
        profiler = Profiler(
            options.profile_steps, options.output_dir, clock, outcome.step, rank.start.step
        )
        return [profiler, logger, self._control]

    def _build_evaluation(self) -> None:
        """It shares the training graph's variables, so it is built once and loads nothing."""
        rank, records, best = self._rank, self._rank.request.validation, self._options.keep_best
        assert records is not None
        reader = rank.evaluation_reader(records, "validation")
        with tf.name_scope("evaluation"):
            feed = rank.feed(reader, records, training=False)
            spec = rank.evaluation_spec(feed, "validation")
            self._evaluation = Evaluation(spec, feed, reader, rank.cluster, records.wanted.scorer)
        if best and best not in self._evaluation.names:
            names = ", ".join(self._evaluation.names)
            raise InputError(f"--keep_best={best} is not a metric. Give one of {names}.")

    def _evaluate(self, session: Session, step: int, is_last: bool) -> dict[str, float]:
        assert self._evaluation is not None
        is_repeat = is_last and self._options.do_eval and not self._options.keep_best
        if is_repeat and not self._rank.request.job.validates_last_step:
            return {}
        results = self._evaluation.run(session, lambda: self._requests.signal is not None)
        if results:
            self._rank.reporter.validated(step, results)
            self._rank.reporter.pictured(step, self._evaluation.pictures)
        return results
