"""Trains in `production`, as TF1 scripts do: tensorflow_job.py first|again [URL [stored]]."""

import os
import shutil
import sys

import numpy as np
import tensorflow as tf

gfile = tf.io.gfile


def model_fn(features, mode):
    weight = tf.get_variable("weight", initializer=0.0)
    step = tf.train.get_global_step().assign_add(1)
    train_op = tf.group(weight.assign_add(tf.strings.to_number(features)), step)
    return tf.estimator.EstimatorSpec(mode, loss=weight * 1.0, train_op=train_op)


def estimate(top, record):
    """Adds the record to the weight twice, and returns the weight."""
    with tf.io.TFRecordWriter(top + "/train.tfrecord") as writer:
        writer.write(record)

    def input_fn():
        files = tf.data.Dataset.from_tensor_slices([top + "/train.tfrecord"])
        return files.flat_map(tf.data.TFRecordDataset).repeat()

    config = tf.estimator.RunConfig(keep_checkpoint_max=1, save_checkpoints_steps=1)
    estimator = tf.estimator.Estimator(model_fn, top + "/estimator", config)
    estimator.train(input_fn, steps=2)
    step = estimator.get_variable_value("global_step")
    assert gfile.glob(top + "/estimator/*.index") == [f"{top}/estimator/model.ckpt-{step}.index"]
    return estimator.get_variable_value("weight")


def count(top, make_saver):
    """Adds 1 to the number in a checkpoint, saves it under the same name, and reads it back."""
    with tf.Graph().as_default(), tf.Session() as session:
        number = tf.get_variable("number", initializer=0)
        save, restore = make_saver(session, number)
        session.run(number.initializer)
        if gfile.exists(top + "/number.index"):
            restore(top + "/number")
        session.run(number.assign_add(1))
        gfile.makedirs(top)
        assert save(top + "/number") == top + "/number"
        session.run(number.initializer)
        restore(top + "/number")
        tf.summary.FileWriter(top, session.graph).close()
        return session.run(number)


def by_names(session, number):
    saver = tf.train.Saver(sharded=True)
    return lambda x: saver.save(session, x), lambda x: saver.restore(session, x)


def by_objects(session, number):
    checkpoint = tf.train.Checkpoint(number=number)
    session.run(checkpoint.save_counter.initializer)
    return checkpoint.write, lambda x: checkpoint.restore(x).run_restore_ops()


def fit():
    model = tf.keras.Sequential([tf.keras.layers.Dense(1, input_shape=[1])])
    model.compile("sgd", "mse")
    os.makedirs("keras", exist_ok=True)
    names = ["keras/weights.h5", "keras/weights"]
    callbacks = [tf.keras.callbacks.ModelCheckpoint(x, save_weights_only=True) for x in names]
    callbacks.append(tf.keras.callbacks.TensorBoard("keras"))
    model.fit(np.ones([4, 1]), np.ones([4, 1]), batch_size=1, callbacks=callbacks, verbose=0)
    import h5py

    with h5py.File(names[0], "r") as file:
        assert file["dense/dense/bias:0"][0] == model.get_weights()[1][0]
    model.load_weights(names[1])


def use_store(url, has_objects):
    if has_objects:
        for name in ("estimator", "saver"):
            assert gfile.exists(f"{url}/{name}/checkpoint")
        assert estimate(url, b"10") == 22
        assert count(url + "/saver", by_names) == 2
        with gfile.GFile(url + "/log", "a") as file:
            file.write(" and new")
        gfile.rename(url + "/log", url + "/moved")
        assert gfile.GFile(url + "/moved").read() == "old and new"
        gfile.rmtree(url + "/saver")
        names = {x.rstrip("/") for x in gfile.listdir(url)}
        assert names == {"estimator", "keras", "moved", "objects", "train.tfrecord"}, names
    else:
        gfile.makedirs(url + "/new")
        gfile.rmtree(url + "/new")
        assert estimate(url + "/new", b"10") == 20


if sys.argv[1] == "first":
    assert estimate(".", b"1") == 2
    assert count("saver", by_names) == count("objects", by_objects) == 1
    fit()
else:
    assert estimate(os.getcwd(), b"10") == 22
    assert count("saver", by_names) == count("objects", by_objects) == 2
    fit()
    assert len(gfile.glob("saver/events.*")) == 2
    with tf.Graph().as_default(), tf.Session() as session:
        session.run(tf.io.write_file("log", "by an op"))
        [name] = session.run(tf.io.matching_files("./lo*"))
        assert session.run(tf.io.read_file(name)) == b"by an op" and not os.path.isabs(name)
    gfile.rename("objects", "renamed")
    assert tf.train.list_variables("renamed/number")
    gfile.rmtree("renamed")
    gfile.rmtree("keras")
    shutil.rmtree("estimator")
    assert estimate(".", b"3") == 6
    assert sorted(gfile.listdir(".")) == ["estimator", "log", "saver", "train.tfrecord"]
    use_store(sys.argv[2], sys.argv[3:] == ["stored"])
