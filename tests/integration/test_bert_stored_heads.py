"""BERT checkpoints that other TF1 programs wrote, whose heads only their graphs tell apart."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from harness import app, freeze
from harness.checkpoints import loading
from harness.compat import tf
from tests.support import exports
from tests.support.jobs import CONFIG, LENGTH
from tests.support.processes import Forked
from tests.support.text_jobs import VOCABULARY, refused

WIDTH, TAGS = CONFIG["hidden_size"], ["[PAD]", "O", "B-HUE", "X", "[CLS]", "[SEP]"]
IDS = np.random.default_rng(0).integers(len(VOCABULARY), size=(3, LENGTH), dtype=np.int32)
INPUTS = {"input_ids": IDS, "input_mask": np.ones_like(IDS), "segment_ids": np.zeros_like(IDS)}


def weight(name, *shape):
    return tf.get_variable(name, shape, initializer=tf.random_normal_initializer(0, 0.5))


def dense(x, name, units=WIDTH):
    return x @ weight(f"{name}/kernel", x.shape[-1], units) + weight(f"{name}/bias", units)


def norm(x, scope):
    gamma, beta = (weight(f"{scope}/LayerNorm/{name}", WIDTH) for name in ("gamma", "beta"))
    return tf.nn.batch_normalization(x, *tf.nn.moments(x, [2], keepdims=True), beta, gamma, 1e-12)


def encode():
    """A BERT of one layer and one attention head. Returns its sequence and pooled outputs."""
    table, layer = "bert/embeddings/{}_embeddings".format, "bert/encoder/layer_0"
    x = tf.gather(weight(table("word"), len(VOCABULARY), WIDTH), IDS)
    x += weight(table("token_type"), 2, WIDTH)[0] + weight(table("position"), LENGTH, WIDTH)
    x = norm(x, "bert/embeddings")
    q, k, v = (dense(x, f"{layer}/attention/self/{name}") for name in ("query", "key", "value"))
    attended = tf.nn.softmax(tf.matmul(q, k, transpose_b=True) / WIDTH**0.5) @ v
    x = norm(x + dense(attended, f"{layer}/attention/output/dense"), f"{layer}/attention/output")
    inner = tf.nn.relu(dense(x, f"{layer}/intermediate/dense", CONFIG["intermediate_size"]))
    x = norm(x + dense(inner, f"{layer}/output/dense"), f"{layer}/output")
    return x, tf.tanh(dense(x[:, 0], "bert/pooler/dense"))


def save(directory, reads, activation=tf.nn.softmax, extra=None, optimizer=None, graph=True):
    """Saves a model whose head `reads` one of the encoder's outputs. Returns its probabilities."""
    changes = {"num_hidden_layers": 1, "num_attention_heads": 1, "hidden_act": "relu"}
    (directory / "bert_config.json").write_text(json.dumps(CONFIG | changes))
    (directory / "vocab.txt").write_text("\n".join([*VOCABULARY[:-1], "Red"]))
    with tf.Graph().as_default(), tf.Session() as session:
        tf.set_random_seed(0)
        x, rate = reads(*encode()), tf.placeholder_with_default(0.0, [])
        rows = tf.reshape(tf.nn.dropout(x, rate=rate), [-1, WIDTH])
        logits = tf.matmul(rows, weight("output_weights", len(TAGS), WIDTH), transpose_b=True)
        logits = tf.reshape(logits + weight("output_bias", len(TAGS)), [*x.shape[:-1], -1])
        probabilities = activation(logits)
        if extra:
            weight(extra, len(TAGS), len(TAGS))
        (optimizer or tf.train.GradientDescentOptimizer(0)).minimize(probabilities[..., 0])
        session.run(tf.global_variables_initializer())
        tf.train.Saver().save(session, str(directory / "model"), write_meta_graph=graph)
        return session.run(probabilities)


def tokens(sequence, pooled):
    return sequence


def texts(sequence, pooled):
    return pooled


def recognised(directory, *arguments):
    flags = app.parse(freeze.define_flags, arguments)
    model, (config, _) = freeze.recognise(loading.locate(str(directory), "").describe(), flags)
    return model.name, config.get("multi_label")


def test_a_tagger_is_frozen_and_published_as_one(tmp_path):
    expected, model, stripped = save(tmp_path, tokens), tmp_path / "out/m.pb", tmp_path / "stripped"
    (tmp_path / "tags.txt").write_text("\n".join(TAGS))
    names = f"--labels_file={tmp_path / 'tags.txt'}"
    Forked("harness.weights", "strip", tmp_path, f"--output_dir={stripped}").result().ok()
    exports.freeze(stripped, model, names).ok()
    found = exports.run_export(model, INPUTS)["probabilities"]
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert exports.manifest_of(model)["config"]["do_lower_case"] is False

    # The first line is read in two windows, and the blank one in none.
    (tmp_path / "lines.txt").write_text("Red " * 20 + "\n\nthe film\n")
    results = tmp_path / "out.npz"
    exports.predict_with(model, tmp_path / "lines.txt", f"--output_file={results}").ok()
    assert np.load(results)["input_index"].tolist() == [0, 0, 2]

    folder = tmp_path / "hub"
    Forked("harness.weights", "export", tmp_path, f"--output_dir={folder}", names).result().ok()
    config = json.loads((folder / "config.json").read_text())
    assert config["architectures"] == ["BertForTokenClassification"]
    assert list(config["id2label"].values()) == TAGS
    assert "bert.pooler.dense.weight" not in load_file(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("options", "arguments", "expected"),
    [
        ({"reads": texts}, [], ("bert.classify", False)),
        ({"reads": texts, "activation": tf.sigmoid}, [], ("bert.classify", True)),
        (
            {"reads": texts, "graph": False, "optimizer": tf.train.MomentumOptimizer(0, 0)},
            [],
            ("bert.classify", False),
        ),
        ({"reads": tokens, "graph": False}, ["--bert_head=tagger"], ("bert.tag", None)),
        ({"reads": tokens, "extra": "transitions"}, ["--pooling=none"], ("bert.pretrain", None)),
    ],
)
def test_other_heads_are_told_apart(tmp_path, options, arguments, expected):
    save(tmp_path, **options)
    assert recognised(tmp_path, *arguments) == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"reads": lambda sequence, _: tf.reduce_mean(sequence, 1)}, "applied to Mean"),
        ({"reads": lambda sequence, _: sequence[:, 0]}, "applied to strided_slice"),
        ({"reads": tokens, "extra": "transitions"}, "weight transitions"),
        (
            {"reads": tokens, "graph": False, "optimizer": tf.train.MomentumOptimizer(0, 0)},
            "no .meta graph",
        ),
    ],
)
def test_a_head_that_is_unknown_or_in_doubt_is_refused(tmp_path, options, cause):
    save(tmp_path, **options)
    with refused(str(tmp_path), cause, "--bert_head" if "graph" in options else "--pooling"):
        recognised(tmp_path)
