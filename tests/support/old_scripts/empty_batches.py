"""Feeds an empty batch to each kind of layer that oneDNN replaces, and prints what comes out."""

import json

import numpy as np
import tensorflow as tf

layers = tf.layers


def text_cnn(x):
    maps = [layers.conv2d(x, 5, [width, 16], activation=tf.nn.relu) for width in (2, 3)]
    pooled = [layers.max_pooling2d(x, [x.shape[1], 1], 1) for x in maps]
    return layers.dense(tf.reshape(tf.concat(pooled, 3), [-1, 10]), 2)


NETWORKS = [
    ([9, 16, 1], text_cnn),
    ([8, 8, 3], lambda x: layers.conv2d(x, 5, 3, use_bias=False)),
    ([8, 8, 3], lambda x: layers.batch_normalization(layers.conv2d(x, 5, 1, 2), training=True)),
    ([8, 3], lambda x: layers.conv1d(x, 5, 3)),
    ([4, 4, 4, 3], lambda x: layers.max_pooling3d(layers.conv3d(x, 5, 3, padding="same"), 2, 2)),
    ([8, 8, 3], lambda x: layers.average_pooling2d(layers.conv2d_transpose(x, 5, 3, 2), 2, 2)),
    ([8, 8, 3], tf.nn.lrn),
]

for shape, network in NETWORKS:
    with tf.Graph().as_default(), tf.Session() as session:
        x, runs = tf.placeholder(tf.float32, [None, *shape]), tf.Variable(0, trainable=False)
        with tf.control_dependencies([runs.assign_add(1)]):
            scaled = x * tf.Variable(1.0)
        y = network(scaled)
        gradients = tf.gradients(tf.reduce_sum(y**2), tf.trainable_variables())
        session.run(tf.global_variables_initializer())
        output, norm = session.run([y, tf.global_norm(gradients)], {x: np.zeros([0, *shape])})
        print("found", json.dumps([output.shape, float(norm), int(runs.eval())]))
