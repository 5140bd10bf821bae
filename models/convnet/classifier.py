"""The convnet bundle: from flags to a job."""

import dataclasses
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.bundle import Description, Export, Found, Input, Job, Model, ModelFn, Serving
from harness.cli.flagset import MAX_INTEGER, Flags, suggest
from harness.data.schema import Bound
from harness.errors import InputError
from harness.models.convnet import data
from harness.models.convnet.config import PROGRAMS, ConvnetConfig, Program
from harness.models.convnet.data import Splits
from harness.models.convnet.flags import settle
from harness.models.convnet.logs import EpochLog
from harness.models.images.datasets import Layout, Split

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    """What the `model_fn` needs."""

    config: ConvnetConfig
    # By role: "train", "validation" and "eval".
    layouts: Mapping[str, Layout]
    optimizer: str
    learning_rate: float
    momentum: float
    weight_decay: float
    augment: bool


def plan(flags: Flags, ranks: int) -> Job:
    settle(flags)
    if not flags.output_dir:
        raise InputError("--model_dir is required. Name a directory for checkpoints and logs.")
    splits = data.find_splits(flags)
    config = _config(flags, next(filter(None, splits)).layout)
    program = PROGRAMS[config.network]
    suggest(flags, **program.defaults)
    epoch = _settle_length(flags, program, splits, ranks)
    rate = flags.learning_rate * (ranks if program.rate_scales_with_ranks else 1)
    layouts = {role: split.layout for role, split in splits._asdict().items() if split}
    settings = Settings(
        config, layouts, flags.optimizer, rate, flags.momentum, flags.weight_decay, flags.augment
    )

    def read(split: Split | None) -> Input | None:
        classes = Bound(config.num_classes, "--num_classes")
        return split.input(flags.batch_size, classes) if split else None

    def model_fn_builder() -> ModelFn:
        from harness.models.convnet import model

        return model.model_fn_builder(settings)

    exports = Path(flags.model_output_dir or Path(flags.output_dir) / "export").expanduser()
    stored = dataclasses.asdict(config)
    validates = bool(flags.eval_every_steps) and epoch % flags.eval_every_steps == 0
    return Job(
        config=stored,
        serving={},
        model_fn_builder=model_fn_builder,
        train=read(splits.train) if flags.do_train else None,
        validation=read(splits.validation),
        eval=read(splits.eval),
        train_flops_per_example=None,
        epoch_steps=epoch if flags.num_train_steps == flags.epochs * epoch else None,
        facts={
            "network": config.network,
            "steps_per_epoch": epoch,
            "effective_learning_rate": rate,
        },
        log_style=EpochLog(config.network, epoch, flags.num_train_steps, validates),
        export=None
        if flags.benchmark
        else Export("--model_output_dir", exports, lambda: serving(stored, {}), version=1),
        replaceable=("output/kernel", "output/bias"),
    )


def _config(flags: Flags, layout: Layout) -> ConvnetConfig:
    usual = "deterministic" if flags.synthetic else "cifar10" if layout.channels == 3 else "mnist"
    network = flags.network or usual
    if flags.model_type and flags.model_type.lower() != network:
        log.warning("--model_type=%s is ignored: the network is %s.", flags.model_type, network)
    if min(layout.height, layout.width) < (side := PROGRAMS[network].min_side):
        raise InputError(
            f"the images are {layout.height}x{layout.width}, and {network} needs at least "
            f"{side}x{side}. Choose another --network."
        )
    return ConvnetConfig(network, flags.num_classes, *layout.shape)


def _settle_length(flags: Flags, program: Program, splits: Splits, ranks: int) -> int:
    """Sets the shared flags that count steps, and returns the steps of an epoch."""
    batch = flags.batch_size * flags.num_accumulation_steps * ranks
    is_counted = splits.train and not (flags.steps_per_epoch or flags.synthetic)
    batches = (
        (flags.num_train_examples or splits.train.size) / batch
        if splits.train and is_counted
        else 1
    )
    one_pass = math.ceil(batches) if program.keeps_remainder else max(1, int(batches))
    epoch: int = flags.steps_per_epoch or (data.SYNTHETIC_STEPS if flags.synthetic else one_pass)
    steps = flags.epochs * epoch
    if program.total_batches and not flags["epochs"].present:
        steps = max(1, program.total_batches // ranks)
    if steps > MAX_INTEGER:
        raise InputError(f"--epochs={flags.epochs} is over {MAX_INTEGER:,} steps. Lower it.")
    evaluates = splits.eval is not None
    suggest(
        flags,
        num_train_steps=steps,
        save_checkpoints_steps=epoch,
        do_eval=evaluates and not (flags.benchmark and flags.do_train),
        eval_every_steps=epoch * evaluates,
    )
    if not evaluates and (flags.do_eval or flags.eval_every_steps):
        raise InputError("evaluation needs data. Give --eval or --validation.")
    return epoch


def serving(config: Mapping[str, Any], settings: Mapping[str, Any]) -> Serving:
    from harness.models.convnet import model

    return model.serving(ConvnetConfig.from_json(config))


def recognise(found: Found | None, flags: Flags) -> Description | None:
    return (found.config, found.serving) if found and found.model == MODEL.name else None


def stand_in(flags: Flags, directory: Path) -> None:
    suggest(flags, synthetic=not flags.train)


MODEL: Model = Model("convnet.classifier", plan, serving, recognise, stand_in=stand_in)
