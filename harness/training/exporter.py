"""Writes the SavedModels at the end of a run.

One is the export that the job asks for. Another is for a training service, such as SageMaker, that
collects the model from a fixed directory.
"""

import dataclasses
import functools
import logging

from harness.checkpoints import assets
from harness.errors import InputError
from harness.export import export_dir
from harness.spec import Export, NoInferenceGraph
from harness.training.run_plan import RunPlan
from harness.training.run_state import RunState
from harness.training.workers import Worker

log = logging.getLogger(__name__)


def export(state: RunState, worker: Worker, step: int) -> None:
    """Has the chief write the run's SavedModels from its last checkpoint, whose step is `step`.

    All ranks must call it, after training and evaluation. `state` holds the run's job and
    checkpoint, and `worker` is this rank.
    """
    plan = state.plan
    if plan.job.write_saved_model and plan.owns_output_dir:
        # `harness.freeze` needs the serving graph, which the run may have been trained without.
        worker.cluster.from_chief(lambda: assets.write(plan.options.output_dir, plan.job.assets))
    for wanted in exports(plan):
        worker.cluster.from_chief(functools.partial(_write, state, worker, wanted, step))


def exports(plan: RunPlan) -> list[Export]:
    """Returns the SavedModels that this run must write, of which there are at most two.

    One is the export that the job asks for. The other goes into the directory from which a training
    service collects the model, such as SageMaker's SM_MODEL_DIR, if the job runs on such a service.

    Args:
        plan: The run's job, options and platform.
    """
    job, model_dir = plan.job, plan.platform.model_dir
    own = [job.export] if job.export else []
    if not (plan.options.logs.keeps_results or plan.options.benchmark):  # The run is read-only.
        own = [x for x in own if not x.directory.is_relative_to(plan.options.output_dir)]
    if model_dir is None or not plan.owns_output_dir:
        return own
    if job.export and job.export.directory == model_dir:
        return [dataclasses.replace(job.export, version=1)]
    usual = functools.partial(plan.model.serving, job.config, job.serving)
    serving = job.export.serving if job.export else usual
    return [*own, Export(plan.platform.model_dir_name, model_dir, serving, version=1)]


def _write(state: RunState, worker: Worker, wanted: Export, step: int) -> None:
    checkpoint, options = state.finder.checkpoint, state.plan.options
    was_finished = options.do_train and step == state.start.step
    if checkpoint is None or (options.benchmark and options.do_train):
        log.warning("%s is ignored, because this run has no checkpoint to export.", wanted.flag)
    elif was_finished and (found := export_dir.holding(wanted, checkpoint)):
        log.info("This checkpoint was already exported. Its SavedModel is in %s.", found)
    else:
        try:
            write = state.plan.job.write_saved_model
            worker.reporter.exported(export_dir.export(wanted, checkpoint, write))
        except NoInferenceGraph as reason:
            if wanted is state.plan.job.export:  # The user asked for it, and not a platform.
                raise InputError(
                    f"{wanted.flag}: no SavedModel can be written, because {reason}. Change the "
                    f"model, or remove {wanted.flag}."
                ) from None
            log.warning("%s gets no SavedModel, because %s.", wanted.flag, reason)
