"""Wide & deep on UCI's Census Income table, as ordinary Estimator code.

docs/guide/own-models.md shows how to run it.
"""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v1 as tf

tf.flags.DEFINE_string("train_csv", "adult.data", "The table to train on.")
tf.flags.DEFINE_string("test_csv", "adult.test", "The table to evaluate on.")
FLAGS, columns = tf.flags.FLAGS, tf.feature_column

FIELDS = {
    **{"age": 0.0, "workclass": "", "fnlwgt": 0.0, "education": "", "education_num": 0.0},
    **{"marital_status": "", "occupation": "", "relationship": "", "race": "", "sex": ""},
    **{"capital_gain": 0.0, "capital_loss": 0.0, "hours_per_week": 0.0, "country": ""},
    "income": "",
}
WORDS = ("workclass", "education", "marital_status", "occupation", "country")
NUMBERS = ("age", "education_num", "capital_gain", "capital_loss", "hours_per_week")
RELATIONS = ("Husband", "Wife", "Own-child", "Unmarried", "Not-in-family", "Other-relative")

words = [columns.categorical_column_with_hash_bucket(name, 1000) for name in WORDS]
words.append(columns.categorical_column_with_vocabulary_list("relationship", RELATIONS))
ages = columns.bucketized_column(columns.numeric_column("age"), list(range(20, 70, 5)))
wide = [*words, ages, columns.crossed_column(["education", "occupation"], 10_000)]
deep = [columns.embedding_column(column, 8) for column in words]
deep += [columns.numeric_column(name, normalizer_fn=tf.math.log1p) for name in NUMBERS]

model = tf.estimator.DNNLinearCombinedClassifier(
    linear_feature_columns=wide,
    linear_optimizer=lambda: tf.train.FtrlOptimizer(0.2),
    dnn_feature_columns=deep,
    dnn_optimizer=lambda: tf.train.AdagradOptimizer(0.05),
    dnn_hidden_units=[100, 50],
    loss_reduction=tf.losses.Reduction.SUM_OVER_BATCH_SIZE,
)


def rows(path: str) -> Any:
    """Returns a Dataset of the CSV file's data lines."""
    lines = tf.data.TextLineDataset(path)
    return lines.filter(lambda line: tf.strings.regex_full_match(line, r"\d+,.*"))


def parse(lines: Any) -> tuple[dict[str, Any], Any]:
    """Parses a batch of CSV lines into features, and whether each income is over 50K."""
    cells = tf.io.decode_csv(tf.strings.regex_replace(lines, ", ", ","), list(FIELDS.values()))
    features = dict(zip(FIELDS, cells))  # noqa: B905 (it also runs on TensorFlow 1.15)
    return features, tf.strings.regex_full_match(features.pop("income"), ">50K.*")


def train_input() -> Any:
    """Returns shuffled training batches, repeated without end."""
    return rows(FLAGS.train_csv).shuffle(10_000).repeat().batch(128).map(parse).prefetch(2)


def eval_input() -> Any:
    """Returns one pass over the test set."""
    return rows(FLAGS.test_csv).batch(512).map(parse)


def serving_input() -> Any:
    """Returns the receiver of a SavedModel that takes serialized `tf.Example`s."""
    layout = columns.make_parse_example_spec([*wide, *deep])
    return tf.estimator.export.build_parsing_serving_input_receiver_fn(layout)()
