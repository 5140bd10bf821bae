"""The MNIST reader of the tutorials, which was also `learn.datasets.mnist`."""

import gzip
from typing import IO, Any

import numpy as np

from harness.compat import tf
from harness.legacy.contrib.learn import datasets

DEFAULT_SOURCE_URL = "https://storage.googleapis.com/cvdf-datasets/mnist/"


def _idx(file: IO[bytes], axes: int) -> Any:
    content = gzip.decompress(file.read())
    if content[:4] != bytes([0, 0, 8, axes]):
        raise ValueError(f"{file.name} is not MNIST's {'labels' if axes == 1 else 'images'}.")
    shape = np.frombuffer(content, ">u4", axes, 4)
    return np.frombuffer(content, np.uint8, offset=4 + 4 * axes).reshape(shape)


def extract_images(f: IO[bytes]) -> Any:
    return _idx(f, 3)[..., None]


def dense_to_one_hot(labels_dense: Any, num_classes: int) -> Any:
    return np.eye(num_classes)[labels_dense.ravel()]


def extract_labels(f: IO[bytes], one_hot: bool = False, num_classes: int = 10) -> Any:
    return dense_to_one_hot(_idx(f, 1), num_classes) if one_hot else _idx(f, 1)


class DataSet:
    """One split, handed out in batches. It seeds and uses NumPy's global generator."""

    def __init__(
        self,
        images: Any,
        labels: Any,
        fake_data: bool = False,
        one_hot: bool = False,
        dtype: Any = tf.float32,
        reshape: bool = True,
        seed: int | None = None,
    ) -> None:
        of_graph, own = tf.get_seed(seed)
        np.random.seed(of_graph if seed is None else own)
        if not fake_data:
            images = images.reshape(len(images), np.prod(images.shape[1:])) if reshape else images
            if tf.as_dtype(dtype) == tf.float32:
                images = images.astype(np.float32) * np.float32(1 / 255)
        self._images, self._labels, self.one_hot = images, labels, one_hot
        self._num_examples = 10000 if fake_data else len(images)
        self._epochs_completed = self._index_in_epoch = 0

    images = property(lambda self: self._images)
    labels = property(lambda self: self._labels)
    num_examples = property(lambda self: self._num_examples)
    epochs_completed = property(lambda self: self._epochs_completed)

    def next_batch(self, batch_size: int, fake_data: bool = False, shuffle: bool = True) -> Any:
        if fake_data:
            return [[1] * 784] * batch_size, [[1] + [0] * 9 if self.one_hot else 0] * batch_size
        if not (self._epochs_completed or self._index_in_epoch):
            self._begin_epoch(shuffle)
        batch = self._take(batch_size)
        if missing := batch_size - len(batch[0]):
            self._epochs_completed += 1
            self._begin_epoch(shuffle)
            return tuple(map(np.concatenate, zip(batch, self._take(missing), strict=True)))
        return batch

    def _begin_epoch(self, shuffle: bool) -> None:
        self._index_in_epoch = 0
        if shuffle:
            order = np.random.permutation(self._num_examples)
            self._images, self._labels = self._images[order], self._labels[order]

    def _take(self, count: int) -> tuple[Any, Any]:
        part = slice(self._index_in_epoch, self._index_in_epoch + count)
        self._index_in_epoch = part.stop
        return self._images[part], self._labels[part]


def read_data_sets(
    train_dir: str,
    fake_data: bool = False,
    one_hot: bool = False,
    dtype: Any = tf.float32,
    reshape: bool = True,
    validation_size: int = 5000,
    seed: int | None = None,
    source_url: str | None = None,
) -> datasets.Datasets:
    def opened(name: str) -> Any:
        url = (source_url or DEFAULT_SOURCE_URL) + name
        return tf.gfile.Open(datasets.maybe_download(name, train_dir, url), "rb")

    def split(prefix: str, *parts: slice) -> list[DataSet]:
        if fake_data:
            return [DataSet([], [], True, one_hot, seed=seed) for _ in parts]
        with opened(f"{prefix}-images-idx3-ubyte.gz") as file:
            images = extract_images(file)
        with opened(f"{prefix}-labels-idx1-ubyte.gz") as file:
            labels = extract_labels(file, one_hot)
        if prefix == "train" and not 0 <= validation_size <= len(images):
            raise ValueError(f"validation_size is {validation_size}, of {len(images)} images.")
        return [DataSet(images[x], labels[x], False, one_hot, dtype, reshape, seed) for x in parts]

    training = split("train", slice(validation_size, None), slice(validation_size))
    return datasets.Datasets(*training, *split("t10k", slice(None)))


def load_mnist(train_dir: str = "MNIST-data") -> datasets.Datasets:
    return read_data_sets(train_dir)
