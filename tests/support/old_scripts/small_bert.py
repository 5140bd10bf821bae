"""Pretrains BERT with the flags and variable names of Google's script, on TensorFlow 1.15.

--planted adds a fault. harness ignores that flag, and so trains without the fault.
"""

import json

import tensorflow as tf

for flag in ("bert_config_file", "input_file", "output_dir", "planted"):
    tf.flags.DEFINE_string(flag, "", flag)
for flag in "max_seq_length max_predictions_per_seq train_batch_size num_train_steps".split():  # noqa: SIM905
    tf.flags.DEFINE_integer(flag, 0, flag)
tf.flags.DEFINE_float("learning_rate", 5e-5, "The first rate, which decays without a warm-up.")
FLAGS = tf.flags.FLAGS


def input_fn():
    tokens, masked = FLAGS.max_seq_length, FLAGS.max_predictions_per_seq
    lengths = dict.fromkeys(("input_ids", "input_mask", "segment_ids"), tokens)
    lengths.update(masked_lm_positions=masked, masked_lm_ids=masked)
    layout = {name: tf.FixedLenFeature([x], tf.int64) for name, x in lengths.items()}
    layout["masked_lm_weights"] = tf.FixedLenFeature([masked], tf.float32)
    layout["next_sentence_labels"] = tf.FixedLenFeature([], tf.int64)

    def parse(records):
        found = tf.parse_example(records, layout)
        return {k: tf.to_int32(x) if x.dtype.is_integer else x for k, x in found.items()}

    records = tf.data.TFRecordDataset(FLAGS.input_file).repeat().shuffle(100)
    return records.batch(FLAGS.train_batch_size, drop_remainder=True).map(parse)


def model_fn(features, mode, params):
    size, heads = params["hidden_size"], params["num_attention_heads"]
    normal = tf.truncated_normal_initializer(stddev=params["initializer_range"])

    def matrix(name, *shape):
        return tf.get_variable(name, shape, initializer=normal)

    def zeros(name, width):
        return tf.get_variable(name, [width], initializer=tf.zeros_initializer())

    def dense(x, name, width=size):
        product = tf.tensordot(x, matrix(name + "/kernel", x.shape[-1], width), 1)
        return product + zeros(name + "/bias", width)

    def norm(x, name):
        gamma = tf.get_variable(name + "/LayerNorm/gamma", initializer=tf.ones([size]))
        mean, variance = tf.nn.moments(x, [2], keep_dims=True)
        beta = zeros(name + "/LayerNorm/beta", size)
        return (x - mean) * tf.rsqrt(variance + 1e-12) * gamma + beta

    def gelu(x):
        return x / 2 * (1 + tf.tanh(0.7978845608 * (x + 0.044715 * x**3)))

    def dropout(x):
        return tf.nn.dropout(x, rate=0.15 if FLAGS.planted == "dropout" else 0.1)

    def by_head(x):
        return tf.transpose(tf.reshape(x, [*x.shape[:2], heads, size // heads]), [0, 2, 1, 3])

    with tf.variable_scope("bert/embeddings"):
        words = matrix("word_embeddings", params["vocab_size"], size)
        types = matrix("token_type_embeddings", params["type_vocab_size"], size)
        x = tf.gather(words, features["input_ids"]) + tf.gather(types, features["segment_ids"])
        x += matrix("position_embeddings", FLAGS.max_seq_length, size)
    x = dropout(norm(x, "bert/embeddings"))
    hidden = 10000.0 * tf.to_float(1 - features["input_mask"])[:, None, None]
    for layer in range(params["num_hidden_layers"]):
        with tf.variable_scope(f"bert/encoder/layer_{layer}"):
            q, k, v = (by_head(dense(x, "attention/self/" + n)) for n in ("query", "key", "value"))
            scores = tf.matmul(q, k, transpose_b=True) / (size // heads) ** 0.5 - hidden
            mixed = tf.matmul(dropout(tf.nn.softmax(scores)), v)
            mixed = tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), x.shape)
            x = norm(x + dropout(dense(mixed, "attention/output/dense")), "attention/output")
            wide = gelu(dense(x, "intermediate/dense", params["intermediate_size"]))
            x = norm(x + dropout(dense(wide, "output/dense")), "output")

    masked = tf.gather(x, features["masked_lm_positions"], batch_dims=1)
    scope = "cls/predictions/transform"
    logits = tf.tensordot(norm(gelu(dense(masked, scope + "/dense")), scope), words, [[2], [1]])
    logits += zeros("cls/predictions/output_bias", params["vocab_size"])
    weights, entropy = features["masked_lm_weights"], tf.nn.sparse_softmax_cross_entropy_with_logits
    losses = entropy(labels=features["masked_lm_ids"], logits=logits)
    loss = tf.reduce_sum(losses * weights) / (tf.reduce_sum(weights) + 1e-5)
    pooled = tf.tanh(dense(x[:, 0], "bert/pooler/dense"))
    logits = tf.matmul(pooled, matrix("cls/seq_relationship/output_weights", 2, size), False, True)
    logits += zeros("cls/seq_relationship/output_bias", 2)
    loss += tf.reduce_mean(entropy(labels=features["next_sentence_labels"], logits=logits))
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=adam(loss))


def adam(loss):
    step, variables, updates = tf.train.get_global_step(), tf.trainable_variables(), []
    rate = tf.train.polynomial_decay(FLAGS.learning_rate, step, FLAGS.num_train_steps, 0.0)
    gradients, _ = tf.clip_by_global_norm(tf.gradients(loss, variables), 1.0)
    for variable, gradient in zip(variables, map(tf.convert_to_tensor, gradients)):  # noqa: B905
        name, first = variable.op.name, tf.zeros(variable.shape)
        m, v = (tf.Variable(first, False, name=f"{name}/adam_{x}") for x in "mv")
        m, v = m.assign(0.9 * m + 0.1 * gradient), v.assign(0.999 * v + 0.001 * gradient**2)
        decay = 0 if "LayerNorm" in name or "bias" in name else 0.01
        updates.append(variable.assign_sub(rate * (m / (tf.sqrt(v) + 1e-6) + decay * variable)))
    return tf.group(updates, step.assign_add(1))


def main(_):
    with open(FLAGS.bert_config_file) as file:
        estimator = tf.estimator.Estimator(model_fn, FLAGS.output_dir, params=json.load(file))
    estimator.train(input_fn, max_steps=FLAGS.num_train_steps)


if __name__ == "__main__":
    tf.app.run()
