"""A script of TensorFlow 2.3's day, which misses only tf.estimator. It prints what it finds."""

import json

import tensorflow as tf

X = tf.random.stateless_normal([64, 2], [1, 2]).numpy()
Y = (X[:, :1] > X[:, 1:]).astype("int32")


def input_fn():
    return tf.data.Dataset.from_tensor_slices(({"x": X}, Y)).batch(16).repeat(10)


def accuracy(estimator):
    return float(estimator.train(input_fn).evaluate(input_fn, steps=4)["accuracy"])


inputs = tf.keras.Input([2], name="x")
model = tf.keras.Model(inputs, tf.keras.layers.Dense(1, "sigmoid", True, "zeros")(inputs))
model.compile("adam", "binary_crossentropy", ["accuracy"])
columns = [tf.feature_column.numeric_column("x", [2])]
found = {
    "eager": tf.executing_eagerly(),
    "old_names": [name for name in ("Session", "contrib", "layers") if hasattr(tf, name)],
    "dimension": type(tf.zeros([3]).shape[0]).__name__,
    "canned": accuracy(tf.estimator.LinearClassifier(columns, "canned")),
    "keras": accuracy(tf.keras.estimator.model_to_estimator(model, model_dir="keras")),
}
print("found", json.dumps(found))
