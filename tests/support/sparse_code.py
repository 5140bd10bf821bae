"""A `Model` with a string input, a table, a list of any length and a sparse optimizer."""

import numpy as np

from harness import modeling as hm
from harness.data.formats import example, tfrecord
from harness.modeling import estimator, tf

COLOURS, ROWS = ("red", "green", "blue"), 1000
FEATURES = (
    hm.Feature("colour", "bytes", hm.Bound(1)),
    hm.Feature("ids", "int64", None, sparse=True),
)
OURS = {"adagrad": hm.Adagrad, "ftrl": lambda: hm.Ftrl(l1_regularization_strength=1e-3)}


def write(path):
    rng = np.random.default_rng(0)
    with path.open("wb") as file:
        for number in range(64):
            ids = (rng.integers(0, 20, rng.integers(1, 5)) + ROWS * 2**33).tolist()
            payload = example.encode({"ids": ids}, {}, {"colour": COLOURS[number % 3].encode()})
            file.write(tfrecord.frame(payload))


def define_flags(flags):
    flags.text("train_files", None, "Records.")
    flags.text("colours_file", None, "A vocabulary.")
    flags.integer("batch_size", 8, "Examples.")
    flags.choice("rule", "adagrad", tuple(OURS), "The optimizer.")


def redness(colours, path):
    index = tf.lookup.TextFileIndex
    lines = tf.lookup.TextFileInitializer(
        path, tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER
    )
    weights = tf.get_variable("colours", [3], initializer=tf.zeros_initializer())
    return tf.gather(weights, tf.lookup.StaticHashTable(lines, 0).lookup(colours[:, 0]))


def plan(flags, ranks):
    def model_fn(features, labels, mode, params):
        ids = features["ids"]
        is_whole = tf.assert_greater(ids.values, tf.constant(2**33, tf.int64))
        table = tf.get_variable("table", [ROWS, 2], initializer=tf.constant_initializer(0.01))
        with tf.control_dependencies([is_whole]):
            rows = tf.nn.embedding_lookup_sparse(
                table, ids.with_values(ids.values % ROWS), None, combiner="sum"
            )
        logits = redness(features["colour"], flags.colours_file) + tf.reduce_sum(rows, 1)
        wanted = tf.to_float(tf.equal(features["colour"][:, 0], "red"))
        loss = tf.losses.sigmoid_cross_entropy(wanted, logits)
        recipe = hm.Recipe(OURS[flags.rule](), hm.WarmUpThenCosine(0.5, 1, 100), 0.2)
        train_op = params["context"].train_op.minimize(loss, recipe)
        return estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    files = hm.FilePatterns("--train_files", flags.train_files)
    train = hm.Input(files, hm.Schema(FEATURES), flags.batch_size)
    return hm.Job(
        model_fn_builder=lambda: model_fn, train=train, serving={"file": flags.colours_file}
    )


def serving(config, settings):
    return hm.Serving(
        lambda batch, random: {"colour": random.choice(np.array(COLOURS, object), (batch, 1))},
        lambda inputs: {"redness": redness(inputs["colour"], settings["file"])},
    )


MODEL = hm.Model("sparse", plan, serving, define_flags=define_flags)
