"""The detectors' golden cases, and the formula of their weights."""

import json
import re
import zlib

import numpy as np
import pytest

from harness.compat import tf
from harness.data.discovery import FilePatterns
from harness.data.input import Input
from harness.export import examples
from tests.support import formula
from tests.support.jobs import Output, write_checkpoint

# The factor on a kernel's spread, by the first pattern that its name holds.
GAINS = {
    "50/conv1/weights": 0.01,
    "resnet50/conv2d/": 0.4,
    "projection": 0.8,
    "fpn/l|post_hoc": 0.7,
    "/BoxPredictor": 1.0,
    "/ClassPredictor": 0.3,
    "rpn-box": 0.2,
    "class-predict": 2.5,
    "_head/": 1.5,
    "": 0.32,
}
LAST_NORMS = (4, 7, 10, 14, 17, 20, 23, 27, 30, 33, 36, 39, 42, 46, 49, 52)


def value(name, shape):
    """The formula that the golden outputs' weights follow."""
    noise, leaf = (
        np.random.RandomState(zlib.crc32(name.encode()) ^ 1).uniform(-1, 1, shape),
        name.split("/")[-1],
    )
    if len(shape) > 1:
        if "/ClassPredictor" in name:
            noise = noise + 3 * np.tile(noise[..., :91], 6)
        gain = next(gain for pattern, gain in GAINS.items() if re.search(pattern, name))
        return (
            (noise - noise.reshape(-1, shape[-1]).mean(0)) * gain * (3 / np.prod(shape[:-1])) ** 0.5
        )
    if leaf == "gamma":
        is_last = "conv3/" in name or any(f"normalization_{n}/" in name for n in LAST_NORMS)
        factors = [x for n, x in ((2, 1.15), (3, 1.25), (4, 1.5)) if f"feature_{n}" in name]
        return (1 + 0.2 * noise) * (0.35 if is_last else (*factors, 1)[0])
    if leaf.startswith("moving_"):
        return 0.02 * noise if leaf == "moving_mean" else 0.04 + 0.01 * noise
    return 0.1 * noise - 4.6 * ("/ClassPredictor" in name)


class Case:
    def __init__(self, folder):
        self.folder, self.records = folder, folder / "coco_two_images.tfrecord"
        self.json, self.arrays = (
            json.loads((folder / "expected.json").read_text()),
            np.load(folder / "expected.npz"),
        )
        self.shapes = {name: list(shape) for name, shape in formula.shapes(folder).items()}
        names = [
            name for name in self.shapes if name != "global_step" and not name.endswith("/Momentum")
        ]
        self.weights = {name: np.float32(value(name, self.shapes[name])) for name in names}

    def decoded(self, layout, decode):
        wanted = Input(FilePatterns("", str(self.records)), layout.schema(), 1, decode)
        rows = list(examples.each_record(wanted, dict))
        return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}

    def run(self, build):
        with tf.Graph().as_default(), tf.Session() as session:
            with tf.variable_scope("", reuse=tf.AUTO_REUSE, use_resource=True):
                fetches = build()
            starts = {
                x.initializer.inputs[1]: self.weights[x.op.name] for x in tf.global_variables()
            }
            session.run(tf.global_variables_initializer(), starts)
            return session.run(fetches)

    def assert_sampled(self, found, bound=5e-4):
        for name, tensor in found.items():
            stated = self.json["tensors"][name]
            flat = np.reshape(tensor, stated["shape"]).ravel()
            np.testing.assert_allclose(
                flat[:: stated["stride"]], self.arrays[name], 0, bound, err_msg=name
            )
            assert flat.sum(dtype=float) == pytest.approx(
                stated["sum"], abs=1e-5 * stated["abs_sum"]
            )

    def start(self, directory):
        directory.mkdir()
        write_checkpoint(directory / "model.ckpt-0", {**self.weights, "global_step": np.int64(0)})
        return Output(directory)


def assert_paired(ours, theirs, bounds):
    """Rows of each image, whose columns may differ by `bounds`. One in 100 may have no partner."""
    for own, other in zip(ours, theirs, strict=True):
        is_near = (np.abs(own[:, None] - other) <= bounds).all(-1)
        assert min(is_near.any(0).mean(), is_near.any(1).mean()) >= 0.99


def table(boxes, *columns):
    return np.concatenate([boxes, np.stack(columns, -1)], -1)
