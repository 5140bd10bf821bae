"""The ResNet bundle: from flags, and the checkpoint that they lead to, to a job."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.bundle import Export, Found, Input, Job, Model, ModelFn, Serving
from harness.cli.flagset import Flags, require, suggest
from harness.cli.run_flags import needs_eval_data
from harness.data.schema import Bound
from harness.errors import InputError
from harness.models.images.datasets import Split
from harness.models.resnet import choosing, data, published
from harness.models.resnet import config as configs
from harness.models.resnet.config import Interface, ResNetConfig
from harness.models.resnet.data import Form, Images
from harness.models.resnet.flags import settle
from harness.models.resnet.logs import ResNetLog
from harness.models.resnet.optimization import Schedule, settle_schedule

_USUAL_BATCH = 16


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
    quant_delay: int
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


def _network(flags: Flags, found: Found | None) -> tuple[ResNetConfig, Interface]:
    config, interface = choosing.choose_network(flags, found)
    if not flags.data_dir and flags["synthetic_data_size"].present and not flags.image_size:
        interface = dataclasses.replace(interface, image_size=flags.synthetic_data_size)
    if interface.quantize and found and not choosing.has_ranges(config, found):
        is_own = Path(found.prefix).parent == Path(flags.output_dir).expanduser()
        if is_own or not flags.do_train:
            raise InputError(
                f"--quantize: {found.prefix} is a float checkpoint. Train from it as "
                "--finetune_checkpoint in a new directory, or quantize it with harness.freeze."
            )
    return config, interface if flags.do_train else choosing.as_trained(config, interface, found)


def _job(
    flags: Flags,
    train: Images | None,
    evaluation: Images | None,
    schedule: Schedule,
    found: Found | None,
    looked: bool,
) -> Job:
    config, interface = _network(flags, found)
    if any(isinstance(images, Split) for images in (train, evaluation)):
        interface = dataclasses.replace(interface, whole_images=True)
    elif flags.data_dir:
        interface = dataclasses.replace(interface, whole_images=False)
    forms = [data.form_of(images) if images else None for images in (train, evaluation)]
    named = (flags[field.name].value for field in dataclasses.fields(Settings)[5:])
    settings = Settings(config, interface, schedule, *forms, *named)  # type: ignore[arg-type]
    # Until the runner has looked, a checkpoint may yet bring more classes than the default.
    is_settled = looked or flags.num_classes
    classes = Bound(config.num_classes if is_settled else configs.MAX_CLASSES, "--num_classes")

    def read(images: Images | None, training: bool) -> Input | None:
        size, small = interface.image_size, config.architecture.small
        decoding = {"size": size, "small": small, "training": training and flags.augment}
        return data.read(images, flags.batch_size, classes, **decoding) if images else None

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
        train_flops_per_example=None,
        epoch_steps=schedule.steps_per_epoch if schedule.counts_epochs else None,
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


def stand_in(flags: Flags, directory: Path) -> None:
    """Without --data_dir, a benchmark already makes up its images."""
    suggest(flags, batch_size=_USUAL_BATCH)


MODEL = Model(
    configs.MODEL_NAME,
    plan,
    frozen,
    choosing.recognise,
    choosing.define_export_flags,
    published.convert,
    stand_in=stand_in,
)
