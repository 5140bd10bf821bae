"""The ResNet bundle: from flags, and the checkpoint that they lead to, to a job."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.bundle import Export, Found, Input, Job, Model, ModelFn, Serving
from harness.cli.flagset import Flags, require
from harness.cli.run_flags import needs_eval_data
from harness.data.schema import Bound
from harness.errors import InputError
from harness.models.resnet import config as configs
from harness.models.resnet import data, published
from harness.models.resnet.config import Interface, ResNetConfig
from harness.models.resnet.data import Form, Images, Shards, Synthetic
from harness.models.resnet.flags import settle
from harness.models.resnet.logs import ResNetLog
from harness.models.resnet.optimization import Schedule, settle_schedule


@dataclass(frozen=True)
class Settings:
    """What the `model_fn` needs. From `batch_size` on, each is the flag of that name."""

    config: ResNetConfig
    interface: Interface
    schedule: Schedule
    train_form: Form | None
    eval_form: Form | None
    batch_size: int
    data_format: str
    weight_init: str
    augment: bool
    crop_padding: int
    label_smoothing: float
    mixup: float
    optimizer: str
    momentum: float
    weight_decay: float
    single_l2_loss_op: bool


def plan(flags: Flags, ranks: int) -> Job:
    settle(flags)
    if flags.mode == "predict":
        raise InputError("--mode=predict is not a training job. Run 'python -m harness.resnet'.")
    require(flags, "batch_size")
    train = data.find_images(flags, training=True) if flags.do_train else None
    evaluation = data.find_images(flags, training=False) if needs_eval_data(flags) else None
    schedule = settle_schedule(flags, train, ranks) if train else Schedule()
    return _job(flags, train, evaluation, schedule, found=None, looked=False)


def choose_network(flags: Flags, found: Found | None) -> tuple[ResNetConfig, Interface]:
    """The flags decide, and the checkpoint fills in what they leave open."""
    stored = ResNetConfig.of_checkpoint(found, flags.dali) if found else None
    if found and stored and flags.arch not in (None, stored.arch):
        raise InputError(
            f"--arch={flags.arch}, but {found.prefix} holds {stored.arch}. Drop --arch, or give "
            "another checkpoint or directory."
        )
    config = stored or ResNetConfig.fresh(flags.arch or "resnet50")
    config = dataclasses.replace(config, num_classes=flags.num_classes or config.num_classes)
    size = 32 if config.architecture.small else 224
    if found and found.model == configs.MODEL_NAME:
        size = Interface.from_json(found.serving, f"the manifest of {found.prefix}").image_size
    if not flags.data_dir and flags["synthetic_data_size"].present:
        size = flags.synthetic_data_size
    has_conv_head = bool(found and len(found.shapes.get(f"{config.head}/kernel", ())) == 4)
    final_conv = flags.use_final_conv if flags["use_final_conv"].present else has_conv_head
    return config, Interface(flags.image_size or size, final_conv)


def _job(
    flags: Flags,
    train: Images | None,
    evaluation: Images | None,
    schedule: Schedule,
    found: Found | None,
    looked: bool,
) -> Job:
    config, interface = choose_network(flags, found)
    forms = [data.form_of(images) if images else None for images in (train, evaluation)]
    named = (flags[field.name].value for field in dataclasses.fields(Settings)[5:])
    settings = Settings(config, interface, schedule, *forms, *named)  # type: ignore[arg-type]
    # Until the runner has looked, a checkpoint may yet bring more classes than the default.
    is_settled = looked or flags.num_classes
    classes = Bound(config.num_classes if is_settled else configs.MAX_CLASSES, "--num_classes")

    def read(images: Images | None, training: bool) -> Input | None:
        if isinstance(images, Shards):
            size, small = interface.image_size, config.architecture.small
            augment = training and flags.augment
            return images.input(flags.batch_size, classes, size=size, training=augment, small=small)
        if isinstance(images, Synthetic):
            return images.input(flags.batch_size)
        return images.input(flags.batch_size, classes) if images else None

    def model_fn_builder() -> ModelFn:
        from harness.models.resnet import model

        return model.model_fn_builder(settings)

    def saved_model() -> Serving:
        from harness.models.resnet import serving

        return serving.from_pixels(config, interface)

    facts: dict[str, Any] = {"arch": config.arch, "num_classes": config.num_classes}
    if train:
        facts["steps_per_epoch"] = schedule.steps_per_epoch
        facts["effective_learning_rate"] = schedule.peak_rate
    every, warm_up = flags.display_loss_steps, flags.warmup_steps
    export_dir = Path(flags.export_dir).expanduser() if flags.export_dir else None
    return Job(
        config=config.to_json(),
        serving=dataclasses.asdict(interface),
        model_fn_builder=model_fn_builder,
        train=read(train, training=True),
        eval=read(evaluation, training=False),
        train_flops_per_example=configs.training_flops(config.architecture, interface.image_size),
        facts=facts,
        log_style=ResNetLog(flags.benchmark, every, schedule.steps_per_epoch, warm_up, warm_up),
        export=Export("--export_dir", export_dir, saved_model) if export_dir else None,
        replaceable=(f"{config.head}/kernel", f"{config.head}/bias"),
        adapt=lambda found: _job(flags, train, evaluation, schedule, found, looked=True),
    )


def frozen(config: Mapping[str, Any], settings: Mapping[str, Any]) -> Serving:
    from harness.models.resnet import serving

    where = "the checkpoint's manifest"
    return serving.from_normalised(
        ResNetConfig.from_json(config, where), Interface.from_json(settings, where)
    )


MODEL = Model(configs.MODEL_NAME, plan, frozen, published.convert)
