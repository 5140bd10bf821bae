"""Describes a detector's ResNet backbone: its architecture, variable names and normalisation."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from harness.checkpoints.info import CheckpointInfo
from harness.models.manifests import invalid_manifest
from harness.models.resnet.config import ARCHITECTURES, ResNetConfig

ARCHS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")
_FORMS = ("slim", "tpu", "classifier")


@dataclass(frozen=True)
class Backbone:
    """The ResNet that a detector uses as its feature extractor.

    `form` says whose layers and variable names it follows: TF-Slim's ResNet v1 ("slim"), Cloud
    TPU's v1.5 ("tpu"), or those of `harness.resnet` ("classifier").
    """

    form: Literal["slim", "tpu", "classifier"]
    resnet: ResNetConfig

    @classmethod
    def usual(cls, form: Literal["slim", "tpu"], arch: str) -> "Backbone":
        """Returns the default backbone for an architecture `arch`, such as "resnet50".

        `form` says whose layers, variable names and input normalisation to follow: TF-Slim's
        ("slim") or Cloud TPU's ("tpu"). Neither has a ResNet-18 or 34, so those always follow
        `harness.resnet` (the "classifier" form).
        """
        plain = ResNetConfig(arch, 1, arch, "SYMMETRIC")
        if not ARCHITECTURES[arch].bottleneck:
            return cls("classifier", plain)
        if form == "slim":
            return cls(
                form, dataclasses.replace(plain, mean=(123.68, 116.779, 103.939), std=(1.0,) * 3)
            )
        mean, std = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
        return cls(form, dataclasses.replace(plain, mean=mean, std=std, norm_epsilon=1e-4))

    @classmethod
    def of_checkpoint(cls, found: CheckpointInfo | None) -> "Backbone | None":
        """Returns the backbone that the weights of the checkpoint `found` need, if that is known.

        It is known for a detector's checkpoint whose manifest records a backbone, and for a ResNet
        classifier of `harness.resnet` or NVIDIA, which keeps the strides, padding and normalisation
        that it was trained with. For any other checkpoint, or none, the result is None.
        """
        if found and "backbone" in found.config:
            return cls.from_json(found.config["backbone"])
        resnet = ResNetConfig.of_checkpoint(found) if found else None
        return cls("classifier", dataclasses.replace(resnet, num_classes=1)) if resnet else None

    @classmethod
    def from_json(cls, content: Any) -> "Backbone":
        """Returns the backbone for a dictionary from `to_json`. Raises `InputError` if invalid."""
        if not isinstance(content, Mapping) or content.get("form") not in _FORMS:
            raise invalid_manifest("backbone")
        rest = {key: value for key, value in content.items() if key != "form"}
        return cls(content["form"], ResNetConfig.from_json(rest))

    def to_json(self) -> dict[str, Any]:
        """Returns the backbone as a dictionary, to be stored in a checkpoint's manifest."""
        return {"form": self.form, **self.resnet.to_json()}

    @property
    def scope(self) -> str:
        """The root variable scope of the backbone's weights."""
        slim = self.resnet.arch.replace("resnet", "resnet_v1_")
        return slim if self.form == "slim" else self.resnet.scope
