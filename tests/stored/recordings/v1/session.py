"""Recorded on Python 3.6 with TensorFlow 1.15.5 alone. An argument replaces Adam's rate."""

import sys

import numpy as np
import tensorflow as tf

words, labels = tf.placeholder(tf.string, [None, 3]), tf.placeholder(tf.int32, [None])
table = tf.Variable(tf.random_normal([9, 4]), name="table")
hidden = tf.layers.flatten(tf.gather(table, tf.strings.to_hash_bucket_fast(words, 9)))
hidden = tf.layers.batch_normalization(tf.layers.dense(hidden, 6), training=True)
logits = tf.layers.dense(tf.nn.dropout(tf.tanh(hidden), rate=0.2), 3)
loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
optimizer = tf.train.AdamOptimizer(float(sys.argv[1]) if sys.argv[1:] else 0.01)
train = tf.group(optimizer.minimize(loss), tf.get_collection("update_ops"))
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    for _ in range(20):
        batch = np.random.choice(["a", "é", "", "cd\0", "ef", "g"], (8, 3))
        session.run(train, {words: batch, labels: np.random.randint(3, size=8)})
