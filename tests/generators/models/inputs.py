"""The examples, and the `input_fn`s that read them. Run it to write the files that they need."""

import sys
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf

from tests.generators.models.recipe import STEPS, Recipe

CLASSES, VOCABULARY, LENGTH, WIDTH = 3, 12, 4, 4
WORDS = ["ant", "bee", "cat", "dog", "eel"]
# The first rows are for training. Five batches of 8 already reach into a second epoch.
ROWS, TRAINING_ROWS, EVAL_BATCH = 64, 36, 6


def _make_examples():
    random = np.random.default_rng(0)
    tokens = random.integers(1, VOCABULARY, (ROWS, LENGTH))
    return {
        "row": np.arange(ROWS),
        "x": random.normal(0.3, 1, (ROWS, 16)).astype(np.float32),
        "tokens": tokens * (np.arange(LENGTH) < random.integers(1, LENGTH + 1, (ROWS, 1))),
        "word": random.choice([*WORDS, "unknown"], ROWS).astype(bytes).astype(object),
        "label": random.integers(0, CLASSES, ROWS),
    }


EXAMPLES = _make_examples()
PRETRAINED = np.random.default_rng(1).normal(size=(VOCABULARY, WIDTH)).astype(np.float32)
LAYOUT = {
    name: tf.FixedLenFeature(x.shape[1:], tf.as_dtype(x.dtype)) for name, x in EXAMPLES.items()
}


def feature_names(recipe):
    return ["row", "x", "tokens", *["word"] * recipe.reads_text]


def serialized(row):
    example = tf.train.Example()
    for name, values in EXAMPLES.items():
        kind = {"f": "float_list", "i": "int64_list", "O": "bytes_list"}[values.dtype.kind]
        getattr(example.features.feature[name], kind).value.extend(values[row : row + 1].ravel())
    return example.SerializeToString()


# Converting the mapped functions would take a third of each run, and they need none.
@tf.autograph.experimental.do_not_convert
def train_input(params, input_context=None):
    recipe = Recipe(**params["recipe"])
    if recipe.source == "numpy_input_fn":
        return _from_numpy(recipe, params)
    # An order that cannot be known does not matter if each update is one epoch.
    count = recipe.batch if recipe.has_unknown_order else TRAINING_ROWS
    examples = _mapped(_ordered(_source(recipe, params["data"], count), recipe), recipe)
    if recipe.length == "ends_early":
        examples = examples.take((STEPS - 1) * recipe.batch)
    if input_context:
        examples = examples.shard(
            input_context.num_input_pipelines, input_context.input_pipeline_id
        )
    return _batches(examples, recipe, params["batch_size"], recipe.batching == "drop_remainder")


@tf.autograph.experimental.do_not_convert
def eval_input(params):
    """It ends with a short batch, unless it repeats."""
    rows = {name: values[TRAINING_ROWS - 7 :] for name, values in EXAMPLES.items()}
    recipe, examples = Recipe(**params["recipe"]), tf.data.Dataset.from_tensor_slices(rows)
    examples = examples.repeat() if recipe.eval_length == "limited" else examples
    return _batches(examples, recipe, EVAL_BATCH, drop_remainder=False)


def _from_numpy(recipe, params):
    rows = np.arange((STEPS - (recipe.length == "ends_early")) * recipe.batch) % TRAINING_ROWS
    features = {name: EXAMPLES[name][rows] for name in feature_names(recipe)}
    labels, size = EXAMPLES["label"][rows], params["batch_size"]
    return tf.estimator.inputs.numpy_input_fn(features, labels, size, shuffle=False)()


def _source(recipe, directory, count):
    rows = np.random.permutation(count) if recipe.order == "python_shuffle" else np.arange(count)
    if recipe.source == "generator":
        types = {name: feature.dtype for name, feature in LAYOUT.items()}
        shapes = {name: feature.shape for name, feature in LAYOUT.items()}
        return tf.data.Dataset.from_generator(lambda: map(_example, rows), types, shapes)
    if recipe.source == "py_func":
        return tf.data.Dataset.from_tensor_slices(rows).map(_load_in_python)
    if recipe.source == "slices" or recipe.order == "python_shuffle":
        return tf.data.Dataset.from_tensor_slices(_example(rows))
    if recipe.source == "text":
        return tf.data.TextLineDataset(f"{directory}/rows.csv").skip(1).take(count).map(_parse_line)
    files = tf.data.Dataset.list_files(f"{directory}/*.tfrecord", shuffle=False)
    records = files.interleave(tf.data.TFRecordDataset, cycle_length=2).take(count)
    return records.map(lambda record: tf.parse_single_example(record, LAYOUT))


def _example(row):
    return {name: values[row] for name, values in EXAMPLES.items()}


def _load_in_python(row):
    types = [feature.dtype for feature in LAYOUT.values()]
    values = tf.py_func(lambda number: list(_example(number).values()), [row], types)
    pairs = zip(LAYOUT.items(), values, strict=True)
    return {name: tf.reshape(value, feature.shape) for (name, feature), value in pairs}


def _parse_line(line):
    row, word, label = tf.decode_csv(line, [np.zeros(1, np.int64), [""], np.zeros(1, np.int64)])
    arrays = {name: tf.gather(EXAMPLES[name], row) for name in ("x", "tokens")}
    return {"row": row, "word": word, "label": label, **arrays}


def _ordered(examples, recipe):
    if recipe.mapping == "cached":
        examples = examples.cache()
    if recipe.order == "shuffle":
        return examples.shuffle(10, seed=3).repeat()
    if recipe.order == "shuffle_across_epochs":
        return examples.repeat().shuffle(50, seed=3)
    return (examples.shuffle(ROWS) if recipe.order == "unseeded_shuffle" else examples).repeat()


def _mapped(examples, recipe):
    if recipe.mapping == "parallel":
        return examples.map(lambda each: {**each, "x": each["x"] / 2}, num_parallel_calls=2)
    if recipe.mapping == "filtered" and not recipe.has_unknown_order:
        return examples.filter(lambda each: each["row"] % 7 > 0)
    if recipe.mapping == "augmented":
        return examples.map(lambda each: {**each, "x": each["x"] + tf.random_normal([16], seed=5)})
    return examples


def _batches(examples, recipe, size, drop_remainder):
    if recipe.batching == "padded":
        examples = examples.map(
            lambda each: {**each, "tokens": tf.boolean_mask(each["tokens"], each["tokens"] > 0)}
        )
        batches = examples.padded_batch(size, tf.data.get_output_shapes(examples))
    else:
        batches = examples.batch(size, drop_remainder)
    batches = batches.map(lambda batch: _features_and_labels(batch, recipe))
    if recipe.returns == "one_shot_iterator":
        return tf.data.make_one_shot_iterator(batches).get_next()
    return batches.prefetch(2)


def _features_and_labels(batch, recipe):
    features = {name: batch[name] for name in feature_names(recipe)}
    if recipe.labels == "among_features":
        return {**features, "label": batch["label"]}
    return features, {"label": batch["label"]} if recipe.labels == "dictionary" else batch["label"]


def _write_files(directory):
    (directory / "words.txt").write_text("\n".join(WORDS))
    rows = map(_example, range(TRAINING_ROWS))
    lines = [f"{each['row']},{each['word'].decode()},{each['label']}" for each in rows]
    (directory / "rows.csv").write_text("\n".join(["row,word,label", *lines]))
    for part in range(2):
        with tf.io.TFRecordWriter(str(directory / f"{part}.tfrecord")) as writer:
            for row in range(part, TRAINING_ROWS, 2):
                writer.write(serialized(row))
    with tf.Graph().as_default(), tf.Session() as session:
        session.run(tf.get_variable("pretrained", initializer=PRETRAINED).initializer)
        tf.train.Saver().save(session, str(directory / "pretrained"), write_meta_graph=False)


if __name__ == "__main__":
    _write_files(Path(sys.argv[1]))
