"""harness.train with plain model_fns, which have their own train ops."""

import re
import sys

import numpy as np
import pytest

from examples import make_spirals
from tests.support.exports import freeze, run_export
from tests.support.jobs import GLOO
from tests.support.own_jobs import PlainJob
from tests.support.processes import Command, python

CODE = "tests.support.own_code"
IN_ORDER = f"--input_fn={CODE}:in_order"


@pytest.fixture
def job(tmp_path):
    return PlainJob(tmp_path)


def descend(steps, batch):
    """What the model_fns of `own_code` should do."""
    points, weight = make_spirals.spirals(4096, 0)[0], np.ones(2)
    for step in range(steps):
        weight -= 0.1 * (weight - points[step * batch :][:batch].mean(0))
    return weight


def test_the_example_learns_and_freezes(job, tmp_path):
    flags = (job.evaluation, "--train_steps=600", "--eval_every_steps=300")
    job.run(*flags)
    assert job.out.results()["accuracy"] > 0.98
    assert min(job.out.column("input_wait")) > 0
    freeze(job.out, tmp_path / "model.pb", cwd=tmp_path).ok()
    points, arms = make_spirals.spirals(500, seed=9)
    scores = run_export(tmp_path / "model.pb", {"point": points})["scores"]
    assert (scores.argmax(1) == arms).mean() > 0.97


def test_it_resumes_exactly_with_its_input_replayed(job):
    flags = ("--train_steps=30", "--save_checkpoints_steps=10", "--replay_input", "--nosave_input")
    job.run(*flags, out="whole")
    job.copy_run("whole", "out", last_step=10)
    job.run(*flags)
    assert job.out.bits() == job.output("whole").bits()


def test_training_ends_with_its_input_and_saves(job):
    flags = (f"--model={CODE}:by_hand", IN_ORDER, "--batch_size=512", "--train_steps=100")
    job.run(*flags).says("input ended", "at step 8")
    assert job.out.tensors(8)["global_step"] == 8
    np.testing.assert_allclose(job.out.tensors(8)["w"], descend(8, 512), rtol=1e-5)


@pytest.mark.ranks
def test_two_ranks_equal_one_however_gradients_are_taken_and_never_drift(job):
    names = ("by_optimizer", "by_hand", "by_tape", "by_horovod")
    common = (IN_ORDER, "--batch_size=8", "--train_steps=5")
    runs = [job.flags(f"--model={CODE}:{name}", *common, out=name) for name in names]
    runs.append(job.flags(f"--model={CODE}:without_gradients", *common))
    script = f"import harness\nfor flags in {runs!r}: harness.run('train', flags)"
    result = Command(*GLOO, "-np", 2, sys.executable, "-c", script).result()
    for name in names:
        assert job.output(name).steps()[-1:] == [5], result.output
        np.testing.assert_allclose(job.output(name).tensors()["w"], descend(5, 16), rtol=1e-5)
    result.says("ranks 0 and 1 disagree", " w at step 1", "hvd.allreduce")
    assert result.status and not any(job.out.steps())
    assert job.output("out/disagreed").steps() == [1]


def test_a_nan_leaves_the_last_good_checkpoint(job):
    flags = (f"--model={CODE}:diverging", "--train_steps=9", "--save_checkpoints_steps=1")
    job.attempt(*flags).fails("is NaN")
    assert np.isfinite(job.out.tensors()["w"]).all()


def test_a_loss_that_rises_is_no_divergence(job):
    flags = (f"--model={CODE}:rising", "--save_checkpoints_steps=10")
    first = job.run(*flags, "--train_steps=30")
    second = job.run(*flags, "--train_steps=31", "--dump_graph", "--num_accumulation_steps=2")
    assert "diverged" not in first.output + second.says("(step 30)").output


OLD_CODE = """
import tensorflow as tf

tf.flags.DEFINE_float("rate", 0.5, "The step size.")

def input_fn():
    return tf.data.Dataset.from_tensors(({"x": [[1.0]]}, [[3.0]])).repeat()

def model_fn(features, labels, mode):
    y = tf.contrib.layers.fully_connected(
        features["x"], 1, None, weights_initializer=tf.zeros_initializer(), scope="line")
    if mode == "infer":
        return tf.estimator.EstimatorSpec(mode, y)
    loss = tf.losses.mean_squared_error(labels, y)
    tf.summary.scalar("own", loss)
    op = tf.train.GradientDescentOptimizer(tf.flags.FLAGS.rate).minimize(loss)
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=op)

estimator = tf.estimator.Estimator(model_fn)
"""


def test_tf1_code_with_its_own_flags_and_estimator(job, tmp_path):
    pytest.importorskip("tf_slim")
    (tmp_path / "old.py").write_text(OLD_CODE)
    flags = ("--model=old:estimator", "--input_fn=old:input_fn", "--model_dir=out")
    command = (sys.executable, "-m", "harness.train", *flags, "--train_steps=1")
    Command(*command, "--tf1", "--rate=0.25", cwd=tmp_path).result().ok()
    assert job.out.tensors()["line/biases"] == 1.5
    assert list((job.out / "model").glob("events.*"))
    Command(*command, cwd=tmp_path).result().fails("old.py:4", " --tf1")


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        (f"--model={CODE}:faulty", 'own_code.py:{line}: return features["no such feature"]'),
        (f"--model={CODE}:builder", "needs 'config_file'"),
        ("--do_eval", "nothing to evaluate|--eval_input_fn"),
        ('--params={"data": }', "--params"),
        ('--params={"data": "nowhere"}', "nowhere/train"),
    ],
)
def test_mistakes_are_explained(job, flag, words):
    from tests.support import own_code

    line = own_code.faulty.__code__.co_firstlineno + 1
    job.attempt(flag, "--train_steps=2").fails(*words.format(line=line).split("|"))


def test_a_users_folder_is_not_taken_for_a_library(job, tmp_path):
    (folder := tmp_path / "tensorflow_models").mkdir()
    (folder / "broken.py").write_text("1 / 0\n")
    options = {"prepare": job.with_path(folder)}
    job.attempt("--model=broken:model_fn", **options).fails("broken.py:1", "ZeroDivisionError")


def test_a_sweep_changes_the_batch(job):
    sweep = ("--batch_sizes=8,16", "--xla_modes=off", "--rank_counts=1", "--precisions=float32")
    flags = job.flags(f"--model={CODE}:by_hand", IN_ORDER)
    result = python("harness.benchmark", *sweep, "--json", "train", *flags).ok()
    assert re.findall(r'"global_batch": (\d+)', result.output) == ["8", "16"]
    python("harness.benchmark", "train", *flags[:1], *job.inputs()).fails(
        "has no value", "--batch_sizes"
    )
