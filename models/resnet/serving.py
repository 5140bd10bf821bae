"""ResNet's inference graphs, for a SavedModel and a frozen graph, with NVIDIA's node names."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from harness.compat import Tensor, tf
from harness.data.input import Input
from harness.data.schema import Bound
from harness.export import labels
from harness.models.images.predicting import image_predictor
from harness.models.resnet import data, preprocessing
from harness.models.resnet.config import MAX_CLASSES, ResNetConfig, ServingConfig
from harness.models.resnet.network import ResNet, normalise
from harness.nn.compute import Compute
from harness.nn.convolution import ConvLayers
from harness.spec import Serving, ToInputs


def from_pixels(config: ResNetConfig, serving_config: ServingConfig) -> Serving:
    """Describes the inference graph for --export_dir, which takes NHWC RGB from 0 to 255.

    The returned `Serving` builds the graph on demand. The graph normalises the images itself, and
    outputs each image's class and probabilities. `config` gives the architecture, and
    `serving_config` the image size and quantization.
    """
    size = serving_config.image_size
    small = config.architecture.small or serving_config.whole_images

    def sample(batch: int, random: np.random.Generator) -> dict[str, Any]:
        return {"input_tensor": random.uniform(0, 255, (batch, size, size, 3)).astype(np.float32)}

    def build(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        network = ResNet(config, ConvLayers(Compute()), serving_config)
        logits = network.logits(normalise(inputs["input_tensor"], config))
        classes = tf.argmax(logits, 1, output_type=tf.int32)
        return {"y_preds_ref": classes, "probs_ref": tf.nn.softmax(logits)}

    def prepare(encoded: Tensor) -> Tensor:
        return preprocessing.evaluation_image(encoded, size, small)[None]

    keys = {"input_tensor": "input", "y_preds_ref": "classes", "probs_ref": "probabilities"}
    predictor = image_predictor(prepare, "input_tensor", "probs_ref")
    return Serving(sample, build, keys, predictor=predictor)


def from_normalised(config: ResNetConfig, serving_config: ServingConfig) -> Serving:
    """Describes the inference graph for `harness.freeze`, from normalised images to probabilities.

    The returned `Serving` builds the graph on demand. The graph computes in NHWC, whatever the data
    format of its input and output, so that a CPU can run it. `config` gives the architecture, and
    `serving_config` the image size, data formats and quantization.
    """
    size = serving_config.image_size
    small = config.architecture.small or serving_config.whole_images
    softmax, is_nchw = f"{config.scope}/output/softmax", serving_config.input_format == "NCHW"
    ends_in_transpose = serving_config.use_final_conv and serving_config.compute_format == "NCHW"
    output = f"{softmax}_1" if ends_in_transpose else softmax

    def sample(batch: int, random: np.random.Generator) -> dict[str, Any]:
        shape = (3, size, size) if is_nchw else (size, size, 3)
        return {"input": random.standard_normal((batch, *shape), np.float32)}

    def build(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        images = tf.transpose(inputs["input"], [0, 2, 3, 1]) if is_nchw else inputs["input"]
        scores = tf.nn.softmax(
            ResNet(config, ConvLayers(Compute()), serving_config).head(images), name=softmax
        )
        return {output: tf.transpose(scores, [0, 3, 1, 2], output) if ends_in_transpose else scores}

    def to_input(pixels: Tensor) -> Tensor:
        images = normalise(pixels, config)
        return tf.transpose(images, [0, 3, 1, 2]) if is_nchw else images

    def records(flag: str, place: str, held_out: bool) -> tuple[Input, ToInputs]:
        images = data.images_at(flag, place, training=not held_out, order="auto")
        wanted = data.read(images, 1, Bound(MAX_CLASSES), size=size, training=False, small=small)
        form = data.form_of(images)
        return wanted, lambda x: {"input": to_input(preprocessing.rgb_batch(x, form, size)[0])}

    def prepare(encoded: Tensor) -> Tensor:
        return to_input(preprocessing.evaluation_image(encoded, size, small)[None])

    resize = (
        "to the input's size" if small else "the shorter side to 256/224 of it, then the centre"
    )
    return Serving(
        sample,
        build,
        {output: "probabilities"},
        scores=output,
        preprocessing={
            "layout": serving_config.input_format,
            "resize": f"TF1 bilinear, {resize}",
            "normalise": "(RGB from 0 to 255 - mean) / std",
            **{"mean": list(config.mean), "std": list(config.std)},
        },
        records=records,
        predictor=image_predictor(prepare, "input", output),
        assets={labels.NAME: None},
    )
