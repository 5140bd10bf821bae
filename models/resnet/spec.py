"""Defines ResNet's `Model`, which turns the flags and any checkpoint into a `Job`."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from harness.checkpoints.info import CheckpointInfo
from harness.cli.flagset import Flags, fill, require, set_if_unset
from harness.data.input import Input
from harness.data.schema import Bound
from harness.errors import InputError
from harness.export import labels
from harness.models.images.datasets import Split
from harness.models.resnet import data, from_checkpoint, hf_adapter
from harness.models.resnet.config import (
    MAX_CLASSES,
    MODEL_NAME,
    ResNetConfig,
    Schedule,
    ServingConfig,
    Settings,
)
from harness.models.resnet.data import Images
from harness.models.resnet.flags import define_flags, resolve_flags
from harness.models.resnet.logs import ResNetLog
from harness.models.resnet.optimization import resolve_schedule
from harness.spec import Export, GraphTraits, Job, Model, ModelFn, Serving, WarmStart
from harness.training.run_flags import needs_eval_data

_USUAL_BATCH = 16
_IMAGENET_CLASSES = 1000
_NARROW_HEAD_STDDEV = 0.01


def plan(flags: Flags, ranks: int) -> Job:
    """Checks the flags, finds the data, and returns the `Job` that describes a ResNet run.

    It builds no graph, and fills in unset `flags` in place. `ranks` is the number of Horovod
    processes, which scales the global batch and the learning rate.
    """
    resolve_flags(flags)
    if flags.mode == "predict":
        raise InputError(
            "--mode=predict is not supported here. Run 'python -m harness.resnet --mode=predict'."
        )
    require(flags, "batch_size")
    train = data.find_images(flags, training=True) if flags.do_train else None
    evaluation = data.find_images(flags, training=False) if needs_eval_data(flags) else None
    schedule = resolve_schedule(flags, train, ranks) if train else Schedule()
    return _job(flags, train, evaluation, schedule, found=None, searched=False)


def _network(flags: Flags, found: CheckpointInfo | None) -> tuple[ResNetConfig, ServingConfig]:
    config, serving_config = from_checkpoint.choose_network(flags, found)
    if not flags.data_dir and flags["synthetic_data_size"].present and not flags.image_size:
        serving_config = dataclasses.replace(serving_config, image_size=flags.synthetic_data_size)
    if serving_config.quantize and found and not from_checkpoint.has_ranges(config, found):
        is_own = Path(found.prefix).parent == Path(flags.output_dir).expanduser()
        if is_own or not flags.do_train:
            raise InputError(
                f"--quantize: {found.prefix} is a float checkpoint, with no quantization ranges. "
                "For quantization-aware training, pass it as --finetune_checkpoint with a new "
                "--results_dir. To quantize it without training, run 'python -m harness.freeze "
                "--quantize'."
            )
    if not flags.do_train:
        serving_config = from_checkpoint.as_trained(config, serving_config, found)
    return config, serving_config


def _head_stddev(flags: Flags, config: ResNetConfig, found: CheckpointInfo | None) -> float | None:
    """Returns the standard deviation of a new classification layer's initial weights.

    That is --head_stddev if it is set. None means that --weight_init decides. But NVIDIA's fan_out
    initializer suits only ImageNet: with few classes it gives weights so large that the first
    losses are far above chance, and their gradients harm a pretrained backbone. So for fewer than
    1,000 classes 0.01 replaces fan_out, unless the user passed --weight_init and trains from
    scratch.

    Args:
        flags: The parsed flags.
        config: The network, which gives the number of classes.
        found: The checkpoint that the run starts from, if any.
    """
    is_asked_for = flags["weight_init"].present and found is None
    is_too_wide = flags.weight_init == "fan_out" and config.num_classes < _IMAGENET_CLASSES
    if flags.head_stddev is None and is_too_wide and not is_asked_for:
        return _NARROW_HEAD_STDDEV
    return cast(float | None, flags.head_stddev)


def _job(
    flags: Flags,
    train: Images | None,
    evaluation: Images | None,
    schedule: Schedule,
    found: CheckpointInfo | None,
    searched: bool,
) -> Job:
    config, serving_config = _network(flags, found)
    is_freezable = not serving_config.quantize and (found or flags.benchmark)
    if searched and train and flags.freeze_backbone and not is_freezable:
        raise InputError(
            "--freeze_backbone needs trained float weights. Pass a pretrained checkpoint as "
            "--finetune_checkpoint, and do not use --quantize."
        )
    if any(isinstance(images, Split) for images in (train, evaluation)):
        serving_config = dataclasses.replace(serving_config, whole_images=True)
    elif flags.data_dir:
        serving_config = dataclasses.replace(serving_config, whole_images=False)
    forms = {
        name: data.form_of(images) if images else None
        for name, images in (("train_form", train), ("eval_form", evaluation))
    }
    settings = fill(
        Settings,
        flags,
        config=config,
        serving_config=serving_config,
        schedule=schedule,
        head_stddev=_head_stddev(flags, config, found),
        **forms,
    )
    # Until the runner has searched for a checkpoint, one may still raise the number of classes.
    is_settled = searched or flags.num_classes
    classes = Bound(config.num_classes if is_settled else MAX_CLASSES, "--num_classes")

    def read(images: Images | None, training: bool) -> Input | None:
        size, small = serving_config.image_size, config.architecture.small
        decoding = {"size": size, "small": small, "training": training and flags.augment}
        return data.read(images, flags.batch_size, classes, **decoding) if images else None

    def model_fn_builder() -> ModelFn:
        from harness.models.resnet import model_fn

        return model_fn.model_fn_builder(settings)

    def saved_model() -> Serving:
        from harness.models.resnet import serving

        return serving.from_pixels(config, serving_config)

    logged: dict[str, Any] = {"arch": config.arch, "num_classes": config.num_classes}
    if train:
        logged["steps_per_epoch"] = schedule.steps_per_epoch
        logged["effective_learning_rate"] = schedule.peak_rate
    every, warm_up = flags.display_loss_steps, flags.warmup_steps
    export_dir = Path(flags.export_dir).expanduser() if flags.export_dir else None
    return Job(
        config=config.to_json(),
        serving=dataclasses.asdict(serving_config),
        model_fn_builder=model_fn_builder,
        train=read(train, training=True),
        eval=read(evaluation, training=False),
        epoch_steps=schedule.steps_per_epoch if schedule.counts_epochs else None,
        logged_settings=logged,
        graph=GraphTraits(original_used_tf32=True),
        assets=labels.beside_data(flags.data_dir),
        log_style=ResNetLog(flags.benchmark, every, schedule.steps_per_epoch, warm_up, warm_up),
        export=Export("--export_dir", export_dir, saved_model) if export_dir else None,
        with_checkpoint=functools.partial(_job, flags, train, evaluation, schedule, searched=True),
        warm_start=WarmStart(replaceable=(f"{config.head}/kernel", f"{config.head}/bias")),
    )


def serving_fn(config: Mapping[str, Any], settings: Mapping[str, Any]) -> Serving:
    """Returns the `Serving` that builds a ResNet's inference graph, for `harness.freeze`.

    `config` and `settings` are a `ResNetConfig` and a `ServingConfig` as dictionaries, as in the
    `config` and `serving` sections of a checkpoint's manifest. The graph takes normalised images.
    """
    from harness.models.resnet import serving

    return serving.from_normalised(
        ResNetConfig.from_json(config), ServingConfig.from_json(settings)
    )


def _use_synthetic_data(flags: Flags, directory: Path) -> None:
    """Sets --batch_size, if it is unset, so that `harness.benchmark` can time ResNet.

    A benchmark without --data_dir generates its images in the graph, so `directory` is unused.
    """
    set_if_unset(flags, batch_size=_USUAL_BATCH)


MODEL = Model(
    MODEL_NAME,
    plan,
    serving_fn,
    from_checkpoint.recognise,
    define_flags=define_flags,
    export_flags=(from_checkpoint.define_export_flags,),
    convert=hf_adapter.convert,
    use_synthetic_data=_use_synthetic_data,
)
