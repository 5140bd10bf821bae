"""An input_fn that returns tensors gives the same batches as a Dataset."""

import contextlib

import numpy as np
import pytest

from harness.compat import tf
from harness.data.input_fn_datasets import as_dataset

X, Y = np.arange(20, dtype=np.float32).reshape(10, 2), np.arange(10)


def _batches():
    return tf.data.Dataset.from_tensor_slices(({"x": X}, Y)).batch(4)


def _next(dataset):
    return tf.data.make_one_shot_iterator(dataset).get_next()


def one_shot():
    return _next(_batches())


def reworked():
    features, labels = one_shot()
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(Y, 7 * Y), -1)
    noise = tf.random_normal([2], seed=3)
    sparse = tf.sparse.from_dense(labels % 2)
    return [
        {"x": features["x"] + noise, "odd": sparse, "size": tf.constant(4)},
        table.lookup(labels),
    ]


def initialized_with_the_tables():
    iterator = tf.data.make_initializable_iterator(_batches().map(lambda x, y: x))
    tf.add_to_collection(tf.GraphKeys.TABLE_INITIALIZERS, iterator.initializer)
    return iterator.get_next(), None


def from_numpy(**options):
    from tensorflow_estimator.python.estimator.inputs.numpy_io import numpy_input_fn

    features = {"x": X, "word": np.array(list("abcdefghij"))}
    return numpy_input_fn(features, Y, 4, **{"shuffle": False, "num_epochs": 2, **options})()


def read(input_fn):
    with tf.Graph().as_default():
        tf.set_random_seed(1)
        batch, start = input_fn(), []
        if hasattr(batch, "element_spec"):
            iterator = tf.data.make_initializable_iterator(batch)
            batch, start = iterator.get_next(), iterator.initializer
        leaves = [x for x in tf.nest.flatten(batch, expand_composites=True) if x is not None]
        batches = []
        with tf.train.MonitoredSession() as session, contextlib.suppress(tf.errors.OutOfRangeError):
            session.run(start)
            while True:
                batches.append([x.tolist() for x in session.run(leaves)])
        return batches


def converted(input_fn):
    dataset = as_dataset(input_fn)
    assert hasattr(dataset, "element_spec")
    return dataset


@pytest.mark.parametrize("input_fn", [one_shot, reworked, initialized_with_the_tables, from_numpy])
def test_the_dataset_has_the_batches_of_the_tensors(input_fn):
    wanted = read(input_fn)
    assert len(wanted) >= 3
    assert read(lambda: converted(input_fn)) == wanted


def test_shuffled_arrays_give_each_row_once_an_epoch():
    batches = read(lambda: converted(lambda: from_numpy(shuffle=True)))
    labels = [label for batch in batches for label in batch[-1]]
    assert sorted(labels) == sorted(2 * list(Y)) and labels != 2 * list(Y)


@pytest.mark.parametrize(
    "input_fn",
    [
        lambda: (one_shot()[0], one_shot()[1]),
        lambda: tf.data.make_initializable_iterator(_batches()).get_next(),
        lambda: one_shot()[1] * tf.placeholder_with_default(Y[0], []),
    ],
    ids=["two iterators", "started by a hook", "fed"],
)
def test_other_tensors_are_left_as_they_are(input_fn):
    with tf.Graph().as_default():
        assert not hasattr(as_dataset(input_fn), "element_spec")
