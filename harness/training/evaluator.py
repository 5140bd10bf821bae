"""Runs the final evaluation and prediction of a run, with `Estimator.evaluate`."""

import dataclasses
import logging
import tempfile
from pathlib import Path
from typing import Any

from harness.checkpoints.loading import read_manifest
from harness.compat import Tensor, estimator, tf
from harness.logs.reporter import RESULTS_NAME
from harness.training.context import Role
from harness.training.driver import Driver
from harness.training.hooks.profiler import ProfilerHook
from harness.training.hooks.table_broadcast import BroadcastHook
from harness.training.run_plan import OpenInput

log = logging.getLogger(__name__)


def evaluate(driver: Driver, step: int) -> dict[str, float]:
    """Runs --do_eval and --do_predict on the run's checkpoint, and returns the metrics of both.

    All ranks must call it. The result is empty if neither flag is set.

    Args:
        driver: Builds the model, and holds the run's state, which names the checkpoint.
        step: That checkpoint's global step.
    """
    plan, results = driver.state.plan, {}
    if plan.eval and plan.options.do_eval:
        results = _evaluate_unless_done(driver, plan.eval, step)
    if plan.predict and plan.options.do_predict:
        results = {**Evaluator(driver, plan.predict, "predict").evaluate(), **results}
    return results


class Evaluator:
    """Evaluates the run's checkpoint on one input, or predicts with it, by `Estimator.evaluate`.

    Every rank must create one and call `evaluate`.

    Args:
        driver: Builds the model, and holds the run's state, which names the checkpoint.
        records: The data to run the model on.
        role: "eval" or "predict".
    """

    def __init__(self, driver: Driver, records: OpenInput, role: Role) -> None:
        self._driver, self._state, self._worker = driver, driver.state, driver.worker
        self._data = driver.open_evaluation_input(records, role)

    def evaluate(self) -> dict[str, float]:
        """Runs the model over the input, and logs and returns the metrics and global step."""
        cluster, reporter = self._worker.cluster, self._worker.reporter
        with tempfile.TemporaryDirectory(prefix="harness-") as scratch:
            eval_estimator = self._driver.estimator(self._model_fn, Path(scratch))
            returned = eval_estimator.evaluate(self._data.input_fn)
            tf.summary.FileWriterCache.get(eval_estimator.eval_dir()).close()
        step, metrics = int(returned["global_step"]), self._metrics
        report = reporter.predicted if self._data.role == "predict" else reporter.evaluated
        cluster.from_chief(lambda: report(step, metrics.results, metrics.timing))
        cluster.from_chief(lambda: reporter.pictured(step, metrics.pictures))
        return {"global_step": step, **metrics.results}

    def _model_fn(self, features: dict[str, Tensor], mode: str) -> Any:
        state, cluster, reporter = self._state, self._worker.cluster, self._worker.reporter
        options = state.plan.options
        spec, self._metrics = self._driver.build_evaluation(
            self._data,
            directory=options.output_dir if options.logs.keeps_results else None,
            warm_up_batches=state.plan.job.log_style.warm_up_batches,
            on_batch=reporter.evaluated_batch,
            # Random weights can overflow float16, and are timed all the same.
            may_diverge=options.benchmark,
        )
        is_strict = self._driver.restores_every_variable
        scaffold = cluster.together(lambda: state.finder.scaffold(spec.scaffold, is_strict))
        cluster.from_chief(lambda: reporter.open(state.log_parameters))
        hooks = [*spec.evaluation_hooks, self._metrics, BroadcastHook(cluster, scaffold)]
        if (steps := options.debug.profile_steps) and cluster.is_chief and not options.do_train:
            hooks.append(ProfilerHook(steps, options.output_dir, self._metrics.clock))
        return estimator.EstimatorSpec(
            mode,
            loss=tf.constant(0.0) if spec.loss is None else spec.loss,
            # The hook reads the metrics, once the ranks' parts are added up.
            eval_metric_ops={"metrics": (tf.constant(0.0), self._metrics.update)},
            scaffold=scaffold,
            evaluation_hooks=hooks,
        )


def _evaluate_unless_done(driver: Driver, records: OpenInput, step: int) -> dict[str, float]:
    """Evaluates the checkpoint of `step` on the data `records`, and returns the metrics.

    It records the evaluation in the run's manifest. If a training command is run again with no
    steps left to train, and the same evaluation's results file exists, it only logs that file's
    path and returns an empty dict.
    """
    state, worker = driver.state, driver.worker
    options, finder, trained = state.plan.options, state.finder, step > state.start.step
    evaluated = {
        "step": step,
        "data": records.source.fingerprint,
        "batches": [records.batch_size, options.max_eval_steps],
        "precision": worker.compute_options.precision,
    }
    results_path = options.output_dir / RESULTS_NAME

    def record() -> None:
        # A launch that only evaluates keeps the manifest that training wrote.
        if manifest := state.manifest if trained else read_manifest(options.output_dir):
            dataclasses.replace(manifest, evaluated=evaluated).write(options.output_dir)
        name = state.plan.job.evaluation.best_name
        if name and finder.resuming and not finder.directory.name_best(name, step):
            log.warning(
                "the best checkpoint is not also stored under the name %s, because another "
                "program wrote a checkpoint of that name. Remove that one if you want it "
                "replaced.",
                name,
            )

    is_same = options.do_train and not trained and evaluated == state.start.evaluated
    if worker.cluster.from_chief(lambda: is_same and results_path.exists()):
        log.info("This checkpoint was already evaluated. The results are in %s.", results_path)
        return {}
    results = Evaluator(driver, records, "eval").evaluate()
    if state.plan.owns_output_dir:
        worker.cluster.from_chief(record)
    return results
