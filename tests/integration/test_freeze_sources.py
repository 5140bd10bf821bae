"""What `freeze` takes from each kind of source, and what it compares the export with."""

import logging
import re

import pytest
import tensorflow

from harness.compat import tf
from harness.errors import InputError
from tests.support.exports import manifest_of
from tests.support.small_graphs import (
    KERNEL,
    Y,
    assert_gives,
    assert_refused,
    exported,
    run_freeze,
    save,
    state,
    unfused_norm,
    uniform,
)


def test_a_graph_that_takes_nothing_from_the_checkpoint_is_refused(tmp_path):
    (other := tmp_path / "other").mkdir()
    exported(save(other, lambda x: 2 * x))
    prefix, flag = save(tmp_path, lambda x: x), f"--input_graph={other / 'y.pb'}"
    assert_refused(prefix, ("--input_graph", "need no variable"), flag)
    with pytest.raises(InputError, match=r"--input_graph needs a checkpoint.*y\.pb"):
        exported(other / "y.pb", f"--input_graph={prefix}.meta", f"--output_file={tmp_path}/z.pb")
    assert_gives(prefix, 2 * Y, f"--input_graph={other / 'old.meta'}")


def save_model(directory, main_op=lambda *_: None):
    with tf.Graph().as_default(), tf.Session() as session:
        x, kernel = tf.placeholder(tf.float32, [None, 4], "x"), state("kernel", 0 * KERNEL)
        local = tf.Variable(1.0, collections=[tf.GraphKeys.LOCAL_VARIABLES])
        other, y = state("other", 3 * KERNEL), tf.identity(x @ kernel * local, "y")
        session.run(tf.global_variables_initializer())
        kernel.load(KERNEL, session)
        tf.saved_model.simple_save(
            session,
            str(directory),
            {"x": x},
            {"y": y},
            tf.group(local.initializer, *filter(None, [main_op(kernel, other)])),
        )
    return directory


def test_what_a_saved_model_assigns_when_it_is_loaded_counts(tmp_path):
    assert_gives(save_model(tmp_path / "a", lambda kernel, other: kernel.assign(other).op), 3 * Y)
    assert_gives(save_model(tmp_path / "b", lambda *_: tf.global_variables_initializer()), Y)


def test_a_saved_model_may_have_no_variables(tmp_path):
    with tf.Graph().as_default(), tf.Session() as session:
        y = tf.matmul(x := tf.placeholder(tf.float32, [None, 4], "x"), KERNEL, name="y")
        tf.saved_model.simple_save(session, str(tmp_path / "saved"), {"x": x}, {"y": y})
    assert_gives(tmp_path / "saved", Y)


def test_each_source_says_what_it_was_compared_with(tmp_path, logged, trained_resnet):
    logged.set_level(logging.INFO, "harness")

    def compared(name, *flags):
        logged.clear()
        run_freeze(f"--output_file={tmp_path / name}", *flags)
        said = re.findall(
            r"omparing it with (.*)\.$|Compared with (.*)\. Largest", logged.text, re.M
        )
        first, last = map("".join, said)
        assert first == last
        text = last.replace(f"{tmp_path}/", "").replace(str(trained_resnet.out), "")
        return manifest_of(tmp_path / name)["compared_with"], text

    def stored(build, *flags):
        prefix = save(tmp_path, build, version=2)
        return compared("a.pb", f"--checkpoint={prefix}", "--output_node_names=y", *flags)

    restored = "the graph old.meta restored from the checkpoint old"
    assert stored(lambda x: tf.nn.dropout(x, rate=0.5)) == ("original", restored)
    assert stored(unfused_norm) == (
        "rewritten",
        f"{restored}, with moving averages in place of its batch statistics",
    )
    traced = tensorflow.function(lambda x: tf.nn.dropout(x, rate=0.5), autograph=False)
    assert stored(traced) == ("rewritten", f"our own rewrite for inference of {restored}")
    assert "fixed numbers" in stored(lambda x: x + uniform(x), "--allow_sampling")[1]
    assert "checkpoint" not in stored(tf.tanh, "--input_node_names=matmul")[1]

    # With its manifest it is an earlier export, and without it any frozen graph.
    for _ in range(2):
        found = compared("b.pb", f"--checkpoint={tmp_path / 'a.pb'}")
        assert found == ("original", "the frozen graph a.pb")
        (tmp_path / "a.pb.json").unlink(missing_ok=True)
    found = compared("c.pb", f"--checkpoint={save_model(tmp_path / 'saved')}")
    assert found == ("original", "the SavedModel saved")
    kind, text = compared("d.pb", f"--checkpoint={trained_resnet.out}")
    assert kind == "model" and text.startswith("the model restored from the checkpoint")
    found = compared("e.pb", "--random_weights", "--model_name=resnet20", "--image_size=32")
    assert found == ("random_weights", "the model with the same random weights")
