"""Stock estimators on a made-up census, with the columns of the wide-and-deep example."""

import tensorflow.compat.v1 as tf

from examples import wide_and_deep as example

FLAGS = tf.flags.FLAGS
tf.flags.DEFINE_integer("rows", 16, "In a batch.")
tf.flags.DEFINE_string("jobs_file", None, "A vocabulary.")
MEAN = {"loss_reduction": tf.losses.Reduction.SUM_OVER_BATCH_SIZE}

linear = tf.estimator.LinearClassifier(example.wide, **MEAN)
dnn = tf.estimator.DNNClassifier([8], example.deep, **MEAN)
combined = example.model


def in_order():
    return example.rows(FLAGS.train_csv).repeat().batch(FLAGS.rows).map(example.parse)


def _jobs():
    return [
        tf.feature_column.categorical_column_with_vocabulary_file("occupation", FLAGS.jobs_file)
    ]


def with_vocabulary_file(features, labels, mode, config):
    return tf.estimator.LinearClassifier(_jobs()).model_fn(features, labels, mode, config)


def jobs_input():
    layout = tf.feature_column.make_parse_example_spec(_jobs())
    return tf.estimator.export.build_parsing_serving_input_receiver_fn(layout)()
