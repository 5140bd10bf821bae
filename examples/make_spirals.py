"""Writes the data of the examples: python -m examples.make_spirals DIRECTORY"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray


def spirals(count: int, seed: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Returns `count` noisy 2-D points on two spirals, and the spiral (0 or 1) of each."""
    random = np.random.default_rng(seed)
    arms, radii = random.integers(0, 2, count), random.uniform(0.3, 3, count)
    angles = 2.5 * radii + np.pi * arms
    points = radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], 1)
    return (points + random.normal(0, 0.08, points.shape)).astype(np.float32), arms


def write(directory: Path) -> None:
    """Writes the training and test sets into `directory`, as TFRecords and as .npz files."""
    directory.mkdir(parents=True, exist_ok=True)
    for name, (points, arms) in {"train": spirals(4096, 0), "test": spirals(1000, 1)}.items():
        np.savez(directory / f"{name}.npz", point=points)
        with tf.io.TFRecordWriter(str(directory / name)) as writer:
            for point, arm in zip(points, arms, strict=True):
                record = tf.train.Example()
                record.features.feature["point"].float_list.value.extend(point)
                record.features.feature["arm"].int64_list.value.append(arm)
                writer.write(record.SerializeToString())


if __name__ == "__main__":
    write(Path(sys.argv[1] if len(sys.argv) > 1 else "spirals"))
