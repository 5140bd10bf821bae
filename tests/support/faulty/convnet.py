"""Classifies images in a session, with convolutions, batch norm, clipping and moving averages.

Its trunk is trained with momentum, and its head with Adam.
"""

# This runs on Python 3.7 too, whose zip has no `strict`.
# ruff: noqa: B905

import numpy as np
import settings
import tensorflow as tf

S = settings.read(
    rate=0.1,
    momentum=0.9,
    nesterov=True,
    weight_decay=1e-4,
    adam_epsilon=1e-8,
    clips_each_tensor=False,
    norm_momentum=0.997,
    norm_epsilon=1e-5,
    updates_statistics=True,
    averages_weights=True,
    average_decay=0.999,
    initializer_scale=2.0,
    initializer_kind="truncated_normal",
    initializer_seed=None,
    frozen="",
    pixel_range=255,
    label_shift=0,
    label_lag=0,
)
BATCH, CLASSES = 16, 10

classes = np.random.randint(CLASSES, size=BATCH * settings.STEPS)
pixels = np.random.normal(128 + 30 * np.random.randn(CLASSES, 6, 6, 3)[classes], 40).clip(0, 255)
pixels = (pixels.astype(np.uint8) / S.pixel_range).astype(np.float32)
classes = np.roll(classes, S.label_lag) + S.label_shift

images = tf.placeholder(tf.float32, [None, 6, 6, 3], "images")
labels = tf.placeholder(tf.int64, [None], "labels")
initializer = tf.variance_scaling_initializer(
    S.initializer_scale, distribution=S.initializer_kind, seed=S.initializer_seed
)


def convolve(values, name):
    options = {"padding": "same", "kernel_initializer": initializer, "name": name}
    return tf.layers.conv2d(values, 16, 3, **options)


# The first bias lies before the batch norm, so its true gradient is 0.
hidden = tf.layers.conv2d(images, 16, 3, name="stem")
norm = tf.layers.BatchNormalization(momentum=S.norm_momentum, epsilon=S.norm_epsilon, name="norm")
hidden = tf.nn.relu(norm(hidden, training=True))
hidden += convolve(tf.nn.relu(convolve(hidden, "inner")), "outer")
logits = tf.layers.dense(tf.reduce_mean(hidden, [1, 2]), CLASSES, name="head")
targets = tf.one_hot(labels, CLASSES) * 0.9 + 0.1 / CLASSES
loss = -tf.reduce_mean(tf.reduce_sum(targets * tf.nn.log_softmax(logits), 1))

weights = tf.trainable_variables()
trained = [x for x in weights if x.name.split("/")[0] != S.frozen]
gradients = tf.gradients(loss, trained)
if S.clips_each_tensor:
    gradients = [tf.clip_by_norm(x, 1.0) for x in gradients]
else:
    gradients, _ = tf.clip_by_global_norm(gradients, 1.0)
# The decay is kept out of the loss, so that only the variables can show a fault in it.
pairs = [
    (gradient + S.weight_decay * weight if "kernel" in weight.name else gradient, weight)
    for gradient, weight in zip(gradients, trained)
]
momentum = tf.train.MomentumOptimizer(S.rate, S.momentum, use_nesterov=S.nesterov)
adam = tf.train.AdamOptimizer(1e-3, epsilon=S.adam_epsilon)
statistics = tf.get_collection(tf.GraphKeys.UPDATE_OPS) if S.updates_statistics else []
with tf.control_dependencies(statistics + gradients):
    train = [momentum.apply_gradients(pairs[:-2])]
    train += [adam.apply_gradients(pairs[-2:])]
with tf.control_dependencies(train):
    average = tf.train.ExponentialMovingAverage(S.average_decay).apply(weights[-2:])

with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    for batch in np.arange(len(classes)).reshape(-1, BATCH):
        feeds = {images: pixels[batch], labels: classes[batch]}
        session.run(average if S.averages_weights else train, feeds)
