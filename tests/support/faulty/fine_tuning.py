"""Fine-tunes a text classifier in an Estimator, with tf.data, a warm-up and BERT's AdamW."""

# This runs on Python 3.7 too, whose zip has no `strict`.
# ruff: noqa: B905

import os
import tempfile

import numpy as np
import settings
import tensorflow as tf

S = settings.read(
    rate=1e-3,
    step_offset=0,
    weight_decay=0.01,
    epsilon=1e-6,
    restores=True,
    head_stddev=0.02,
    batch=16,
    feature_scale=1 / 127.5,
    feature_shift=-1.0,
)
EXAMPLES, WORDS, WIDTH, WARM_UP = 400, 100, 16, 4
DIRECTORY = tempfile.mkdtemp()
PRETRAINED = os.path.join(DIRECTORY, "pretrained")

ids = np.random.randint(WORDS, size=(EXAMPLES, 8))
examples = {"ids": ids, "levels": np.random.randint(256, size=(EXAMPLES, 12))}, ids[:, 0] % 3
# The stored values are spread like new ones, so their spread does not show a failed restore.
with tf.Session() as session:
    stored = tf.constant(np.random.normal(0, 0.02, (WORDS, WIDTH)), tf.float32)
    names = {"tensor_names": ["embedding"], "shape_and_slices": [""]}
    session.run(tf.raw_ops.SaveV2(prefix=PRETRAINED, tensors=[stored], **names))


def input_fn():
    def prepare(features, label):
        levels = tf.cast(features["levels"], tf.float32) * S.feature_scale + S.feature_shift
        return {**features, "levels": levels}, label

    dataset = tf.data.Dataset.from_tensor_slices(examples).shuffle(EXAMPLES).repeat()
    return dataset.batch(S.batch).map(prepare)


def adamw(weight, gradient, rate):
    options = {"initializer": tf.zeros(weight.shape), "trainable": False}
    first, second = (tf.get_variable(f"{weight.op.name}/adam_{x}", **options) for x in "mv")
    mean = 0.9 * first + 0.1 * gradient
    square = 0.999 * second + 0.001 * tf.square(gradient)
    change = mean / (tf.sqrt(square) + S.epsilon)
    if "bias" not in weight.name:
        change += S.weight_decay * weight
    return [weight.assign(weight - rate * change), first.assign(mean), second.assign(square)]


def model_fn(features, labels, mode):
    table = tf.get_variable("embedding", initializer=tf.random_normal([WORDS, WIDTH], 0, 0.02))
    if S.restores:
        tf.train.init_from_checkpoint(PRETRAINED, {"embedding": "embedding"})
    text = tf.reduce_mean(tf.gather(table, features["ids"]), 1)
    hidden = tf.layers.dense(tf.concat([text, features["levels"]], 1), 64, tf.tanh, name="pooler")
    initializer = tf.truncated_normal_initializer(stddev=S.head_stddev)
    logits = tf.layers.dense(
        tf.nn.dropout(hidden, rate=0.1), 3, kernel_initializer=initializer, name="head"
    )
    loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
    step = tf.train.get_global_step()
    progress = tf.cast(step, tf.float32) + S.step_offset
    rate = S.rate * tf.minimum(progress / WARM_UP, 1.0)
    weights = tf.trainable_variables()
    gradients, _ = tf.clip_by_global_norm(tf.gradients(loss, weights), 1.0)
    updates = [adamw(x, tf.convert_to_tensor(y), rate) for x, y in zip(weights, gradients)]
    with tf.control_dependencies(tf.nest.flatten(updates)):
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step.assign_add(1))


config = tf.estimator.RunConfig(DIRECTORY, S.seed, save_summary_steps=0, save_checkpoints_secs=None)
tf.estimator.Estimator(model_fn, config=config).train(input_fn, steps=settings.STEPS)
