"""Runs a job from its flags to its exports. Every training program calls `run`."""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from harness.checkpoints.manifest import OWN_PREFIX
from harness.cli.flagset import Flags
from harness.spec import Model
from harness.storage import lock
from harness.training import preflight
from harness.training.callbacks import Callbacks
from harness.training.run_plan import RunPlan

if TYPE_CHECKING:
    from harness.training.driver import Driver


def run(
    model: Model,
    flags: Flags,
    hooks: Sequence[Any] = (),
    log_backends: Sequence[Any] = (),
    callbacks: Callbacks | None = None,
) -> dict[str, float]:
    """Runs a job: checks it, joins the ranks, finds the checkpoint, trains, evaluates and exports.

    Args:
        model: The model to run.
        flags: The parsed command line.
        hooks: `SessionRunHook`s to add to training.
        log_backends: Further DLLogger backends.
        callbacks: Gradient callbacks, to run after those that the flags name.

    Returns:
        The metrics of the final evaluation and prediction, or an empty dict if there was none.
    """
    plan = preflight.check(model, flags, callbacks or Callbacks())
    options, is_chief = plan.options, plan.launch.rank == 0
    results: dict[str, float] = {}
    with contextlib.ExitStack() as stack:
        if is_chief and plan.owns_output_dir:
            stack.enter_context(lock.exclusive(options.output_dir, options.output_flag))
        # These import TensorFlow, for which a wrong flag should not have to wait.
        from harness.training import evaluator, exporter, run_state, trainer, watching, workers

        driver_class = _choose_driver(plan)
        worker = stack.enter_context(workers.joined(plan, driver_class.needs, log_backends))
        # Once, unless the job evaluates each checkpoint that another job saves.
        for finder in watching.checkpoint_finders(plan, worker.cluster):
            state = run_state.find_start(plan, worker, finder)
            driver = driver_class(state, worker)
            step = trainer.train(driver, hooks)
            results = evaluator.evaluate(driver, step)
            exporter.export(state, worker, step)
            worker.report_corrupt_records(plan.corrupt_records)
    if is_chief:
        plan.platform.keep_results(options.output_dir, options.logs.dllog_path)
    return results


def _choose_driver(plan: RunPlan) -> "type[Driver]":
    """Returns the `Driver` class that builds the graphs and inputs for the kind of model in `plan`.

    That is `PlainDriver` for a `model_fn` with its own train op, `UserModelDriver` for a user's
    `Model`, and `Driver` for a built-in model. No other code in `training` asks for the kind.
    """
    from harness.training.driver import Driver, UserModelDriver
    from harness.training.plain.driver import PlainDriver

    if plan.job.graph.has_own_train_op:
        return PlainDriver
    return UserModelDriver if plan.model.name.startswith(OWN_PREFIX) else Driver
