"""Variations on the examples, as users might write them."""

import dataclasses

import tensorflow.compat.v1 as tf

from examples import plain_spirals, spirals
from harness import modeling as hm

train_input, eval_input = plain_spirals.train_input, plain_spirals.eval_input


def _spec(loss, train_op, **others):
    return tf.estimator.EstimatorSpec("train", loss=loss, train_op=train_op, **others)


def _weight():
    return tf.get_variable("w", [2], initializer=tf.ones_initializer(), use_resource=True)


def _loss(features):
    return tf.reduce_mean(tf.square(features["point"] - _weight()))


def in_order(params):
    records = tf.data.TFRecordDataset(f"{params['data']}/train")
    return records.batch(params["batch_size"]).map(plain_spirals.parse)


def by_optimizer(features):
    loss = _loss(features)
    return _spec(loss, tf.train.GradientDescentOptimizer(0.1).minimize(loss))


def by_hand(features):
    loss = _loss(features)
    (weight,) = tf.trainable_variables()
    return _spec(loss, weight.assign_sub(0.1 * tf.gradients(loss, weight)[0]))


def by_tape(features):
    with tf.GradientTape() as tape:
        loss = _loss(features)
    (weight,) = tf.trainable_variables()
    return _spec(loss, weight.assign_sub(0.1 * tape.gradient(loss, weight)))


def by_horovod(features):
    import horovod.tensorflow as hvd

    loss, optimizer = _loss(features), tf.train.GradientDescentOptimizer(0.1)
    return _spec(loss, hvd.DistributedOptimizer(optimizer).minimize(loss))


def without_gradients(features):
    return _spec(tf.constant(0.0), _weight().assign(tf.reduce_mean(features["point"], 0)))


def diverging(features):
    loss = _loss(features) * tf.sqrt(3.5 - tf.cast(tf.train.get_global_step(), tf.float32))
    step = tf.train.get_global_step()
    return _spec(loss, tf.train.GradientDescentOptimizer(0.1).minimize(loss, step))


def rising(features):
    """Healthy, though the loss that it reports climbs, as a GAN's may."""
    loss, step = _loss(features), tf.train.get_global_step()
    train_op = tf.train.GradientDescentOptimizer(0.1).minimize(loss, step)
    return _spec(loss + tf.cast(step, tf.float32), train_op)


def faulty(features):
    return features["no such feature"]


def builder(config_file):
    return by_hand


def _plan_with_own_train_op(flags, ranks):
    job = spirals.plan(flags, ranks)
    return dataclasses.replace(job, model_fn_builder=lambda: lambda f, *rest: by_hand(f))


BYPASSING = dataclasses.replace(spirals.MODEL, plan=_plan_with_own_train_op)


def _plan_with_collected_losses(flags, ranks):
    """Its loss comes from a collection, and one of its weights from `tf.Variable`."""

    def model_fn(features, labels, mode, params):
        logits = spirals.network(features["point"], flags.width) + tf.Variable([0.5, -0.5])
        tf.losses.sparse_softmax_cross_entropy(features["arm"], logits)
        loss = tf.losses.get_total_loss()
        if mode == "eval":
            return tf.estimator.EstimatorSpec(mode, loss=loss)
        recipe = hm.Recipe(hm.Adam(), lambda step: tf.constant(0.01), None)
        return _spec(loss, params["context"].train_op.minimize(loss, recipe))

    return dataclasses.replace(spirals.plan(flags, ranks), model_fn_builder=lambda: model_fn)


COLLECTING = dataclasses.replace(spirals.MODEL, plan=_plan_with_collected_losses)
