"""Saves models of the kinds that TF1 serves, each with inputs and what it computes from them.

served_models.py DIRECTORY. It runs on TensorFlow 1.15 too.
"""

import json
import os
import shutil
import sys

import numpy as np
import tensorflow as tf

ROOT, RANDOM = sys.argv[1], np.random.RandomState(0)
WORDS = ["the", "cat", "sat", "on", "a", "mat", "größe", "東京"]
LENGTHS = np.int32([7, 2, 5, 1, 7])
rnn, seq2seq, columns = tf.contrib.rnn, tf.contrib.seq2seq, tf.feature_column


def saved(build):
    """`build` returns its feeds, its outputs, and any feeds that turn dropout off."""
    folder = os.path.join(ROOT, build.__name__)
    os.makedirs(folder)
    start = tf.random_normal_initializer(stddev=0.7, seed=1)
    with tf.Graph().as_default(), tf.Session() as session:
        with tf.variable_scope(tf.get_variable_scope(), initializer=start):
            feeds, outputs, *settings = build(folder)
        outputs = {name: tf.identity(x, name) for name, x in outputs.items()}
        session.run([tf.global_variables_initializer(), tf.tables_initializer()])
        tf.train.Saver().save(session, os.path.join(folder, "model.ckpt"))
        np.savez(os.path.join(folder, "inputs.npz"), **{x.op.name: y for x, y in feeds.items()})
        found = session.run(outputs, {**feeds, **(settings[0] if settings else {})})
        np.savez(os.path.join(folder, "expected.npz"), **found)


def embedded(ids):
    return tf.nn.embedding_lookup(tf.get_variable("embedding", [len(WORDS) + 1, 8]), ids)


def ids_and_lengths():
    ids = tf.placeholder(tf.int32, [None, None], "ids")
    lengths = tf.placeholder(tf.int32, [None], "lengths")
    return ids, lengths, {ids: RANDOM.randint(len(WORDS), size=(5, 7)), lengths: LENGTHS}


def tags_of(states, lengths):
    logits = tf.layers.dense(states, 4)
    tags, _ = tf.contrib.crf.crf_decode(logits, tf.get_variable("transitions", [4, 4]), lengths)
    return {"logits": logits, "tags": tags}


@saved
def tagger(folder):
    keep, (ids, lengths, feeds) = tf.placeholder(tf.float32, None, "keep"), ids_and_lengths()
    cells = [rnn.DropoutWrapper(rnn.LSTMCell(6), keep, keep, keep) for _ in "fb"]
    both, _ = tf.nn.bidirectional_dynamic_rnn(*cells, embedded(ids), lengths, dtype=tf.float32)
    return feeds, tags_of(tf.concat(both, 2), lengths), {keep: 1}


@saved
def word_tagger(folder):
    """Its vocabulary is then moved, as when a run is copied from another machine."""
    os.makedirs(os.path.join(folder, "gone"))
    with open(os.path.join(folder, "gone", "words.txt"), "w", encoding="utf-8") as file:
        file.write("\n".join(WORDS))
    words = tf.placeholder(tf.string, [None, None], "words")
    lengths = tf.placeholder(tf.int32, [None], "lengths")
    table = tf.contrib.lookup.index_table_from_file(file.name, default_value=len(WORDS))
    by_time = tf.transpose(embedded(table.lookup(words)), [1, 0, 2])
    cell = rnn.LSTMBlockFusedCell(6, use_peephole=True)
    states, _ = cell(by_time, dtype=tf.float32, sequence_length=lengths)
    feeds = {words: RANDOM.choice([*WORDS, "unknown"], (5, 7)), lengths: LENGTHS}
    return feeds, tags_of(tf.transpose(states, [1, 0, 2]), lengths)


shutil.move(os.path.join(ROOT, "word_tagger/gone/words.txt"), os.path.join(ROOT, "word_tagger"))


@saved
def block_cells(folder):
    ids, lengths, feeds = ids_and_lengths()
    cell = rnn.MultiRNNCell([rnn.GRUBlockCellV2(5), rnn.LSTMBlockCell(6, cell_clip=0.5)])
    states, last = tf.nn.dynamic_rnn(cell, embedded(ids), lengths, dtype=tf.float32)
    return feeds, {"states": states, "last": last[1].h}


@saved
def translator(folder):
    ids, lengths, feeds = ids_and_lengths()
    memory, _ = tf.nn.dynamic_rnn(rnn.GRUCell(8), embedded(ids), lengths, dtype=tf.float32)
    attention = seq2seq.LuongAttention(8, *seq2seq.tile_batch((memory, lengths), 3))
    cell, batch = seq2seq.AttentionWrapper(rnn.GRUCell(8), attention, 8), tf.shape(ids)[0]
    table, first = tf.get_variable("target", [9, 8]), cell.zero_state(3 * batch, tf.float32)
    decoder = seq2seq.BeamSearchDecoder(
        cell, table, tf.fill([batch], 1), 2, first, 3, tf.layers.Dense(9), length_penalty_weight=0.6
    )
    found, last, _ = seq2seq.dynamic_decode(decoder, maximum_iterations=6)
    return feeds, {"tokens": found.predicted_ids, "log_probs": last.log_probs}


def wide_and_deep(folder):
    age = columns.numeric_column("age", default_value=0.5)
    job = columns.categorical_column_with_hash_bucket("job", 50)
    school = columns.categorical_column_with_vocabulary_list("school", WORDS)
    ages = columns.bucketized_column(age, [0.3, 0.6])
    crosses = [columns.crossed_column(keys, 100) for keys in ([ages, school], ["job", "school"])]
    deep = [age, columns.indicator_column(school), columns.embedding_column(job, 4)]
    model = tf.estimator.DNNLinearCombinedClassifier(
        folder, [school, job, *crosses], "Adagrad", deep, dnn_hidden_units=[8], dnn_dropout=0.1
    )
    table = {"age": RANDOM.rand(64).astype("f"), "job": RANDOM.choice(list("uvwxyz"), 64)}
    table["school"] = RANDOM.choice(WORDS, 64)
    rows = tf.data.Dataset.from_tensors
    model.train(lambda: rows((table, table["job"] > "w")).repeat(20))
    spec = columns.make_parse_example_spec(deep + crosses)
    receiver = tf.estimator.export.build_parsing_serving_input_receiver_fn(spec)
    os.rename(model.export_saved_model(folder, receiver), os.path.join(folder, "export"))

    people = [{name: [x[n].item()] for name, x in table.items()} for n in range(4)]
    people += [{"job": ["u", "new", "z"], "school": ["cat", "other"]}, {"age": [0.9]}]
    examples = [tf.train.Example() for _ in people]
    for example, person in zip(examples, people):  # noqa: B905
        for name, values in person.items():
            feature = example.features.feature[name]
            if name == "age":
                feature.float_list.value.extend(values)
            else:
                feature.bytes_list.value.extend(x.encode() for x in values)
    predictor = tf.contrib.predictor.from_saved_model(os.path.join(folder, "export"))
    found = predictor({"inputs": [example.SerializeToString() for example in examples]})
    np.savez(os.path.join(folder, "expected.npz"), scores=found["scores"])
    with open(os.path.join(folder, "inputs.jsonl"), "w") as file:
        file.writelines(json.dumps(person) + "\n" for person in people)
    with tf.io.TFRecordWriter(os.path.join(folder, "inputs.tfrecord")) as writer:
        for example in examples:
            writer.write(example.SerializeToString())


wide_and_deep(os.path.join(ROOT, "wide_and_deep"))
