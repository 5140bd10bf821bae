"""ResNet's two inference graphs, with the node names of NVIDIA's."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from harness.bundle import Serving
from harness.compat import Tensor, tf
from harness.models.resnet.config import Interface, ResNetConfig
from harness.models.resnet.network import ResNet, normalise
from harness.nn.compute import Compute
from harness.nn.convolution import ConvLayers


def _logits(images: Tensor, config: ResNetConfig, interface: Interface) -> Tensor:
    return ResNet(config, ConvLayers(Compute())).logits(images, interface.use_final_conv)


def from_pixels(config: ResNetConfig, interface: Interface) -> Serving:
    """The SavedModel's: NHWC values from 0 to 255."""
    size = interface.image_size

    def sample(batch: int, random: np.random.Generator) -> dict[str, Any]:
        return {"input_tensor": random.uniform(0, 255, (batch, size, size, 3)).astype(np.float32)}

    def build(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        logits = _logits(normalise(inputs["input_tensor"], config), config, interface)
        classes = tf.argmax(logits, 1, output_type=tf.int32)
        return {"y_preds_ref": classes, "probs_ref": tf.nn.softmax(logits)}

    keys = {"input_tensor": "input", "y_preds_ref": "classes", "probs_ref": "probabilities"}
    return Serving(sample, build, keys)


def from_normalised(config: ResNetConfig, interface: Interface) -> Serving:
    """The frozen graph's: normalised NCHW values. It computes in NHWC, so that a CPU can run it."""
    size, output = interface.image_size, f"{config.scope}/output/softmax"

    def sample(batch: int, random: np.random.Generator) -> dict[str, Any]:
        return {"input": random.standard_normal((batch, 3, size, size), np.float32)}

    def build(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        logits = _logits(tf.transpose(inputs["input"], [0, 2, 3, 1]), config, interface)
        probabilities = tf.nn.softmax(logits, name=output)
        if interface.use_final_conv:
            return {f"{output}_1": probabilities[:, :, None, None]}
        return {output: probabilities}

    return Serving(sample, build)
