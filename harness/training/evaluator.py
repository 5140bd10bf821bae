"""Wires a model and its data into `Estimator.evaluate`."""

import tempfile
from pathlib import Path
from typing import Any

from harness.compat import Tensor, estimator, tf
from harness.training.context import Role
from harness.training.entry import Records
from harness.training.evaluation import Evaluation
from harness.training.profiling import Profiler
from harness.training.rank import Rank


class Evaluator:
    def __init__(self, rank: Rank, records: Records, role: Role = "eval") -> None:
        self._rank, self._records, self._role = rank, records, role
        self._reader = rank.evaluation_reader(records, role)

    def evaluate(self) -> dict[str, float]:
        rank = self._rank
        with tempfile.TemporaryDirectory(prefix="harness-") as scratch:
            evaluator = rank.estimator(self._model_fn, Path(scratch))
            returned = evaluator.evaluate(self._input_fn, hooks=rank.cluster.broadcast_hooks())
            tf.summary.FileWriterCache.get(evaluator.eval_dir()).close()
        step, results = int(returned["global_step"]), self._evaluation.results
        timing = self._evaluation.timing
        report = rank.reporter.predicted if self._role == "predict" else rank.reporter.evaluated
        rank.cluster.from_chief(lambda: report(step, results, timing))
        rank.cluster.from_chief(lambda: rank.reporter.pictured(step, self._evaluation.pictures))
        return {"global_step": step, **results}

    def _input_fn(self) -> dict[str, Tensor]:
        self._feed = self._rank.feed(self._reader, self._records, self._role)
        return self._feed.features

    def _model_fn(self, features: dict[str, Tensor], mode: str) -> Any:
        rank, options = self._rank, self._rank.request.options
        spec = rank.evaluation_spec(self._feed, self._role)
        self._evaluation = Evaluation(
            spec,
            self._feed,
            self._reader,
            rank.cluster,
            self._records.wanted.scorer,
            None if options.benchmark else options.output_dir,
            rank.request.job.log_style.warm_up_batches,
            rank.reporter.evaluated_batch,
            # Random weights can overflow float16, and are timed all the same.
            may_diverge=options.benchmark,
            is_split=not rank.request.job.trains_itself,
        )
        scaffold = rank.cluster.together(lambda: rank.origin.scaffold(spec.scaffold))
        rank.cluster.from_chief(rank.open_log)
        hooks = [*spec.evaluation_hooks, self._evaluation]
        if options.profile_steps and rank.cluster.is_chief and not options.do_train:
            hooks.append(
                Profiler(options.profile_steps, options.output_dir, self._evaluation.clock)
            )
        return estimator.EstimatorSpec(
            mode,
            loss=tf.constant(0.0) if spec.loss is None else spec.loss,
            # The hook reads the metrics, once the ranks' parts are added up.
            eval_metric_ops={"metrics": (tf.constant(0.0), self._evaluation.update)},
            scaffold=scaffold,
            evaluation_hooks=hooks,
        )
