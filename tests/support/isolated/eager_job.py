"""Resumes from what tensorflow_job.py left, and saves over it, as TF2 scripts do."""

import os

import tensorflow as tf

model = tf.Module()
model.number = tf.Variable(0)
checkpoint = tf.train.Checkpoint(number=model.number)
checkpoint.restore("objects/number").expect_partial()
assert model.number.numpy() == 1
writer = tf.summary.create_file_writer("objects")


@tf.function
def step():
    with writer.as_default():
        tf.summary.write("number", model.number.assign_add(1), step=0)
    checkpoint.write("objects/number")


step()
writer.close()
assert len(tf.io.gfile.glob("objects/events.*")) == 2
assert tf.train.load_variable("objects/number", "number/.ATTRIBUTES/VARIABLE_VALUE") == 2

manager = tf.train.CheckpointManager(checkpoint, "estimator", 1, checkpoint_name="model.ckpt")
for number in (2, 2, 3):
    assert manager.save(number) == f"estimator/model.ckpt-{number}"
    assert tf.io.gfile.glob("estimator/*.index") == [manager.latest_checkpoint + ".index"]

tf.saved_model.save(model, "saver")
assert tf.saved_model.load("saver").number.numpy() == 2
tf.io.write_file("log", "new")
lines = tf.data.Dataset.list_files("lo*").flat_map(tf.data.TextLineDataset).cache("keras/cache")
assert [x.numpy() for _ in range(2) for x in lines] == [b"new", b"new"]
assert os.path.exists("keras/cache.index")
