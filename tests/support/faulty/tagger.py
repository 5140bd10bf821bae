"""Tags words in a session, with an embedding, an LSTM, dropout, clipping and Adam."""

# This runs on Python 3.7 too, whose zip has no `strict`.
# ruff: noqa: B905

import numpy as np
import settings
import tensorflow as tf

S = settings.read(
    rate=1e-3,
    beta2=0.999,
    epsilon=1e-8,
    clips_each_tensor=False,
    dropout=0.1,
    forget_bias=1.0,
    masks_padding=True,
)
BATCH, WORDS, TAGS, WIDTH = 8, 200, 5, 16

words = tf.placeholder(tf.int32, [None, None], "words")
tags = tf.placeholder(tf.int32, [None, None], "tags")
lengths = tf.placeholder(tf.int32, [None], "lengths")

embedded = tf.nn.embedding_lookup(tf.get_variable("embedding", [WORDS, WIDTH]), words)
cell = tf.nn.rnn_cell.BasicLSTMCell(WIDTH, forget_bias=S.forget_bias, name="lstm")
states, _ = tf.nn.dynamic_rnn(cell, embedded, dtype=tf.float32)
states = tf.nn.dropout(states, rate=S.dropout)
logits = tf.layers.dense(states, TAGS, name="head")
losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=tags, logits=logits)
if S.masks_padding:
    losses *= tf.sequence_mask(lengths, dtype=tf.float32)
loss = tf.reduce_sum(losses) / BATCH

weights = tf.trainable_variables()
gradients = [tf.convert_to_tensor(x) for x in tf.gradients(loss, weights)]
if S.clips_each_tensor:
    gradients = [tf.clip_by_norm(x, 1.0) for x in gradients]
else:
    gradients, _ = tf.clip_by_global_norm(gradients, 1.0)
optimizer = tf.train.AdamOptimizer(S.rate, 0.9, S.beta2, S.epsilon)
with tf.control_dependencies(gradients):
    train = optimizer.apply_gradients(zip(gradients, weights))

with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    for _ in range(settings.STEPS):
        sizes = np.random.randint(4, 16, BATCH)
        is_word = np.arange(sizes.max()) < sizes[:, None]
        ids = np.random.zipf(1.5, is_word.shape) % WORDS * is_word
        session.run(train, {words: ids, tags: ids % TAGS, lengths: sizes})
