"""Trains a text CNN in the ways that old scripts use a session, and prints what it finds."""

import json

import numpy as np
import tensorflow as tf

rng, found = np.random.RandomState(0), {}
# Many open their session, and even run it, before there is a model.
session = tf.InteractiveSession()
count = tf.Variable(5)
count.initializer.run()

text = tf.placeholder(tf.float32, [None, 12, 32, 1])
kernel = tf.Variable(rng.randn(3, 32, 1, 8).astype("f"), name="kernel")
features = tf.nn.conv2d(text, kernel, [1] * 4, "VALID")
looped = tf.map_fn(lambda x: tf.nn.conv2d(x[None], kernel, [1] * 4, "VALID"), text)
loss = tf.reduce_mean(tf.tanh(features) ** 2) + tf.reduce_mean(looped**2)
train = tf.train.MomentumOptimizer(0.01, 0.9).minimize(loss)
tf.variables_initializer(tf.global_variables()[1:]).run()
for step, size in enumerate([4, 1, 4]):
    found[f"loss {step}"] = session.run([loss, train], {text: rng.randn(size, 12, 32, 1)})[0]

found["fed"] = session.run(tf.reduce_sum(features * 2), {features: np.ones([1, 10, 1, 8])})
found["called"] = session.make_callable(features, [text])(np.ones([1, 12, 32, 1], "f"))
small = rng.randn(2, 3, 8).astype("f") / 100
x = tf.placeholder(tf.float32, small.shape)
mean, variance = tf.nn.moments(x, [2], keep_dims=True)
gamma, beta = tf.constant(rng.randn(8).astype("f")), tf.constant(rng.randn(8).astype("f"))
found["norm"] = tf.nn.batch_normalization(x, mean, variance, beta, gamma, 0.1).eval({x: small})
found["kernel"], found["count"] = session.run([kernel, count])
looked_up = tf.gather(tf.reshape(kernel, [96, 8]), [5, 70, 5])
(slices,) = tf.gradients(tf.tanh(looked_up), looked_up.op.inputs[0])
histogram = tf.Summary.FromString(tf.summary.histogram("rows", slices).eval()).value[0].histo
found["histogram"] = [histogram.num, histogram.sum, *histogram.bucket]
# A shape that is stated only after the session has seen the tensor.
given = tf.placeholder(tf.float32)
late, pixels = given / 2, rng.randn(2, 4, 16, 3)
late.set_shape(session.run(late, {given: pixels}).shape)
wide = tf.constant(rng.randn(2, 14, 3, 4).astype("f"))
(gradient,) = tf.gradients(tf.nn.conv2d(late, wide, [1, 2, 2, 1], "SAME"), wide)
found["late shape"] = gradient.eval({given: pixels})
tf.train.Saver().save(session, "./model")

print("found", json.dumps({name: np.asarray(value).tolist() for name, value in found.items()}))
