"""The weights and images that the ResNet golden outputs were computed from."""

import ast
import csv
import math
import zlib

import numpy as np

from harness.compat import tf
from harness.export import inference
from harness.models.resnet import serving
from harness.models.resnet.config import ServingConfig


def _noise(name, shape):
    return np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)


def value(name, shape):
    leaf, u = name.rpartition("/")[2], _noise(name, shape)
    if leaf == "kernel" or leaf.endswith("group_filter"):
        u *= math.sqrt((6 if "/dense" in name else 5) / math.prod(shape[:-1]))
    elif leaf == "gamma":
        u = (1 + 0.3 * u) * (0.15 if "/bottleneck_3/" in name or "/conv_2/" in name else 1)
    elif leaf == "moving_variance":
        u = 1 + 0.5 * u
    elif leaf in ("min", "max"):
        limits = (-0.2, 0.2) if "/weights_quant/" in name else (-3, 4)
        u = (1 + 0.2 * u) * limits[leaf == "max"]
    else:
        u *= 0 if leaf in ("biased", "local_step") else 0.2
    return np.float32(u)


def random_weights(config):
    with tf.Graph().as_default():
        graph = serving.from_pixels(config, ServingConfig(32))
        inference.build(graph)
        return {v.op.name: value(v.op.name, v.shape) for v in tf.global_variables()}


def images(count):
    def image(name):
        tiles = _noise(f"{name}/tiles", (7, 7, 3)).repeat(32, 0).repeat(32, 1)
        fine = _noise(f"{name}/colour", (3,)) + _noise(f"{name}/noise", (224, 224, 3))
        return 0.8 * tiles + 0.6 * fine

    return np.float32([image(f"image/{number}") for number in range(count)])


def table(path):
    with path.open() as file:
        return {row.pop("name"): row for row in csv.DictReader(file, delimiter="\t")}


def shapes(directory):
    rows = table(directory / "variables.tsv")
    return {name: ast.literal_eval(row["shape"]) for name, row in rows.items()}


def checkpoint(directory):
    """A checkpoint's tensors at step 0, without the optimiser's."""
    wanted = {k: shape for k, shape in shapes(directory).items() if not k.endswith("/Momentum")}
    tensors = {name: value(name, shape) for name, shape in wanted.items()}
    return {**tensors, "global_step": np.int64(0)}
