"""Adds to a user's `Model` what the built-in models set up themselves.

That is the defaults of --do_train and --do_eval, exports, and TensorBoard summaries.
"""

import dataclasses
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.checkpoints import restoring
from harness.checkpoints.info import CheckpointInfo
from harness.checkpoints.manifest import OWN_PREFIX
from harness.cli.flagset import Flags, set_if_unset
from harness.compat import estimator, slice_of, tf
from harness.errors import InputError
from harness.export import export_dir
from harness.export.sources import stored_graph
from harness.spec import (
    Export,
    Job,
    Model,
    ModelFn,
    NoInferenceGraph,
    Serving,
)
from harness.training.user_savers import MODELS_FOLDER
from harness.user_models import module_flags

log = logging.getLogger(__name__)


def completed(model: Model) -> Model:
    """Returns a copy of a user's `Model`, extended with what `harness.train` offers every model.

    The copy chooses defaults for --do_train and --do_eval, exports to --export_dir, stores its
    inference graph beside the checkpoints, and writes the model's summaries. Its name gets a prefix
    that marks it as a user's.
    """

    def serving(*description: Any) -> Serving:
        given = model.serving(*description)

        def build(inputs: Any) -> Any:
            restoring.allow_surplus()
            return given.build(inputs)

        return dataclasses.replace(given, build=build)

    def plan(flags: Flags, ranks: int) -> Job:
        module_flags.hand_over(flags)
        set_if_unset(flags, do_train=not (flags["do_eval"].present and flags.do_eval))
        job = model.plan(flags, ranks)
        if not isinstance(job, Job):
            raise InputError(
                f"--model={flags.model}: the Model's plan function returned a "
                f"{type(job).__name__}, but must return a harness.modeling.Job."
            )
        _resolve_modes(job, flags)

        def with_checkpoint(found: CheckpointInfo | None) -> Job:
            # By now the ranks have joined, which code that asks Horovod for its rank needs.
            adapted = job.with_checkpoint(found) if job.with_checkpoint else job
            whole = _with_stored_graph(_completed_job(adapted, flags, serving), flags, serving)
            return dataclasses.replace(
                whole, model_fn_builder=lambda: _completed_model_fn(whole, flags)
            )

        first = _completed_job(job, flags, serving)
        return dataclasses.replace(first, with_checkpoint=with_checkpoint)

    return dataclasses.replace(model, name=OWN_PREFIX + model.name, plan=plan, serving=serving)


def _resolve_modes(job: Job, flags: Flags) -> None:
    set_if_unset(flags, do_eval=job.eval is not None and not (flags.benchmark and flags.do_train))
    plain = "input_fn" in flags
    if flags.do_train and job.train is None:
        remedy = (
            "Pass --input_fn"
            if plain
            else "Pass the flags for its training data, which --help lists"
        )
        raise InputError(f"--model={flags.model} has nothing to train on. {remedy}.")
    if (flags.do_eval or flags.eval_every_steps) and not (job.eval or job.evaluation.validation):
        remedy = (
            "Pass --eval_input_fn"
            if plain
            else "Pass the flags for its evaluation data, which --help lists"
        )
        raise InputError(f"--model={flags.model} has nothing to evaluate on. {remedy}.")


def _completed_job(job: Job, flags: Flags, serving: Callable[..., Serving]) -> Job:
    export = job.export
    if flags.export_dir:
        directory = Path(flags.export_dir).expanduser()
        export = Export("--export_dir", directory, lambda: serving(job.config, job.serving))
    return dataclasses.replace(
        job,
        train=job.train if flags.do_train else None,
        eval=job.eval if flags.do_eval or flags.eval_every_steps else None,
        export=export,
        graph=dataclasses.replace(job.graph, wants_rewrites=True),
    )


def _with_stored_graph(job: Job, flags: Flags, serving: Callable[..., Serving]) -> Job:
    """Returns a copy of `job` whose assets hold its inference graph, to be stored with checkpoints.

    `harness.freeze` then needs none of the user's code. `serving` is the `Model.serving` function
    that describes the graph. A benchmark, or a job that does not train, is returned unchanged. If
    the model has no inference graph, this raises `InputError` if a flag asked for an export.
    Otherwise it warns, and returns the job without its export.
    """
    if flags.benchmark or not flags.do_train or stored_graph.NAME in job.assets:
        return job
    try:
        stored = stored_graph.assets_of(serving(job.config, job.serving))
        if job.export:
            export_dir.rehearse(job.export.serving())
    except NoInferenceGraph as reason:
        _lack_inference_graph(reason, job, flags)
        return dataclasses.replace(job, export=None)
    return dataclasses.replace(job, assets={**job.assets, **stored})


def _lack_inference_graph(reason: NoInferenceGraph, job: Job, flags: Flags) -> None:
    """Raises `InputError`, or only logs a warning, because the model cannot be exported.

    It raises if the user passed --serving_input_fn or --export_dir. Both messages quote `reason`.
    """
    if job.write_saved_model:
        raise InputError(
            f"--serving_input_fn: the model cannot be exported, because {reason}. Change the "
            "model, or remove --serving_input_fn."
        ) from None
    is_plain = job.graph.has_own_train_op
    if flags.export_dir and flags["export_dir"].present:
        remedy = "Pass --serving_input_fn" if is_plain else "Change the Model's serving function"
        raise InputError(
            f"--export_dir: the model cannot be exported, because {reason}. {remedy}, or remove "
            "--export_dir."
        ) from None
    wanted = "--serving_input_fn in this command, or " * is_plain + "--output_node_names"
    log.warning("to export this run, harness.freeze will need %s, because %s.", wanted, reason)


def _completed_model_fn(job: Job, flags: Flags) -> ModelFn:
    given = job.model_fn_builder()

    def model_fn(features: Any, labels: None, mode: str, params: Any) -> Any:
        restoring.allow_surplus()
        known = {variable.op for variable in tf.global_variables()}
        spec = given(features, labels, mode, params)
        if not isinstance(spec, estimator.EstimatorSpec):
            raise InputError(f"--model={flags.model}: its model_fn must return an EstimatorSpec.")
        _mark_statistics([x for x in tf.global_variables() if x.op not in known])
        if mode != estimator.ModeKeys.TRAIN:
            return spec
        # Only the training graph shows whether its checkpoints will fit the inference graph.
        try:
            if stored_graph.NAME in job.assets:
                stored_graph.require_variables(job.assets[stored_graph.NAME])
        except NoInferenceGraph as reason:
            _lack_inference_graph(reason, job, flags)
        summaries = _summaries(spec.scaffold, flags)
        return spec._replace(training_chief_hooks=(*spec.training_chief_hooks, *summaries))

    return model_fn


def _mark_statistics(new: list[Any]) -> None:
    """Adds the non-trainable variables among `new` to the `MOVING_AVERAGE_VARIABLES` collection.

    `new` holds the global variables that a user's `model_fn` has just created. A warm start loads
    that collection, and would otherwise miss state such as batch norm's statistics. Optimizer slots
    and scalars are left out.
    """
    names = {slice_of(variable).name for variable in tf.global_variables()}
    weights = restoring.model_weights()
    for variable in new:
        owner = re.sub(r"/part_\d+$", "", slice_of(variable).name.rpartition("/")[0])
        if variable.shape.rank and variable.op.name not in weights and owner not in names:
            tf.add_to_collection(tf.GraphKeys.MOVING_AVERAGE_VARIABLES, variable)


def _summaries(scaffold: Any, flags: Flags) -> list[Any]:
    merged = tf.summary.merge_all() if scaffold.summary_op is None else scaffold.summary_op
    if merged is None or flags.benchmark or not flags.save_summary_steps:
        return []
    directory = Path(flags.tensorboard_dir or flags.output_dir).expanduser() / MODELS_FOLDER
    every = flags.save_summary_steps
    return [tf.train.SummarySaverHook(every, output_dir=str(directory), summary_op=merged)]
