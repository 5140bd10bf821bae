"""A `Model` with tables, lists and sparse gradients."""

import json

import numpy as np
import pytest

from tests.support import sparse_code
from tests.support.exports import freeze
from tests.support.own_jobs import ModelJob
from tests.support.processes import Forked


class Job(ModelJob):
    model = "--model=tests.support.sparse_code:MODEL"

    def inputs(self):
        if not (records := self.root / "records").exists():
            sparse_code.write(records)
            (self.root / "colours.txt").write_text("\n".join(sparse_code.COLOURS))
        return f"--train_files={records}", f"--colours_file={self.root / 'colours.txt'}"


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def test_a_string_input_and_its_table_are_exported(job, tmp_path):
    job.run("--train_steps=30", f"--export_dir={tmp_path / 'export'}")
    (tmp_path / "colours.txt").unlink()
    freeze(job.out, tmp_path / "model.pb").ok()
    for model in ("export", "model.pb"):
        result = Forked("harness.predict", f"--model={tmp_path / model}", "red", "blue").result()
        lines = [json.loads(x) for x in result.ok().output.splitlines() if x.startswith("{")]
        assert [x["redness"] for x in lines] == pytest.approx(job.out.tensors()["colours"][::2])
        assert lines[0]["redness"] > 0 > lines[1]["redness"]


def test_a_missing_vocabulary_is_found_before_training_and_named(job, tmp_path):
    flags = (f"--colours_file={tmp_path / 'lost.txt'}", f"--export_dir={tmp_path / 'export'}")
    result = job.attempt(*flags).fails("--export_dir", "lost.txt")
    assert "space" not in result.output and not job.out.steps()


@pytest.mark.ranks
def test_sparse_gradients_add_up_over_micro_batches_and_ranks(job):
    flags = ("--rule=ftrl", "--train_steps=5", "--clip_after_accumulation")
    job.run(*flags, "--batch_size=16", out="whole")
    job.attempt_ranks(2, *flags, "--batch_size=4", "--num_accumulation_steps=2").ok()
    found, whole = job.out.tensors(), job.output("whole").tensors()
    for name in ("table", "table/Ftrl", "table/Ftrl_1", "colours"):
        np.testing.assert_allclose(found[name], whole[name], atol=1e-6)
    # Given a dense gradient, FTRL would have set the rows that no record names to 0.
    assert (found["table"][20:] == np.float32(0.01)).all()
    assert (found["table"][:20] != np.float32(0.01)).all()


@pytest.mark.parametrize("rule", ["adagrad", "ftrl"])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_the_optimizers_equal_tensorflows(rule, is_sparse):
    from harness.compat import tf
    from harness.optim import sparse

    rng = np.random.default_rng(1)
    first = rng.normal(size=(400_000, 3)).astype(np.float32)
    with tf.Graph().as_default(), tf.Session() as session:
        ours, theirs = (tf.get_variable(x, initializer=first, use_resource=True) for x in "ab")
        rows, values = tf.placeholder(tf.int32, [6]), tf.placeholder(tf.float32, [6, 3])
        gradient = tf.IndexedSlices(values, rows, tf.constant(first.shape))
        gradient = gradient if is_sparse else tf.convert_to_tensor(gradient)
        optimizer = sparse_code.OURS[rule]()
        optimizer.create_slots([ours])
        peer = tf.train.AdagradOptimizer(0.3)
        peer = (
            tf.train.FtrlOptimizer(0.3, l1_regularization_strength=1e-3) if rule == "ftrl" else peer
        )
        updates = [
            optimizer.apply(None, ours, sparse.merged(gradient), tf.constant([0.5, 0.3, 1])),
            peer.apply_gradients([(sparse.times(gradient, 0.5), theirs)]),
        ]
        session.run(tf.global_variables_initializer())
        for _ in range(4):
            session.run(updates, {rows: rng.integers(0, 5, 6), values: rng.normal(size=(6, 3))})
        found, expected = session.run([ours, theirs])
    np.testing.assert_allclose(found, expected, atol=1e-6)
    assert np.abs(found - first)[:5].min() > 0
