"""Converts the ResNet weights of `transformers` and `timm` to NVIDIA's names and layouts."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from harness.checkpoints.info import ConvertedWeights, HfCheckpoint
from harness.errors import InputError
from harness.export import labels
from harness.models.resnet.config import ARCHITECTURES, ResNetConfig, ServingConfig

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_NORM_PARTS = {
    "gamma": "weight",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}
_TIMM_NAMES = {name.replace("-", "_"): name for name in ARCHITECTURES if "se-" not in name}
# Low enough that the class is never predicted, but not so low that it dominates a fine-tuning loss.
_UNUSED_CLASS_BIAS = -100.0

# (our variable scope, whether the convolution is grouped, the source's convolution, its batch norm)
_Unit = tuple[str, bool, str, str]


def convert(source: HfCheckpoint) -> ConvertedWeights | None:
    """Returns a `transformers` or `timm` ResNet's weights under NVIDIA's TF1 variable names.

    `source` holds the model's config and tensors. The result also has the config and class names to
    save with the weights. It is None if `source` is another kind of model, and a ResNet with
    missing or extra layers raises `InputError`. A 1,000-class head gets NVIDIA's unused 1,001st
    output.
    """
    is_timm = source.config.get("model_type") != "resnet"
    arch = _TIMM_NAMES.get(str(source.config.get("architecture"))) if is_timm else _arch(source)
    if arch is None:
        return None
    left = {k: x for k, x in source.tensors.items() if not k.endswith("num_batches_tracked")}

    def take(name: str, dimensions: int) -> Any:
        if name not in left or left[name].ndim != dimensions:
            raise InputError(
                f"{source.name} has no {dimensions}-dimensional tensor {name}, so it is not a "
                f"complete {arch} classifier. Use a model that includes its classification head."
            )
        return left.pop(name).astype(np.float32)

    head = "fc" if is_timm else "classifier.1"
    kernel, bias = take(f"{head}.weight", 2).T, take(f"{head}.bias", 1)
    if len(bias) == 1000:  # NVIDIA's networks have an unused last output.
        kernel = np.pad(kernel, [(0, 0), (0, 1)])
        bias = np.append(bias, np.float32(_UNUSED_CLASS_BIAS))
    config = _config(source, arch, len(bias), is_timm)
    tensors = {f"{config.head}/kernel": kernel, f"{config.head}/bias": bias}
    for unit, grouped, conv, norm in _units(config, is_timm):
        tensors[config.kernel(unit, grouped)] = take(f"{conv}.weight", 4).transpose(2, 3, 1, 0)
        for ours, theirs in _NORM_PARTS.items():
            tensors[f"{unit}/BatchNorm/{ours}"] = take(f"{norm}.{theirs}", 1)
    if left:
        raise InputError(
            f"{source.name} has the tensor {min(left)}, which a standard {arch} lacks. Only "
            "unmodified ResNets can be imported, such as hf://microsoft/resnet-50."
        )
    serving = dataclasses.asdict(ServingConfig(224))
    return ConvertedWeights(
        config.to_json(), serving, tensors, labels.as_asset(_class_names(source))
    )


def _class_names(source: HfCheckpoint) -> list[str]:
    named = source.config.get("id2label")
    named = named if isinstance(named, dict) else {}
    return [" ".join(str(named.get(str(n), n)).split()) or str(n) for n in range(len(named))]


def _arch(source: HfCheckpoint) -> str:
    given = source.config
    is_v1_5 = not (given.get("downsample_in_bottleneck") or given.get("downsample_in_first_stage"))
    for name, known in ARCHITECTURES.items():
        wanted = {
            "depths": list(known.blocks),
            "hidden_sizes": [known.output_width << stage for stage in range(4)],
            "layer_type": "bottleneck" if known.bottleneck else "basic",
            "hidden_act": "relu",
        }
        if is_v1_5 and all(given.get(key, value) == value for key, value in wanted.items()):
            return name
    raise InputError(
        f"{source.name}: its config.json does not describe ResNet-18, 34, 50, 101 or 152 in the "
        "v1.5 form. Use one of those models, such as hf://microsoft/resnet-50."
    )


def _config(source: HfCheckpoint, arch: str, classes: int, is_timm: bool) -> ResNetConfig:
    stated = source.config.get("pretrained_cfg", source.config) if is_timm else source.preprocessor
    content = ResNetConfig(
        arch, classes, arch, "SYMMETRIC", "SYMMETRIC", norm_epsilon=1e-5
    ).to_json()
    for key, usual in (("mean", _IMAGENET_MEAN), ("std", _IMAGENET_STD)):
        try:
            content[key] = [
                round(255 * x, 6) for x in stated.get(key if is_timm else f"image_{key}", usual)
            ]
        except (TypeError, AttributeError):
            content[key] = None
    try:
        return ResNetConfig.from_json(content)
    except InputError:
        raise InputError(
            f"the image normalisation or class count of {source.name} is not valid. Its config "
            "files must give three means and three positive standard deviations."
        ) from None


def _units(config: ResNetConfig, is_timm: bool) -> Iterator[_Unit]:
    def theirs(layer: str, timm_conv: str, timm_norm: str) -> tuple[str, str]:
        if is_timm:
            return timm_conv, timm_norm
        return f"resnet.{layer}.convolution", f"resnet.{layer}.normalization"

    architecture = config.architecture
    yield (f"{config.scope}/conv2d", False, *theirs("embedder.embedder", "conv1", "bn1"))
    for stage, blocks in enumerate(architecture.blocks):
        for number in range(blocks):
            block = config.block(stage, number)
            hub, timm = f"encoder.stages.{stage}.layers.{number}", f"layer{stage + 1}.{number}"
            if not number and (stage or architecture.bottleneck):
                names = theirs(f"{hub}.shortcut", f"{timm}.downsample.0", f"{timm}.downsample.1")
                yield (f"{block}/shortcut/conv2d", False, *names)
            for k in range(1, 4 if architecture.bottleneck else 3):
                names = theirs(f"{hub}.layer.{k - 1}", f"{timm}.conv{k}", f"{timm}.bn{k}")
                yield (config.unit(block, k), k == 2 and architecture.groups > 1, *names)
