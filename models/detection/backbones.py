"""Which ResNet a detector stands on, and under which names."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from harness.checkpoints.info import CheckpointInfo
from harness.errors import InputError
from harness.models.resnet.config import ARCHITECTURES, ResNetConfig

ARCHS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")
_FORMS = ("slim", "tpu", "classifier")


@dataclass(frozen=True)
class Backbone:
    """A detector's ResNet.

    The form is TF-Slim's v1, Cloud TPU's v1.5, or that of one of `harness.resnet`'s networks.
    """

    form: Literal["slim", "tpu", "classifier"]
    resnet: ResNetConfig

    @classmethod
    def usual(cls, form: Literal["slim", "tpu"], arch: str) -> "Backbone":
        """The originals have no network of basic blocks, so those take the third form."""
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
        """A classifier's weights keep the strides, padding and scaling of their training."""
        if found and "backbone" in found.config:
            return cls.from_json(found.config["backbone"])
        resnet = ResNetConfig.of_checkpoint(found) if found else None
        return cls("classifier", dataclasses.replace(resnet, num_classes=1)) if resnet else None

    @classmethod
    def from_json(cls, content: Any) -> "Backbone":
        where = "the checkpoint's manifest"
        if not isinstance(content, Mapping) or content.get("form") not in _FORMS:
            raise InputError(f"{where} has no valid backbone. Restore it.")
        rest = {key: value for key, value in content.items() if key != "form"}
        return cls(content["form"], ResNetConfig.from_json(rest, where))

    def to_json(self) -> dict[str, Any]:
        return {"form": self.form, **self.resnet.to_json()}

    @property
    def scope(self) -> str:
        slim = self.resnet.arch.replace("resnet", "resnet_v1_")
        return slim if self.form == "slim" else self.resnet.scope
