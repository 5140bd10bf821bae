"""Defines the convnets' `Model`, which turns the flags into a `Job`."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.checkpoints.info import CheckpointInfo
from harness.cli.flagset import MAX_INTEGER, Flags, set_if_unset
from harness.data.input import Input
from harness.data.schema import Bound
from harness.errors import InputError
from harness.export import labels
from harness.host import process
from harness.models.convnet import data
from harness.models.convnet.config import PROGRAMS, ConvnetConfig, Program, Settings
from harness.models.convnet.flags import define_flags, resolve_flags
from harness.models.convnet.logs import EpochLog
from harness.models.images.datasets import Layout, Split
from harness.spec import Description, Evaluation, Export, Job, Model, ModelFn, Serving, WarmStart

# With batches this small, oneDNN's overhead per op outweighs its faster kernels.
_MAX_BATCH_WITHOUT_ONEDNN = 2


def plan(flags: Flags, ranks: int) -> Job:
    """Checks the flags, finds the data, and returns the `Job` that describes a convnet run.

    It builds no graph. It fills in unset `flags` in place, from the chosen network's defaults and
    the size of the data. `ranks` is the number of Horovod processes.
    """
    resolve_flags(flags)
    is_tiny = flags.network in (None, "mnist") and flags.batch_size <= _MAX_BATCH_WITHOUT_ONEDNN
    process.prepare(wants_onednn=flags.amp or not is_tiny)
    if not flags.output_dir:
        raise InputError("--model_dir is required. Name a directory for checkpoints and logs.")
    splits = data.find_splits(flags)
    config = _config(flags, next(filter(None, splits)).layout)
    program = PROGRAMS[config.network]
    set_if_unset(flags, **program.defaults)
    epoch = _resolve_length(flags, program, splits, ranks)
    rate = flags.learning_rate * (ranks if program.rate_scales_with_ranks else 1)
    layouts = {role: split.layout for role, split in splits._asdict().items() if split}
    settings = Settings(
        config, layouts, flags.optimizer, rate, flags.momentum, flags.weight_decay, flags.augment
    )

    def read(split: Split | None) -> Input | None:
        classes = Bound(config.num_classes, "--num_classes")
        return split.input(flags.batch_size, classes) if split else None

    def model_fn_builder() -> ModelFn:
        from harness.models.convnet import model_fn

        return model_fn.model_fn_builder(settings)

    exports = Path(flags.model_output_dir or Path(flags.output_dir) / "export").expanduser()
    stored = dataclasses.asdict(config)
    validates = bool(flags.eval_every_steps) and epoch % flags.eval_every_steps == 0
    return Job(
        config=stored,
        assets=labels.beside_data(flags.train),
        model_fn_builder=model_fn_builder,
        train=read(splits.train) if flags.do_train else None,
        eval=read(splits.eval),
        epoch_steps=epoch if flags.num_train_steps == flags.epochs * epoch else None,
        logged_settings={
            "network": config.network,
            "steps_per_epoch": epoch,
            "effective_learning_rate": rate,
        },
        log_style=EpochLog(config.network, epoch, flags.num_train_steps, validates),
        export=None
        if flags.benchmark
        else Export("--model_output_dir", exports, lambda: serving_fn(stored, {}), version=1),
        evaluation=Evaluation(validation=read(splits.validation)),
        warm_start=WarmStart(replaceable=("output/kernel", "output/bias")),
    )


def _config(flags: Flags, layout: Layout) -> ConvnetConfig:
    usual = "deterministic" if flags.synthetic else "cifar10" if layout.channels == 3 else "mnist"
    network = flags.network or usual
    if not flags.network and (flags.model_type or "custom").lower() != "custom":
        raise InputError(
            f"--model_type={flags.model_type} is not one of this program's networks. Choose one "
            f"with --network, such as --network={usual}, or train a ResNet with harness.resnet."
        )
    if min(layout.height, layout.width) < (side := PROGRAMS[network].min_side):
        raise InputError(
            f"the images are {layout.height}x{layout.width}, and {network} needs at least "
            f"{side}x{side}. Choose another --network."
        )
    return ConvnetConfig(network, flags.num_classes, *layout.shape)


def _resolve_length(flags: Flags, program: Program, splits: data.Splits, ranks: int) -> int:
    """Sets the unset flags for when to stop, save and evaluate, and returns the steps per epoch.

    By default, a job trains for --epochs, and saves and evaluates after each epoch.

    Args:
        flags: The parsed flags, which are changed in place.
        program: The conventions of the network's original script, such as whether an epoch counts a
            last, partial batch.
        splits: The job's training, validation and test data.
        ranks: The number of Horovod processes, which multiplies the batch size.
    """
    batch = flags.batch_size * flags.num_accumulation_steps * ranks
    batches = 1.0
    if splits.train and not (flags.steps_per_epoch or flags.synthetic):
        batches = (flags.num_train_examples or splits.train.size) / batch
    one_pass = math.ceil(batches) if program.keeps_remainder else max(1, int(batches))
    epoch: int = flags.steps_per_epoch or (data.SYNTHETIC_STEPS if flags.synthetic else one_pass)
    steps = flags.epochs * epoch
    if program.total_batches and not flags["epochs"].present:
        steps = max(1, program.total_batches // ranks)
    if steps > MAX_INTEGER:
        raise InputError(
            f"--epochs={flags.epochs} amounts to more than {MAX_INTEGER:,} steps. Lower --epochs."
        )
    evaluates = splits.eval is not None
    set_if_unset(
        flags,
        num_train_steps=steps,
        save_checkpoints_steps=epoch,
        do_eval=evaluates and not (flags.benchmark and flags.do_train),
        eval_every_steps=epoch * evaluates,
    )
    if not evaluates and (flags.do_eval or flags.eval_every_steps):
        raise InputError("evaluation needs data. Pass its directory as --eval or --validation.")
    return epoch


def serving_fn(config: Mapping[str, Any], settings: Mapping[str, Any]) -> Serving:
    """Returns the `Serving` that builds a trained convnet's inference graph, for an export.

    `config` is the `config` section of the checkpoint's manifest. `settings` is unused.
    """
    from harness.models.convnet.serving import serving

    return serving(ConvnetConfig.from_json(config))


def recognise(found: CheckpointInfo | None, flags: Flags) -> Description | None:
    """Tells `harness.freeze` whether the checkpoint `found` is a convnet's, by its manifest.

    Returns the manifest's `config` and `serving` sections, which `serving_fn` takes, or None if
    there is no checkpoint or it is another model's. `flags` is unused.
    """
    return (found.config, found.serving) if found and found.model == MODEL.name else None


def _use_synthetic_data(flags: Flags, directory: Path) -> None:
    set_if_unset(flags, synthetic=not flags.train)


MODEL: Model = Model(
    "convnet.classifier",
    plan,
    serving_fn,
    recognise,
    define_flags=define_flags,
    use_synthetic_data=_use_synthetic_data,
)
