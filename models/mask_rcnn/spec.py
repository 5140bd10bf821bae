"""Defines Mask R-CNN's `Model`, which turns the flags and any checkpoint into a `Job`."""

import dataclasses
import re
import shlex
from collections.abc import Callable, Mapping
from typing import Any

from harness import app
from harness.checkpoints.info import CheckpointInfo
from harness.checkpoints.saved_config import SavedConfig
from harness.cli.flagset import Flags, FlagSet, fill
from harness.errors import InputError
from harness.models.detection import exporting, synthetic_data
from harness.models.detection.backbones import Backbone
from harness.models.manifests import invalid_manifest
from harness.models.mask_rcnn import config as parameters
from harness.models.mask_rcnn import flags as own_flags
from harness.models.mask_rcnn.config import Params, Training
from harness.models.mask_rcnn.data import Data
from harness.models.mask_rcnn.logs import MaskRcnnLog
from harness.spec import (
    Description,
    Evaluation,
    GraphTraits,
    Job,
    Model,
    ModelFn,
    Serving,
    WarmStart,
)
from harness.training.run_flags import needs_eval_data

MODEL_NAME = "mask_rcnn.detector"
_MARK = "rpn_head/rpn/kernel"
_BY_CLASS = ("box_head/class-predict/", "box_head/box-predict/", "mask_head/mask_fcn_logits/")
# Trained weights depend on these parameters, so they may not change when a run resumes.
_FIXED = (
    *("num_classes", "min_level", "max_level", "num_scales"),
    *("anchor_scale", "aspect_ratios", "bbox_reg_weights"),
)


def plan(flags: Flags, ranks: int) -> Job:
    """Checks the flags, finds the data, and returns the `Job` that describes a Mask R-CNN run.

    It builds no graph, and fills in unset `flags` in place. `ranks`, the number of Horovod
    processes, is unused.
    """
    own_flags.resolve_flags(flags)
    saved = SavedConfig(flags)
    earlier = next((x for x in saved.manifests() if x.model == MODEL_NAME), None)
    params = Params.resolve(flags, earlier and earlier.serving.get("params"))
    drops_masks = earlier and flags.do_train and not params.include_mask and saved.resumed()
    if earlier and drops_masks and Params.checked(earlier.serving.get("params", {})).include_mask:
        raise InputError(
            "the run in --model_dir has a trained mask head, which --noinclude_mask would drop "
            "from its next checkpoints. Remove --noinclude_mask, or train in a new --model_dir "
            "with the old one as --checkpoint."
        )
    training, decay = fill(Training, flags), own_flags.decay(flags)
    data, style = Data(flags, params, needs_eval_data(flags)), MaskRcnnLog()
    train, evaluation = data.for_training(), data.for_evaluation()

    def job_for(found: CheckpointInfo | None) -> Job:
        if found and _MARK not in found.shapes and not (flags.do_train or flags.benchmark):
            raise InputError(
                f"--model_dir holds no checkpoint, and {found.prefix} is only a backbone, so the "
                "detection heads would be evaluated with random weights. Train first, or correct "
                "--model_dir."
            )
        backbone = _backbone(params, found, flags)

        def model_fn_builder() -> ModelFn:
            from harness.models.mask_rcnn import model_fn

            return model_fn.model_fn_builder(params, backbone, training, decay)

        config, serving = _described(params, backbone)
        return Job(
            config=config,
            serving={**serving, "classes": data.names.to_json() if data.names else {}},
            model_fn_builder=model_fn_builder,
            train=train,
            eval=evaluation,
            graph=GraphTraits(original_used_tf32=True),
            logged_settings={
                "backbone_form": backbone.form,
                "padded_size": list(params.padded_size),
            },
            log_style=style,
            with_checkpoint=job_for,
            evaluation=Evaluation(validates_last_step=False),
            warm_start=WarmStart(
                replaceable=[scope + leaf for scope in _BY_CLASS for leaf in ("kernel", "bias")],
                init_name=_init_name(flags, backbone, found),
            ),
        )

    return job_for(None)


def _backbone(params: Params, found: CheckpointInfo | None, flags: Flags) -> Backbone:
    is_named = flags["backbone"].present
    backbone = Backbone.of_checkpoint(found) or Backbone.usual("tpu", params.backbone)
    if found and (
        backbone.form == "slim" or (is_named and backbone.resnet.arch != params.backbone)
    ):
        raise InputError(
            f"{found.prefix} holds the backbone {backbone.scope}, which does not match this job's. "
            "Remove --backbone if it names another architecture, or use another checkpoint. "
            "TF-Slim (resnet_v1_*) checkpoints are not supported."
        )
    return backbone


def _init_name(
    flags: Flags, backbone: Backbone, found: CheckpointInfo | None
) -> Callable[[str], str | None]:
    scope, is_whole = f"{backbone.scope}/", found and _MARK in found.shapes

    def stored(name: str) -> str | None:
        if flags.skip_checkpoint_variables and re.match(
            flags.skip_checkpoint_variables, name.removeprefix(scope)
        ):
            return None
        if found is None or is_whole or not name.startswith(scope):
            return name if is_whole else None
        for candidate in (name.removeprefix(scope), name):
            if candidate in found.shapes:
                return candidate
        raise InputError(
            f"--checkpoint: {found.prefix} has no backbone variable {name.removeprefix(scope)}. "
            "Pass Cloud TPU's ResNet-50 checkpoint, one of harness.resnet, or "
            "hf://timm/resnet50.a1_in1k."
        )

    return stored


def _described(params: Params, backbone: Backbone) -> tuple[dict[str, Any], dict[str, Any]]:
    stated = dataclasses.replace(params, backbone=backbone.resnet.arch).to_json()
    fixed = {name: stated[name] for name in _FIXED}
    return {"backbone": backbone.to_json(), **fixed}, {"params": stated}


def serving_fn(config: Mapping[str, Any], settings: Mapping[str, Any]) -> Serving:
    """Returns the `Serving` that builds a trained Mask R-CNN's inference graph, for an export.

    Args:
        config: The `config` section of a checkpoint's manifest, which gives the backbone.
        settings: Its `serving` section: the hyperparameters, and any class names and input size.
    """
    from harness.models.mask_rcnn import serving

    if not isinstance(stated := settings.get("params"), Mapping):
        raise invalid_manifest("Mask R-CNN parameters")
    params, backbone = Params.checked(stated), Backbone.from_json(config.get("backbone"))
    return serving.serving(params, backbone, *exporting.names_and_size(settings))


def _define_export_flags(flags: FlagSet) -> None:
    flags.text("mask_rcnn_flags", None, "Model flags of harness.mask_rcnn, as one quoted string.")


def recognise(found: CheckpointInfo | None, flags: Flags) -> Description | None:
    """Tells `harness.freeze` whether the checkpoint `found` is a Mask R-CNN, and how to export it.

    Returns the two dictionaries that `serving_fn` takes, or None for no checkpoint or another
    model's. The hyperparameters come from the checkpoint, overridden by --mask_rcnn_flags. An
    override of one that the weights are recorded to depend on raises `InputError`.
    """
    if found is None or _MARK not in found.shapes:
        return None
    shapes = found.shapes
    by_shape = {
        "num_classes": shapes.get("box_head/class-predict/bias", [91])[0],
        "include_mask": "mask_head/conv5-mask/kernel" in shapes,
    }
    try:
        words = shlex.split(flags.mask_rcnn_flags or "")
    except ValueError:
        raise InputError(
            "--mask_rcnn_flags has an unclosed quote. Add the closing quote."
        ) from None
    given = app.parse(parameters.define_flags, words)
    params = Params.resolve(given, found.serving.get("params", by_shape))
    config, serving = _described(params, _backbone(params, found, given))
    exporting.require_as_trained(found, config, "--mask_rcnn_flags")
    return config, {**found.serving, **serving, **exporting.settings(flags)}


MODEL = Model(
    MODEL_NAME,
    plan,
    serving_fn,
    recognise,
    define_flags=own_flags.define_flags,
    export_flags=(exporting.define_flags, _define_export_flags),
    use_synthetic_data=synthetic_data.for_mask_rcnn,
)
