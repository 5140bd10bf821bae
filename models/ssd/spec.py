"""Defines SSD's `Model`, which turns the flags, pipeline.config and any checkpoint into a `Job`."""

import hashlib
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from harness.checkpoints.info import CheckpointInfo
from harness.cli.flagset import Flags, rename, set_if_unset
from harness.errors import InputError
from harness.models.detection import exporting, synthetic_data
from harness.models.ssd import data, logs
from harness.models.ssd import flags as ssd_flags
from harness.models.ssd.config import EXTRACTOR, MODEL_NAME, PREDICTOR, SsdConfig
from harness.models.ssd.pipeline import Pipeline
from harness.spec import (
    Description,
    Evaluation,
    GraphTraits,
    Job,
    Model,
    ModelFn,
    Serving,
    WarmStart,
    Watch,
)
from harness.training.run_flags import needs_eval_data

log = logging.getLogger(__name__)


def plan(flags: Flags, ranks: int) -> Job:
    """Checks the flags and pipeline.config, and returns the `Job` that describes an SSD run.

    It finds the data, and fills in unset `flags` in place, but builds no graph. `ranks`, the number
    of Horovod processes, is unused.
    """
    ssd_flags.resolve_flags(flags)
    pipeline = Pipeline.read(flags.pipeline_config_path, flags.config_override)
    pipeline.check_use(flags.do_train)
    round_steps = _resolve_training(flags, pipeline)
    config = SsdConfig.choose(pipeline, None)
    train = evaluation = names = None
    if flags.inference_benchmark:
        evaluation = data.benchmark_input(flags)
    elif needs_eval_data(flags):
        reader = data.Reader(pipeline, flags, "train" if flags.eval_training_data else "eval")
        suffix = "on_train_examples" if flags.eval_training_data else "examples"
        evaluation = reader.for_evaluation(config, flags[f"sample_1_of_n_eval_{suffix}"].value)
        names = reader.label_map
    if flags.do_train:
        reader = data.Reader(pipeline, flags, "train")
        train, names = reader.for_training(config), reader.label_map

    def job_for(found: CheckpointInfo | None) -> Job:
        chosen = SsdConfig.choose(pipeline, found)
        training = pipeline.message.train_config

        def model_fn_builder() -> ModelFn:
            from harness.models.ssd import model_fn

            return model_fn.model_fn_builder(
                chosen, training, flags.freeze_backbone_norms, flags.inference_benchmark
            )

        return Job(
            config=chosen.stated,
            serving={"pipeline": chosen.text, "classes": names.to_json() if names else {}},
            model_fn_builder=model_fn_builder,
            train=train,
            eval=evaluation,
            graph=GraphTraits(original_used_tf32=True),
            logged_settings={
                "backbone_form": chosen.backbone.form,
                "anchor_count": len(config.anchors),
                "optimizer_config": hashlib.sha256(
                    training.optimizer.SerializeToString()
                ).hexdigest()[:8],
            },
            log_style=style,
            with_checkpoint=job_for,
            evaluation=Evaluation(validates_last_step=False, watch=_watch(flags)),
            warm_start=WarmStart(
                replaceable=[
                    name for name in (found.shapes if found else ()) if name.startswith(PREDICTOR)
                ],
                init_name=_init_name(flags, training, found),
            ),
        )

    style = _log_style(flags, round_steps)
    return job_for(None)


def _resolve_training(flags: Flags, pipeline: Pipeline) -> int:
    """Sets unset flags in place from the pipeline's `train_config`, and returns a round's steps.

    The flags give the length of training, the initial checkpoint, and when to save and evaluate.
    --eval_count splits training into rounds, each of which ends with a checkpoint and any
    evaluation. It also warns of config fields that have no effect or do not fit the run's length.
    """
    training, ssd = pipeline.message.train_config, pipeline.message.model.ssd
    if flags.do_train and not (flags.num_train_steps or training.num_steps):
        raise pipeline.error(
            "train_config.num_steps", "is missing. Set it, or pass --num_train_steps"
        )
    set_if_unset(flags, num_train_steps=training.num_steps or 2**31 - 1)
    round_steps: int = -(-flags.num_train_steps // flags.eval_count)
    if not flags.do_train:
        return round_steps
    set_if_unset(flags, save_checkpoints_steps=round_steps)
    if flags.do_eval and flags.eval_count > 1:
        set_if_unset(flags, eval_every_steps=round_steps)
    if ssd_flags.loads_pretrained(flags) and not flags.init_checkpoint:
        flags["init_checkpoint"].value = pipeline.locate(training.fine_tune_checkpoint) or None
        rename(flags, "init_checkpoint", "fine_tune_checkpoint")
    rate = training.optimizer.momentum_optimizer.learning_rate
    total = rate.cosine_decay_learning_rate.total_steps
    if rate.HasField("cosine_decay_learning_rate") and total != flags.num_train_steps:
        log.warning(
            "training lasts %d steps, but the cosine learning-rate schedule ends at step %d. To "
            "align them, set total_steps in cosine_decay_learning_rate.",
            flags.num_train_steps,
            total,
        )
    if ssd.freeze_batchnorm and not flags.freeze_backbone_norms:
        log.warning(
            "the config's freeze_batchnorm has no effect, as in the original. To freeze the "
            "backbone's batch norm layers, pass --freeze_backbone_norms."
        )
    if training.optimizer.use_moving_average:
        log.warning(
            "the optimizer's use_moving_average is ignored, because evaluation and export never "
            "use averaged weights. Set it to false in the config to silence this warning."
        )
    return round_steps


def _init_name(
    flags: Flags, training: Any, found: CheckpointInfo | None
) -> Callable[[str], str | None]:
    """Returns a function from a variable's name to its name in the initial checkpoint.

    The function returns None for a variable that is not loaded. A classifier's checkpoint gives
    only the backbone. A detector's gives the feature extractor, and also the heads if
    --init_checkpoint was passed or `load_all_detection_checkpoint_vars` is set. The checkpoint's
    own names show which kind it is, so `fine_tune_checkpoint_type` is not needed.

    Args:
        flags: The parsed flags.
        training: The pipeline's `train_config` message.
        found: The checkpoint, if any.
    """
    if found and not any(name.startswith(EXTRACTOR) for name in found.shapes):
        return lambda name: name.removeprefix(EXTRACTOR) if name.startswith(EXTRACTOR) else None
    takes_all = training.load_all_detection_checkpoint_vars or flags["init_checkpoint"].present
    return lambda name: name if takes_all or name.startswith(EXTRACTOR) else None


def _watch(flags: Flags) -> Watch | None:
    if not flags.checkpoint_dir:
        return None
    interval = None if flags.run_once or flags.benchmark else flags.min_eval_interval_secs
    return Watch("--checkpoint_dir", flags.checkpoint_dir, interval, flags.eval_timeout_secs)


def _log_style(flags: Flags, round_steps: int) -> logs.SsdLog | logs.BenchmarkLog:
    if flags.inference_benchmark:
        return logs.BenchmarkLog(ssd_flags.percentiles(flags), flags.warmup_iters)
    events = "eval_training_data" if flags.eval_training_data else "eval_validation_data"
    return logs.SsdLog(
        round_steps, events if flags.checkpoint_dir and not flags.run_once else "eval"
    )


def serving_fn(config: Mapping[str, Any], settings: Mapping[str, Any]) -> Serving:
    """Returns the `Serving` that builds a trained SSD's inference graph, for an export.

    Args:
        config: The `config` section of a checkpoint's manifest, which gives the backbone.
        settings: Its `serving` section: the pipeline.config, and any class names and input size.
    """
    from harness.models.ssd import serving

    model = SsdConfig.from_manifest(config, settings)
    return serving.serving(model, *exporting.names_and_size(settings))


def recognise(found: CheckpointInfo | None, flags: Flags) -> Description | None:
    """Tells `harness.freeze` whether the checkpoint `found` holds an SSD, and how to export it.

    Returns the two dictionaries that `serving_fn` takes, or None for no checkpoint or another
    model's. The model's settings come from --pipeline_config_path, or else the checkpoint's
    manifest, or else a pipeline.config beside it. With none of those, it raises `InputError`.
    """
    if found is None or f"{PREDICTOR}BoxPredictor/weights" not in found.shapes:
        return None
    beside = Path(found.prefix).with_name("pipeline.config")
    if flags.pipeline_config_path or (beside.exists() and not found.model):
        pipeline = Pipeline.read(flags.pipeline_config_path or str(beside), flags.config_override)
    elif found.model:
        pipeline = Pipeline.stored(found.serving, flags.config_override)
    else:
        raise InputError(
            f"{found.prefix} is an SSD checkpoint that does not record its model settings. Pass "
            "the pipeline.config that it was trained with as --pipeline_config_path."
        )
    pipeline.check_use(trains=False)
    config = SsdConfig.choose(pipeline, found)
    exporting.require_as_trained(found, config.stated, "the pipeline config")
    if flags.pipeline_config_path and found.serving.get("pipeline", config.text) != config.text:
        log.warning(
            "the model settings in --pipeline_config_path differ from those used in training, and "
            "are used for the export. Remove the flag to export the model as it was trained."
        )
    return config.stated, {**found.serving, "pipeline": config.text, **exporting.settings(flags)}


MODEL = Model(
    MODEL_NAME,
    plan,
    serving_fn,
    recognise,
    define_flags=ssd_flags.define_flags,
    export_flags=(exporting.define_flags, ssd_flags.define_pipeline_flags),
    use_synthetic_data=synthetic_data.for_ssd,
)
