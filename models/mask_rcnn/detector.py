"""The Mask R-CNN bundle: from flags, and the checkpoint that they lead to, to a job."""

import dataclasses
import logging
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from harness.bundle import Description, Found, Job, Model, ModelFn, Serving
from harness.checkpoints.heritage import Heritage
from harness.cli import program
from harness.cli.flagset import Flags, FlagSet, fill
from harness.cli.run_flags import needs_eval_data
from harness.errors import InputError
from harness.models.detection import exporting, label_map, stand_ins
from harness.models.detection.backbones import Backbone
from harness.models.mask_rcnn import flags as own_flags
from harness.models.mask_rcnn import params as parameters
from harness.models.mask_rcnn.data import Data
from harness.models.mask_rcnn.logs import MaskRcnnLog
from harness.models.mask_rcnn.params import Params

log = logging.getLogger(__name__)

MODEL_NAME = "mask_rcnn.detector"
_MARK = "rpn_head/rpn/kernel"
_BY_CLASS = ("box_head/class-predict/", "box_head/box-predict/", "mask_head/mask_fcn_logits/")
# They give the weights their meaning, and so may not change during a run.
_FIXED = (
    "num_classes",
    "min_level",
    "max_level",
    "num_scales",
    "anchor_scale",
    "aspect_ratios",
    "bbox_reg_weights",
)


@dataclass(frozen=True)
class Training:
    """Each field is the flag of that name."""

    init_learning_rate: float
    warmup_learning_rate: float
    warmup_steps: int
    momentum: float
    l2_weight_decay: float
    global_gradient_clip_ratio: float
    finetune_bn: bool


def plan(flags: Flags, ranks: int) -> Job:
    own_flags.settle(flags)
    heritage = Heritage(flags)
    earlier = next((x for x in heritage.manifests() if x.model == MODEL_NAME), None)
    params = Params.settle(flags, earlier and earlier.serving.get("params"))
    if earlier and flags.do_train and not params.include_mask and heritage.resumed():
        _refuse_to_drop_masks(Params.checked(earlier.serving.get("params", {})))
    training, decay = fill(Training, flags), own_flags.decay(flags)
    data, style = Data(flags, params, needs_eval_data(flags)), MaskRcnnLog()
    train, evaluation = data.for_training(), data.for_evaluation()

    def job_for(found: Found | None) -> Job:
        backbone = _backbone(params, found, flags)

        def model_fn_builder() -> ModelFn:
            from harness.models.mask_rcnn import model

            return model.model_fn_builder(params, backbone, training, decay)

        config, serving = _described(params, backbone)
        return Job(
            config=config,
            serving={**serving, "classes": data.names.to_json() if data.names else {}},
            model_fn_builder=model_fn_builder,
            train=train,
            eval=evaluation,
            train_flops_per_example=None,
            validates_last_step=False,
            facts={"backbone_form": backbone.form, "padded_size": list(params.padded_size)},
            log_style=style,
            replaceable=[scope + leaf for scope in _BY_CLASS for leaf in ("kernel", "bias")],
            init_name=_init_name(flags, backbone, found),
            adapt=adapt,
        )

    def adapt(found: Found | None) -> Job:
        if found is None and flags.do_train:
            log.warning("there is no --checkpoint, so the backbone's frozen layers stay random.")
        if found and _MARK not in found.shapes and not (flags.do_train or flags.benchmark):
            raise InputError(
                f"--model_dir holds no checkpoint, and {found.prefix} is only a backbone, so "
                "evaluation would score random weights. Train first, or correct --model_dir."
            )
        return job_for(found)

    return job_for(None)


def _refuse_to_drop_masks(trained: Params) -> None:
    if trained.include_mask:
        raise InputError(
            "--noinclude_mask would leave the run's mask head out of its next checkpoints. Drop "
            "the flag, or give the run as --checkpoint to a job with another --model_dir."
        )


def _backbone(params: Params, found: Found | None, flags: Flags) -> Backbone:
    is_named = flags["backbone"].present
    backbone = Backbone.of_checkpoint(found) or Backbone.usual("tpu", params.backbone)
    if found and (
        backbone.form == "slim" or (is_named and backbone.resnet.arch != params.backbone)
    ):
        raise InputError(
            f"{found.prefix} holds a {backbone.scope}, which is not this job's backbone. "
            "Drop --backbone, or give another checkpoint."
        )
    return backbone


def _init_name(
    flags: Flags, backbone: Backbone, found: Found | None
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
            f"--checkpoint: {found.prefix} has no {name.removeprefix(scope)}. Give Cloud TPU's "
            "ResNet-50, one that harness.resnet reads, or hf://timm/resnet50.a1_in1k."
        )

    return stored


def _described(params: Params, backbone: Backbone) -> tuple[dict[str, Any], dict[str, Any]]:
    stated = dataclasses.replace(params, backbone=backbone.resnet.arch).to_json()
    return {"backbone": backbone.to_json(), **{name: stated[name] for name in _FIXED}}, {
        "params": stated
    }


def frozen(config: Mapping[str, Any], settings: Mapping[str, Any]) -> Serving:
    from harness.models.mask_rcnn import model

    if not isinstance(stated := settings.get("params"), Mapping):
        raise InputError("the checkpoint's manifest has no params. Restore it.")
    names, size = (
        label_map.from_json(settings.get("classes")),
        settings.get("input_size", [None] * 2),
    )
    return model.serving(
        Params.checked(stated), Backbone.from_json(config.get("backbone")), names, size
    )


def define_export_flags(flags: FlagSet) -> None:
    flags.text("mask_rcnn_flags", None, "Model flags of harness.mask_rcnn, as one quoted string.")


def recognise(found: Found | None, flags: Flags) -> Description | None:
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
        raise InputError("--mask_rcnn_flags has a quote that is not closed. Close it.") from None
    given = program.parse(parameters.define_flags, words)
    params = Params.settle(given, found.serving.get("params", by_shape))
    config, serving = _described(params, _backbone(params, found, given))
    exporting.require_as_trained(found, config, "--mask_rcnn_flags")
    return config, {**found.serving, **serving, **exporting.settings(flags)}


MODEL = Model(
    MODEL_NAME, plan, frozen, recognise, define_export_flags, stand_in=stand_ins.for_mask_rcnn
)
