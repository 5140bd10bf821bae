"""Trains a small Estimator that is built with a TF1 library: `on_libraries.py NAME DIRECTORY`."""

import sys

import numpy as np
import tensorflow as tf

name, directory = sys.argv[1:]
random = np.random.RandomState(0)
x = random.randn(256, 4).astype(np.float32)
y = (x[:, :1] > x[:, 1:2]).astype(np.float32)
columns = [tf.feature_column.numeric_column("x", [4])]


def batches(features, labels):
    return lambda: tf.data.Dataset.from_tensor_slices((features, labels)).batch(16).repeat()


def albert():
    from albert import classifier_utils, modeling

    sizes = {"embedding_size": 8, "hidden_size": 16, "intermediate_size": 32}
    config = modeling.AlbertConfig(2, num_hidden_layers=2, num_attention_heads=2, **sizes)
    model_fn = classifier_utils.model_fn_builder(config, 2, None, 0.01, 100, 10, False, False, "")
    ids = np.concatenate([x > 0, y], 1).astype(np.int32)
    features = {"input_ids": ids[:, ::-1], "label_ids": ids[:, -1]}
    features.update(input_mask=np.ones_like(ids), segment_ids=np.zeros_like(ids))
    run_config = tf.contrib.tpu.RunConfig(model_dir=directory)
    batch = {"train_batch_size": 16, "eval_batch_size": 16}
    model = tf.contrib.tpu.TPUEstimator(model_fn, config=run_config, use_tpu=False, **batch)
    return model, lambda params: batches(features, y)(), "eval_accuracy"


def ranking():
    import tensorflow_ranking as tfr

    def score(context_features, group_features, mode, params, config):
        return tf.layers.dense(tf.layers.flatten(group_features["x"]), 1)

    def train(loss):
        return tf.train.AdagradOptimizer(0.5).minimize(loss, tf.train.get_global_step())

    head = tfr.head.create_ranking_head(
        tfr.losses.make_loss_fn("pairwise_logistic_loss"),
        {"score": tfr.metrics.make_ranking_metric_fn("ordered_pair_accuracy")},
        train_op_fn=train,
    )
    transform = tfr.feature.make_identity_transform_fn([])
    model_fn = tfr.model.make_groupwise_ranking_fn(score, 1, head, transform)
    lists = batches({"x": x.reshape(32, 8, 4)}, y.reshape(32, 8))
    return tf.estimator.Estimator(model_fn, directory), lists, "score"


def adanet():
    import adanet
    from adanet.examples import simple_dnn

    generator = simple_dnn.Generator(columns, tf.train.AdamOptimizer(0.05), layer_size=8)
    head = tf.estimator.BinaryClassHead()
    model = adanet.Estimator(head, generator, max_iteration_steps=50, model_dir=directory)
    return model, batches({"x": x}, y), "accuracy"


def hub():
    import tensorflow_hub as hub

    def network():
        inputs = tf.placeholder(tf.float32, [None, 4])
        hub.add_signature(inputs=inputs, outputs=tf.layers.dense(inputs, 1))

    def model_fn(features, labels, mode):
        logits = hub.Module(hub.create_module_spec(network), trainable=True)(features)
        loss = tf.losses.sigmoid_cross_entropy(labels, logits)
        train_op = tf.train.AdamOptimizer(0.1).minimize(loss, tf.train.get_global_step())
        metrics = {"accuracy": tf.metrics.accuracy(labels > 0, logits > 0)}
        return tf.estimator.EstimatorSpec(mode, None, loss, train_op, metrics)

    return tf.estimator.Estimator(model_fn, directory), batches(x, y), "accuracy"


estimator, input_fn, metric = globals()[name]()
estimator.train(input_fn, max_steps=100)
result = estimator.evaluate(input_fn, steps=16)[metric]
print(f"RESULT {metric} {result:.3f}")
sys.exit(int(result < 0.9))
