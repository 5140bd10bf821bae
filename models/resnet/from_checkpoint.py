"""Chooses the ResNet to build from the flags, with a checkpoint's settings as the defaults."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from harness.checkpoints.info import CheckpointInfo
from harness.cli.flagset import Flags, FlagSet
from harness.errors import InputError
from harness.models.resnet import config as configs
from harness.models.resnet.config import ResNetConfig, ServingConfig

log = logging.getLogger(__name__)

_LAYOUTS = ("NCHW", "NHWC")


def choose_network(
    flags: Flags, found: CheckpointInfo | None, arch_flag: str = "arch"
) -> tuple[ResNetConfig, ServingConfig]:
    """Returns the architecture of the ResNet to build, and its image size and quantization.

    Flags override the checkpoint's settings, and those override the defaults.

    Args:
        flags: The parsed flags.
        found: The checkpoint that the weights come from, if any.
        arch_flag: The name of the flag that gives the architecture. If the flag and the checkpoint
            name different architectures, `InputError` is raised.
    """
    arch = flags[arch_flag].value
    stored = ResNetConfig.of_checkpoint(found, flags.dali) if found else None
    if found and stored and arch not in (None, stored.arch, stored.scope):
        raise InputError(
            f"--{arch_flag}={arch}, but the checkpoint {found.prefix} holds {stored.arch}. Remove "
            f"--{arch_flag} to use the checkpoint's architecture, or choose another checkpoint or "
            "output directory."
        )
    if found and stored and stored.scope == configs.FIRST_GENERATION and not found.model:
        log.info(
            "This is one of NVIDIA's earliest checkpoints, so images are normalised as in its %s "
            "pipeline. Pass --use_dali only if the checkpoint was trained with DALI.",
            "DALI" if flags.dali else "tf.data",
        )
    fresh = "resnet50" if arch in (None, configs.FIRST_GENERATION) else str(arch)
    config = stored or ResNetConfig.fresh(fresh)
    config = dataclasses.replace(config, num_classes=flags.num_classes or config.num_classes)

    known = ServingConfig(32 if config.architecture.small else 224)
    if found and found.model == configs.MODEL_NAME:
        known = ServingConfig.from_json(found.serving, f"the manifest of {found.prefix}")
    has_conv_head = bool(found and len(found.shapes.get(f"{config.head}/kernel", ())) == 4)
    known = dataclasses.replace(known, use_final_conv=has_conv_head)
    names = ("image_size", "use_final_conv", "quantize", "symmetric", "use_qdq")
    given: dict[str, Any] = {name: flags[name].value for name in names if flags[name].present}
    return config, dataclasses.replace(known, **given)


def has_ranges(config: ResNetConfig, found: CheckpointInfo | None) -> bool:
    """Returns whether the checkpoint `found` holds the ranges of quantization-aware training.

    `config` gives the variable scope to look in. With no checkpoint, it returns False.
    """
    return found is not None and f"{config.head}/weights_quant/max" in found.shapes


def as_trained(
    config: ResNetConfig, serving_config: ServingConfig, found: CheckpointInfo | None
) -> ServingConfig:
    """Returns `serving_config`, with the logits left unquantized if their range was never trained.

    NVIDIA's loss bypassed the quantizer of the logits, so its checkpoints still hold the initial
    range of 0 to 6, which would clip them.

    In that case, it logs a warning and returns a changed copy.

    Args:
        config: The network, which gives the variable scope of the logits' quantizer.
        serving_config: The settings to evaluate or export with, including whether to quantize.
        found: The checkpoint that the weights come from, if any.
    """
    scope = f"{config.head}/act_quant"
    names = (f"{scope}/min", f"{scope}/max", f"{scope}/{scope}/max/local_step")
    is_initial = found and [found.scalars.get(name, 0) for name in names] == [0, 6, 0]
    if serving_config.quantize and is_initial:
        log.warning("the quantization range of the logits was never trained, so they stay float.")
        return dataclasses.replace(serving_config, quantize_logits=False)
    return serving_config


def define_export_flags(flags: FlagSet) -> None:
    """Defines the ResNet flags of `harness.freeze`."""
    flags.group("ResNet")
    archs = (*configs.ARCHITECTURES, configs.FIRST_GENERATION)
    flags.choice("model_name", None, archs, "Architecture. Default: the checkpoint's, or resnet50.")
    flags.integer(
        "image_size", None, "Input size. Default: as trained, or 224.", high=configs.MAX_IMAGE_SIZE
    )
    flags.integer(
        "num_classes", None, "Class count. Default: as trained, or 1001.", high=configs.MAX_CLASSES
    )
    flags.choice("input_format", "NCHW", _LAYOUTS, "The layout of the input.")
    flags.choice("compute_format", "NCHW", _LAYOUTS, "The layout of a convolutional head's output.")
    flags.switch("use_final_conv", None, "Classify with a convolution. Default: as it was trained.")
    flags.switch("dali", False, "Use DALI's normalisation for a resnet50_v1.5 checkpoint.")
    flags.alias("use_dali", "dali")


def recognise(
    found: CheckpointInfo | None, flags: Flags
) -> tuple[Mapping[str, Any], Mapping[str, Any]] | None:
    """Tells `harness.freeze` whether the checkpoint `found` holds a ResNet, and how to export it.

    Returns the `ResNetConfig` and `ServingConfig` as dictionaries, with the export's `flags`
    applied, or None for another model's checkpoint. If `found` is None, the flags alone describe
    the network.
    """
    if found and ResNetConfig.of_checkpoint(found) is None:
        return None
    config, serving_config = choose_network(flags, found, "model_name")
    serving_config = dataclasses.replace(
        serving_config,
        input_format=flags.input_format,
        compute_format=flags.compute_format,
        # A float checkpoint is quantized after training instead.
        quantize=serving_config.quantize and (found is None or has_ranges(config, found)),
    )
    if has_ranges(config, found) and not serving_config.quantize:
        log.warning(
            "the checkpoint comes from quantization-aware training, but a float model is being "
            "exported. Add --quantize to export it with its trained ranges."
        )
    return config.to_json(), dataclasses.asdict(as_trained(config, serving_config, found))
