"""The first layers of a generated network. Each maps the features to one vector an example."""

import tensorflow.compat.v1 as tf

from tests.generators.models.inputs import LENGTH, PRETRAINED, VOCABULARY, WIDTH, WORDS


def dense(net, features):
    return features["x"]


def conv(net, features):
    image = tf.reshape(features["x"], [-1, 4, 4, 1])
    start = net.initializer("conv")
    x = tf.layers.conv2d(image, 3, 2, use_bias=False, kernel_initializer=start, name="conv")
    x = tf.nn.relu(net.normalized(x, "conv_norm"))
    return tf.reshape(tf.layers.max_pooling2d(x, 2, 1), [-1, 12])


def bag(net, features, max_norm=None, partitioner=None):
    table = net.weight("embeddings", [VOCABULARY, WIDTH], partitioner=partitioner)
    return _pooled(tf.nn.embedding_lookup(table, features["tokens"], max_norm=max_norm), features)


def partitioned(net, features):
    with tf.variable_scope("partitioned"):
        return bag(net, features, partitioner=tf.fixed_size_partitioner(3))


def max_norm(net, features):
    return bag(net, features, max_norm=0.7)


def tied(net, features):
    """Its table gets both a sparse gradient and a dense one."""
    table = net.weight("embeddings", [VOCABULARY, WIDTH])
    return tf.matmul(bag(net, features), table, transpose_b=True)


def pretrained(net, features):
    """The recipe's `initialization` fills this table."""
    if net.recipe.initialization == "none":
        table = net.once(
            "pretrained",
            lambda: tf.get_variable("pretrained", initializer=PRETRAINED, trainable=False),
        )
    else:
        table = net.weight("pretrained", [VOCABULARY, WIDTH])
    net.pretrained = table
    return _pooled(tf.gather(table, features["tokens"]), features)


def sparse_lookup(net, features):
    table = net.weight("embeddings", [VOCABULARY, WIDTH])
    tokens = features["tokens"]
    places = tf.where(tokens > 0)
    ids = tf.SparseTensor(places, tf.gather_nd(tokens, places), tf.shape(tokens, out_type=tf.int64))
    return tf.reshape(
        tf.nn.embedding_lookup_sparse(table, ids, None, combiner="sqrtn"), [-1, WIDTH]
    )


def attention(net, features):
    x = _embedded(net, features) + net.weight("positions", [LENGTH, WIDTH])[: _steps(features)]
    scores = tf.matmul(tf.tensordot(x, net.weight("query", [WIDTH, WIDTH]), 1), x, transpose_b=True)
    scores -= 1e4 * (1 - _mask(features))[:, None]
    return _pooled(tf.matmul(tf.nn.softmax(scores), x), features)


def hash_table(net, features):
    entries = (WORDS, list(range(1, len(WORDS) + 1)))
    table = net.once(
        "words", lambda: tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(*entries), 0)
    )
    return _word_vectors(net, "words", table.lookup(features["word"]))


def vocabulary_file(net, features):
    def make():
        columns = (tf.string, tf.lookup.TextFileIndex.WHOLE_LINE)
        columns += (tf.int64, tf.lookup.TextFileIndex.LINE_NUMBER)
        lines = tf.lookup.TextFileInitializer(f"{net.data}/words.txt", *columns)
        return tf.lookup.StaticVocabularyTable(lines, num_oov_buckets=2)

    return _word_vectors(net, "words", net.once("words", make).lookup(features["word"]))


def hash_bucket(net, features):
    return _word_vectors(net, "buckets", tf.strings.to_hash_bucket_fast(features["word"], 8))


def feature_columns(net, features):
    api = tf.feature_column
    word = api.categorical_column_with_vocabulary_list("word", WORDS, num_oov_buckets=1)
    columns = [
        api.numeric_column("x", [16]),
        api.indicator_column(word),
        api.embedding_column(word, WIDTH, initializer=net.initializer("column")),
    ]
    with tf.variable_scope("columns"):
        return api.input_layer({name: features[name] for name in ("x", "word")}, columns)


def lstm(net, features):
    cell = tf.nn.rnn_cell.LSTMCell(WIDTH, initializer=net.initializer("lstm"), name="cell")
    sequence = (_embedded(net, features), _lengths(features))
    return tf.nn.dynamic_rnn(cell, *sequence, dtype=tf.float32, scope="rnn")[1].h


def bidirectional(net, features):
    cells = [
        tf.nn.rnn_cell.GRUCell(WIDTH, kernel_initializer=net.initializer(name), name="cell")
        for name in ("forward", "backward")
    ]
    sequence = (_embedded(net, features), _lengths(features))
    states = tf.nn.bidirectional_dynamic_rnn(*cells, *sequence, dtype=tf.float32, scope="rnn")[1]
    return tf.concat(states, 1)


def static_rnn(net, features):
    cell = tf.nn.rnn_cell.GRUCell(WIDTH, kernel_initializer=net.initializer("gru"), name="cell")
    steps = tf.unstack(_embedded(net, features), LENGTH, axis=1)
    return tf.nn.static_rnn(cell, steps, dtype=tf.float32, scope="rnn")[1]


def keras_gru(net, features):
    starts = {f"{x}_initializer": net.initializer(x) for x in ("kernel", "recurrent")}
    layer = net.once("gru", lambda: tf.keras.layers.GRU(WIDTH, name="gru", **starts))
    return layer(_embedded(net, features), mask=features["tokens"] > 0)


def while_loop(net, features):
    x, mask, step = _embedded(net, features), _mask(features), _recurrence(net)
    return tf.while_loop(
        lambda time, _: time < _steps(features),
        lambda time, state: (time + 1, step(state, (x[:, time], mask[:, time]))),
        (0, tf.zeros_like(x[:, 0])),
    )[1]


def scan(net, features):
    x, mask = tf.transpose(_embedded(net, features), [1, 0, 2]), tf.transpose(_mask(features))
    return tf.scan(_recurrence(net), (x, mask), tf.zeros_like(x[0]))[-1]


def _recurrence(net):
    kernel = net.weight("recurrent", [WIDTH, WIDTH])

    def step(state, inputs):
        x, mask = inputs
        return state + mask[:, None] * (tf.tanh(tf.matmul(state, kernel) + x) - state)

    return step


def _word_vectors(net, name, ids):
    return tf.nn.embedding_lookup(net.weight(name, [8, WIDTH]), ids)


def _embedded(net, features):
    return tf.nn.embedding_lookup(net.weight("embeddings", [VOCABULARY, WIDTH]), features["tokens"])


def _pooled(vectors, features):
    total = tf.reduce_sum(vectors * _mask(features)[:, :, None], 1)
    return total / tf.maximum(tf.to_float(_lengths(features))[:, None], 1)


def _mask(features):
    return tf.to_float(features["tokens"] > 0)


def _lengths(features):
    return tf.count_nonzero(features["tokens"], 1, dtype=tf.int32)


def _steps(features):
    return tf.shape(features["tokens"])[1]
