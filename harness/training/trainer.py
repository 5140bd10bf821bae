"""Wires a model, its data and the hooks into `Estimator.train`."""

import contextlib
import functools
import logging
from collections.abc import Sequence
from typing import Any, cast

from harness.checkpoints import assets
from harness.checkpoints.saving import BackgroundSaver
from harness.compat import Session, Tensor, estimator, tf
from harness.errors import InputError
from harness.nn.compute import Compute
from harness.reporting.clock import Clock
from harness.reporting.progress import Progress
from harness.training import peak, run_config
from harness.training.accounting import Accounts
from harness.training.adopting import AdoptedTrainOp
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

log = logging.getLogger(__name__)


class Trainer:
    def __init__(self, rank: Rank, records: Records, user_hooks: Sequence[Any]) -> None:
        self._rank, self._records, self._user_hooks = rank, records, user_hooks
        self._options = rank.request.options
        self._requests, self._may_be_stopped = StopRequests(), bool(user_hooks)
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
        if self._control.step < rank.last_step and not self._control.was_stopped:
            log.warning("the input ended at step %d, and so did training.", self._control.step)
        return self._control.step

    def _input_fn(self) -> dict[str, Tensor]:
        self._feed = self._rank.feed(self._reader, self._records, "train")
        return self._feed.features

    def _model_fn(self, features: dict[str, Tensor], mode: str) -> Any:
        rank = self._rank
        compute = run_config.compute(rank.tuning, training=True)
        train_op = self._train_op(compute)
        stream = tf.constant(rank.start.seed + (rank.cluster.rank << 32), tf.int64)
        compute.seed = tf.stack([stream, train_op.micro_step])
        spec = rank.call_model(
            features, mode, StepContext(compute, "train", cast(TrainOp, train_op))
        )
        if train_op.outcome is None:
            raise InputError(
                "the bundle's model_fn made a train op of its own, whose gradients would skip the "
                'all-reduce. Return the one of params["context"].train_op.minimize.'
            )
        if self._options.eval_every_steps:
            self._build_evaluation()

        scaffold = rank.cluster.together(lambda: rank.origin.scaffold(spec.scaffold))
        # Only now is the checkpoint known to fit, and so only now is anything written.
        rank.cluster.from_chief(self._announce)
        own_hooks = (*spec.training_hooks, *spec.training_chief_hooks * rank.cluster.is_chief)
        self._may_be_stopped |= bool(own_hooks)
        saver, hooks = None, [UserHook(hook, self._requests) for hook in own_hooks]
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

    def _train_op(self, compute: Compute) -> TrainOp | AdoptedTrainOp:
        rank, feed = self._rank, self._feed
        if rank.request.job.trains_itself:
            return AdoptedTrainOp(self._options, rank.cluster, feed.examples, rank.start.step)
        return TrainOp(
            self._options,
            rank.tuning,
            rank.cluster,
            compute,
            rank.request.callbacks,
            feed.usable,
            rank.start.offset,
        )

    def _announce(self) -> None:
        if not self._options.benchmark:
            assets.write(self._options.output_dir, self._rank.request.job.assets)
            self._rank.manifest.write(self._options.output_dir)
        self._rank.open_log()
        self._rank.reporter.training_started(self._rank.start.step)

    def _hooks(
        self, train_op: TrainOp | AdoptedTrainOp, outcome: Outcome, saver: BackgroundSaver | None
    ) -> list[Any]:
        rank, options = self._rank, self._options
        clock = Clock(rank.request.job.log_style.warm_up_updates)
        scaling = rank.tuning.loss_scaling is not None
        progress = Progress("Training", "steps", rank.last_step, rank.start.step)
        if rank.cluster.is_chief:
            self._cleanup.enter_context(progress)
        global_batch = rank.manifest.settings.get("global_batch", 0)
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
            vote_every_step=rank.cluster.size == 1 or self._may_be_stopped,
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
            feed = rank.feed(reader, records, "validation")
            spec = rank.evaluation_spec(feed, "validation")
            scorer, is_split = records.wanted.scorer, not rank.request.job.trains_itself
            self._evaluation = Evaluation(
                spec, feed, reader, rank.cluster, scorer, is_split=is_split
            )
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
