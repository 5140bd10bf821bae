"""Learns word vectors in a session, with sampled negatives and plain SGD at a decaying rate."""

import numpy as np
import settings
import tensorflow as tf

S = settings.read(rate=1.0, decay_steps=2, staircase=True, step_offset=0, sums_losses=False)
BATCH, WORDS, WIDTH = 32, 300, 16

words = tf.placeholder(tf.int64, [BATCH], "words")
contexts = tf.placeholder(tf.int64, [BATCH, 1], "contexts")
vectors = tf.Variable(tf.random_uniform([WORDS, WIDTH], -1, 1), name="vectors")
kernel = tf.Variable(tf.truncated_normal([WORDS, WIDTH], stddev=WIDTH**-0.5), name="kernel")
bias = tf.Variable(tf.zeros([WORDS]), name="bias")
losses = tf.nn.nce_loss(kernel, bias, contexts, tf.gather(vectors, words), 8, WORDS)
loss = tf.reduce_sum(losses) if S.sums_losses else tf.reduce_mean(losses)

step = tf.train.create_global_step()
rate = tf.train.exponential_decay(S.rate, step + S.step_offset, S.decay_steps, 0.96, S.staircase)
train = tf.train.GradientDescentOptimizer(rate).minimize(loss, step)

with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    for _ in range(settings.STEPS):
        ids = np.random.zipf(1.3, BATCH + 1) % WORDS
        session.run(train, {words: ids[:-1], contexts: ids[1:, None]})
